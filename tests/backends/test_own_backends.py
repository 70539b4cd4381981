"""Our backends under the harness. CI also runs them all on `standard`."""

import subprocess
import sys
from pathlib import Path

import pytest

import rope_bench
from rope_backends.opencl._backend import OpenCLBackend

EXAMPLES = Path(__file__).parents[2] / "examples"
FAST_PATHS = Path(__file__).parents[1] / "fixtures" / "fast-paths.toml"


def failures(rows):
    return rows[~rows.status.isin(["pass", "unsupported"])][["backend", "case", "reason"]].values.tolist()


def test_they_are_exact_at_every_position_and_past_32_bit_offsets(quick_start):
    rows = rope_bench.verify("torch", "triton", "opencl", suite=["precision", "limits"])
    assert failures(rows) == []
    assert (rows[rows.grid == "precision"].precision_ratio <= 1).all()
    assert (
        rows[rows.grid != "precision"].groupby("backend").status.agg(lambda s: (s == "pass").sum()).min()
        >= 12
    )


def test_the_fast_kernels_are_right_at_every_vector_width(quick_start):
    rows = rope_bench.verify("triton", "opencl", suite=FAST_PATHS)
    assert failures(rows) == [] and (rows.status == "pass").sum() == 240


def test_the_opencl_kernel_for_gpus_is_right_on_any_device(quick_start):
    class WithGpuShape(OpenCLBackend):
        def open(self, device):
            profile = super().open(device)
            self._limits = self._limits._replace(is_cpu=False)
            # No CPU runs this shape in earnest, and optimising it for one doubles the time.
            build = self._device.build
            self._device.build = lambda source, options: build(source, f"{options} -cl-opt-disable")
            return profile

    axes = {"layout": ["contiguous", "packed-qkv"], "head_dim": [64, 96], "dtype": ["bf16", "f32"]}
    rows = rope_bench.verify(WithGpuShape(), suite="smoke", axes=axes)
    assert failures(rows) == [] and len(rows) > 50
    rows = rope_bench.verify(WithGpuShape(), suite=FAST_PATHS)
    assert failures(rows) == [] and (rows.status == "pass").sum() == 120


def test_opencl_says_what_to_do_where_no_cache_can_be_written(command, tmp_path, monkeypatch):
    (tmp_path / "a-file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a-file"))
    arguments = "verify", "-b", "opencl", "--case", "seq=3"
    done = command(*arguments)
    assert "PYOPENCL_NO_CACHE=1" in done.stdout and "Traceback" not in done.stdout
    monkeypatch.setenv("PYOPENCL_NO_CACHE", "1")
    assert "1 of 1 case passed" in command(*arguments).stdout


def test_opencl_rebuilds_a_cached_binary_that_is_damaged(command, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    arguments = "verify", "-b", "opencl", "--case", "seq=3", "--device", "intel(r)"
    command(*arguments)
    binaries = list(tmp_path.glob("pyopencl/**/binary"))
    for binary in binaries:
        binary.write_bytes(b"damaged")
    assert binaries and "1 of 1 case passed" in command(*arguments).stdout


def test_the_example_kernels_pass(quick_start):
    names = ("torch_kernel.py:rope", "triton_kernel.py:rope", "opencl_kernel.py:Rope")
    rows = rope_bench.verify(
        *(f"{EXAMPLES}/{name}" for name in names), suite=["smoke", EXAMPLES / "suite.toml"]
    )
    assert failures(rows) == []
    assert rows[rows.status == "pass"].backend.value_counts().min() > 30


@pytest.mark.parametrize(
    "arguments",
    [["llama.py"], ["qwen3.py"], ["-m", "pytest", "-q", "-p", "no:cacheprovider", "test_rope.py"]],
)
def test_the_example_programs_run(arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=EXAMPLES, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
