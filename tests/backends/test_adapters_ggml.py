"""`ggml:` on a real build: the one that `make ggml` installs, or the one that GGML_UNDER_TEST names."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

import rope_bench
from rope_backends._adapters._ggml_library import find_library
from rope_bench._workers.forkserver import ForkServer

PACKAGE = Path(__file__).parents[2] / ".venv" / "ggml"
BUILD = Path(os.environ.get("GGML_UNDER_TEST", PACKAGE)).absolute()
DRIVER = next(PACKAGE.glob("share/vulkan/icd.d/lvp_icd*.json"), None)
SCALINGS = ["none", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional", "axial"]
FAULTY = """
from rope_backends._adapters.ggml import GgmlLibraryBackend

class Overrun(GgmlLibraryBackend):
    def prepare(self, job):
        right, runtime = super().prepare(job), self._runtime
        context = runtime.context()
        beyond = job.q_out.as_strided([1], [1], job.q_out.storage_offset() + job.q_out.numel())
        copy = self._ggml.cpy(context, *(runtime.view(context, x) for x in (job.q[0, 0, 0, :1], beyond)))
        self._ggml.backend_view_init(copy)
        stray = runtime.launcher(context, [copy])
        return lambda: right() or stray()

class Rewritten(GgmlLibraryBackend):
    def prepare(self, job):
        values = job.q.clone()
        job.q.zero_()
        launch = super().prepare(job)
        launch()
        job.q.copy_(values)
        self._runtime.refresh([job.q])
        return launch

overrun, rewritten = Overrun({0!r}), Rewritten({0!r})
"""
pytestmark = pytest.mark.usefixtures("quick_start")


@pytest.fixture(scope="module")
def shared_server():
    """One whose workers find the software Vulkan driver."""
    with pytest.MonkeyPatch.context() as patch:
        if DRIVER:
            patch.setenv("VK_DRIVER_FILES", str(DRIVER))
            patch.setenv("GGML_VK_VISIBLE_DEVICES", "0")  # or ggml passes over a device that is no GPU
        server = ForkServer()
    with contextlib.closing(server):
        yield server


@pytest.fixture
def ggml():
    if not BUILD.exists():
        pytest.skip("needs a build of ggml: make ggml")
    return f"ggml:{BUILD}"


@pytest.fixture(params=["cpu", "vulkan"])
def device(request, ggml):
    """The CPU works on the job's own memory, and Vulkan on a mirror of it."""
    if request.param == "vulkan" and not (DRIVER and any(BUILD.glob("*/libggml-vulkan.so"))):
        pytest.skip("needs ggml's Vulkan backend and a software driver: make ggml")
    return request.param


@pytest.fixture
def one_case(tmp_path):
    (path := tmp_path / "one.toml").write_text('[[grid]]\nname = "one"\nseq = 64\nk_heads = 2\n')
    return path


def test_every_mode_scaling_and_form_passes(ggml, device):
    rows = rope_bench.verify(
        ggml, suite="smoke", device=device, axes={"scaling": SCALINGS, "rotary_dim": 1.0}
    )
    assert set(rows.status) == {"pass"} and set(rows.scaling) == set(SCALINGS)
    assert set(rows.pairing) == {"half", "adjacent"}
    assert {text.partition(":")[0] for text in rows.sections} == {"none", "blocked", "alternating"}
    assert len(set(zip(rows.inplace, rows.backward != rows.conjugate, strict=True))) == 4
    assert {"packed-qkv", "heads-first", "padded", "misaligned"} <= set(rows.layout)


def test_what_a_gguf_file_can_hold_passes(ggml, one_case):
    axes = {"scaling": ["none", "factors"], "sections": ["blocked", "imrope"], "positions": "scattered"}
    rows = rope_bench.verify(ggml, suite=one_case, device="cpu", axes=axes)
    assert list(rows.status) == ["pass"] * 4


def test_part_of_a_head_rotates(ggml):
    axes = {"scaling": ["none", "yarn"], "rotary_dim": 0.5}
    rows = rope_bench.verify(ggml, suite="smoke", device="cpu", axes=axes, shard="1/2")
    assert set(rows.status) == {"pass"}


def test_guard_pages_show_the_read_past_the_frequency_factors(ggml, one_case):
    rows = rope_bench.verify(ggml, suite=one_case, device="cpu", axes={"scaling": "llama3", "rotary_dim": 16})
    assert list(rows.cause) == ["out-of-bounds"] and "past the end of freq_factors" in rows.reason[0]


def test_canaries_and_rewritten_inputs_reach_the_device(device, one_case, tmp_path):
    (path := tmp_path / "faulty.py").write_text(FAULTY.format(str(BUILD)))
    rows = rope_bench.verify(f"a={path}:overrun", f"b={path}:rewritten", suite=one_case, device=device)
    overrun, rewritten = rows.sort_values("backend").itertuples()
    assert "past the end of the output for q" in overrun.reason and rewritten.status == "pass"


def test_it_is_timed_beside_a_copy(ggml, device, one_case):
    rows = rope_bench.perf(ggml, suite=one_case, device=device, axes={"seq": 2}, seconds=0.05)
    assert list(rows.status) == ["pass"] and rows.time_us[0] > 0 and rows.copy_us[0] > 0


def test_an_rpc_server_is_shared_by_the_workers(ggml):
    if not (program := next(BUILD.glob("bin/*rpc-server"), None)):
        pytest.skip("needs GGML_UNDER_TEST to name a build with GGML_RPC=ON")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([program, "-H", "127.0.0.1", "-p", str(port), "-t", "1"]) as server:
        try:
            time.sleep(2)
            rows = rope_bench.verify(ggml, suite="smoke", device=f"rpc:127.0.0.1:{port}")
        finally:
            server.terminate()
    assert set(rows.status) == {"pass"}


@pytest.mark.parametrize("place", ["bin", "*/libggml.so", "*/libggml-base.so"])
def test_a_folder_or_a_library_names_the_build(ggml, place):
    assert find_library(str(next(BUILD.glob(place)))).samefile(next(BUILD.glob("*/libggml.so")))


@pytest.mark.parametrize(
    ("requested", "error", "message"),
    [
        ("abacus", rope_bench.Unavailable, r"--device abacus\. It has .*CPU"),
        ("abacus", rope_bench.UsageError, "no device of this build answers"),
        ("rpc:no-port", rope_bench.UsageError, "expected rpc:HOST:PORT"),
    ],
)
def test_a_bad_device_is_named(ggml, one_case, requested, error, message):
    with pytest.raises(error, match=message):
        rope_bench.verify(ggml, suite=one_case, device=requested)


def test_a_device_without_rope_is_unavailable(ggml, one_case):
    if not any(BUILD.glob("*/libggml-blas.so")):
        pytest.skip("needs ggml's BLAS backend")
    with pytest.raises(rope_bench.Unavailable, match="BLAS backend has no rope"):
        rope_bench.verify(ggml, suite=one_case, device="blas")


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("absent", rope_bench.UsageError, "no such file or folder"),
        (".", rope_bench.UsageError, "holds no libggml"),
        ("one.toml", rope_bench.Unavailable, "one.toml does not load"),
    ],
)
def test_a_path_with_no_build_is_refused(one_case, tmp_path, name, error, message):
    with pytest.raises(error, match=message):
        rope_bench.verify(f"ggml:{tmp_path / name}", suite=one_case)
