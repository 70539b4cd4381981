"""Kernels in C, C++ and CUDA, and in shared libraries."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import rope_bench
from rope_bench._bindings.loading import load_with_origin
from rope_bench._bindings.native.backend import NativeBackend, NativeFunction
from rope_bench._bindings.native.building import library_of
from rope_bench._bindings.native.signature import parse_signature
from rope_bench._bindings.spec import parse_specs
from rope_bench._cases.case import Case
from rope_bench._workers.forkserver import ForkServer

EXAMPLES = Path(__file__).parents[2] / "examples"
RIGHT = (EXAMPLES / "c_kernel.c").read_text()
BACKWARDS = RIGHT.replace("sine = entry(sin", "sine = -entry(sin")
OPTIONS = "dtypes = ['float32']"


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    """One whose workers keep out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        server = ForkServer()
    with contextlib.closing(server):
        yield server


@pytest.fixture(autouse=True)
def own_cache(quick_start, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def written(tmp_path):
    """Writes C source in the form that the name asks for, and returns the file."""

    def write(source, name="kernel.c"):
        path = tmp_path / name
        if ".so" in name:
            return Path(shutil.copy(library_of(write(source), "c").path, path))
        if path.suffix.lower() in (".cpp", ".cc"):
            source = re.sub(r"^(const char|int) my_rope", r'extern "C" \g<0>', source, flags=re.MULTILINE)
            source = f"#include <vector>\n{source}"
        path.write_text(source)
        return path

    return write


@pytest.fixture
def counting_compiler(monkeypatch, tmp_path):
    """A CC that logs each build, and hangs at its end while the file `hang` exists."""
    (script := tmp_path / "counting-cc").write_text(
        f'#!/bin/sh\ncc "$@" || exit\ncase "$*" in *-shared*) echo >> {tmp_path}/builds\n'
        f"  while [ -e {tmp_path}/hang ]; do sleep 0.1; done;; esac\n"
    )
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    (log := tmp_path / "builds").touch()
    return lambda: len(log.read_text())


def starting_with(statement):
    return RIGHT.replace("  const int64_t pairs", f"  {statement}\n  const int64_t pairs")


@pytest.mark.parametrize("name", ["kernel.c", "KERNEL.C", "kernel.cpp", "a b.CC", "lib.so", "lib.so.1"])
def test_a_right_kernel_passes_and_a_wrong_one_is_diagnosed(written, lengths, name):
    specs = [f"{written(RIGHT, name)}:my_rope", f"{written(BACKWARDS, f'wrong-{name}')}:my_rope"]
    rows = rope_bench.verify(*specs, suite=lengths(3))
    right, wrong = (rows[rows.backend.str.startswith("wrong") == flag] for flag in (False, True))
    assert right.status.tolist() == ["pass"] * 3
    assert wrong.status.tolist()[1:] == ["fail"] * 2 and set(wrong.cause[1:]) == {"direction"}


def test_the_c_example_passes_and_is_timed(lengths):
    example = f"{EXAMPLES}/c_kernel.c:my_rope"
    assert set(rope_bench.verify(example, suite="smoke").status) == {"pass"}
    rows = rope_bench.perf(example, suite=lengths(1), seconds=0.01)
    assert rows.status.tolist() == ["pass"] and rows.time_us[0] > 0


def test_an_in_place_kernel_of_q_and_k_takes_positions_and_scalars(written):
    source = """
    #include <dlpack/dlpack.h>
    #include <math.h>
    const char rope_signature[] = "q, k, positions, base, interleaved;"
                                  "dtypes = 'float32', inplace = true, head_dim = [32, 64]";
    static void turn(const DLTensor* x, const DLTensor* at, double base, int64_t adjacent) {
      const int64_t *n = x->shape, *step = x->strides, pairs = n[3] / 2;
      for (int64_t row = 0; row < n[0] * n[1] * n[2]; row++) for (int64_t i = 0; i < pairs; i++) {
        const int64_t h = row % n[2], s = row / n[2] % n[1], b = row / n[2] / n[1];
        const int64_t position = ((int64_t*)at->data)[b * at->strides[0] + s * at->strides[1]];
        float* u = (float*)x->data + b * step[0] + s * step[1] + h * step[2] + (i << adjacent) * step[3];
        float* v = u + (adjacent ? 1 : pairs) * step[3];
        const double angle = position * pow(base, -(double)i / pairs), first = *u;
        *u = first * cos(angle) - *v * sin(angle);
        *v = first * sin(angle) + *v * cos(angle);
      }
    }
    int rope(DLTensor* q, DLTensor* k, DLTensor* positions, double base, int64_t interleaved) {
      turn(q, positions, base, interleaved);
      turn(k, positions, base, interleaved);
      return 0;
    }
    """
    rows = rope_bench.verify(f"{written(source)}:rope", suite="smoke")
    assert set(rows.status) == {"pass"} and set(rows.pairing) == {"half", "adjacent"}
    assert set(rows.head_dim) <= {32, 64} and rows.k_heads.max() > 0


def test_each_kind_of_value_reaches_c(written):
    source = """
    #include <dlpack/dlpack.h>
    const char f_signature[] = "x, count, out, stream, scale, sizes, table";
    int f(DLTensor* x, int64_t count, DLTensor* out, void* stream, double scale, int64_t* sizes,
          DLTensor* t) {
      const double seen[] = {x == out, count, !stream, scale, sizes[2], t->dtype.code, t->dtype.bits,
                             t->device.device_type, t->ndim, t->shape[1], t->strides[0], t->byte_offset};
      for (int i = 0; i < 12; i++) ((double*)out->data)[i] = seen[i];
      return 0;
    }
    """
    function = NativeFunction(file := written(source), library_of(file, "c").path, "f")
    x = torch.zeros(13, dtype=torch.float64)[1:]
    codes = {torch.int32: 0, torch.float16: 2, torch.bfloat16: 4, torch.complex64: 5, torch.float8_e4m3fn: 10}
    for dtype, code in codes.items():
        table = torch.empty(4, 6, dtype=dtype)[1:2, 3:]
        function(x=x, out=x, count=-(2**40), scale=0.1, sizes=(16, 24, 8), table=table)
        assert x.tolist() == [1, -(2**40), 1, 0.1, 8, code, 8 * dtype.itemsize, 1, 2, 3, 6, 0]


@pytest.mark.parametrize(
    ("statement", "status", "reason"),
    [("*(volatile int*)8 = 0", "crash", "SIGSEGV"), ("return 7", "error", "my_rope returned 7")],
)
def test_a_segfault_or_a_status_costs_one_case(written, lengths, statement, status, reason):
    file = written(starting_with(f"if (x->shape[1] == 2) {statement};"))
    rows = rope_bench.verify(f"{file}:my_rope", suite=lengths(3))
    assert rows.status.tolist() == ["pass", status, "pass"] and reason in rows.reason[1]


def test_a_finding_gives_the_signature_that_passes_and_a_command_that_fails(cli, written):
    wrong = f"{OPTIONS}, pairing = 'adjacent', layout = ['contiguous']"
    done = cli("verify", "-b", f"{written(RIGHT.replace(OPTIONS, wrong), 'a b.c')}:my_rope", "-s", "smoke")
    assert f"my_rope_signature[] = \"x, out, cos, sin; {OPTIONS}, layout = ['contiguous']\";" in done.out
    again = cli(*shlex.split(re.search(r"rope-bench (verify .*)", done.out)[1]))
    assert (done.status, again.status) == (1, 1) and "1 of 1" in again.out


@pytest.mark.parametrize(
    ("source", "name", "words"),
    [
        (starting_with("int a[b] = ;"), "kernel.c", "int a[b] = ;"),
        ('#include "absent.h"', "kernel.c", "absent.h"),
        (starting_with("int absent(void); absent();"), "kernel.c", "undefined symbol: absent"),
        (RIGHT.replace("my_rope(", "other("), "kernel.c", "exports no function 'my_rope'"),
        (RIGHT.replace("_signature", "_names"), "lib.so", "exports no my_rope_signature"),
        (RIGHT.replace("char my_rope_signature[]", "char* my_rope_signature"), "kernel.c", "not a pointer"),
        (RIGHT, "kernel.cxx", 'extern "C"'),
        (RIGHT.replace('"x, out, cos', '"x, out, coss'), "kernel.c", "did you mean 'cos'"),
        (RIGHT.replace("dtypes =", "dtipes ="), "kernel.c", "did you mean 'dtypes'"),
        (RIGHT, "text.SO", "did not load"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_file_that_cannot_be_used_is_a_usage_error(cli, written, source, name, words):
    done = cli("verify", "-b", f"{written(source, name)}:my_rope", "-s", "smoke")
    assert done.status == 2 and words in done.err and "Traceback" not in done.err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x out", "expected names"),
        ("x, out, inplace = True", "expected names"),
        ("x, out, out", "named twice"),
        ("x, cos, sin", "take out or q_out, or declare inplace"),
        ("q, k, cos, sin, inplace", "take out or q_out, or declare inplace"),
        ("x, out, config", "only for Python"),
        ("x, out; backward = True", "only for Python"),
        ("x, out; pairing = adjacent", "literal"),
        ("x, out; 'half'", "literal"),
        ("x, out; partial = True)(partial = True", "literal"),
        ("x, out; partial = True, partial = False", "once"),
        ("x, out; pairing = 'adjacant'", "did you mean 'adjacent'"),
        ("x, out; head_dim = 'wide'", "head_dim cannot be"),
        ("x, out; device = 'tpu'", "unknown device"),
        ("x, out; device = ''", "unknown device"),
    ],
)
def test_a_bad_signature_is_refused(text, words):
    with pytest.raises(rope_bench.UsageError, match=words):
        parse_signature("f", text)


def test_a_signature_that_asks_for_whole_heads_gets_them():
    when = parse_signature("f", "x, out, cos, sin; rotary_dim = 'all'").when
    assert when(Case(head_dim=64, rotary_dim=64)) and not when(Case(head_dim=64, rotary_dim=32))


def test_a_missing_file_or_name_is_refused_but_a_module_is_not(tmp_path):
    for text, words in (
        ("absent.c:f", "no such file"),
        ("./a.cu:f", "no such file"),
        ("a.so", "a.so:my_rope"),
    ):
        with pytest.raises(rope_bench.UsageError, match=words):
            parse_specs([text])
    (tmp_path / "package").mkdir()
    assert parse_specs(["package.cu:f"])[0].file is None


def test_a_missing_compiler_is_unavailable(written, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc -m64")
    with pytest.raises(rope_bench.Unavailable, match="no-such-cc was not found"):
        library_of(written(RIGHT), "c")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_kernel_for_a_gpu_is_unavailable_without_one(written):
    with pytest.raises(rope_bench.Unavailable, match="GPU"):
        NativeBackend(EXAMPLES / "cuda_kernel.cu", "cu", "my_rope")
    backend = NativeBackend(written(RIGHT.replace(OPTIONS, "device = 'cuda'"), "lib.so"), "so", "my_rope")
    for device, words in ((None, "GPU"), ("cpu", "takes cuda tensors")):
        with pytest.raises(rope_bench.Unavailable, match=words):
            backend.open(device)


@pytest.mark.nvcc
def test_the_cu_example_compiles_for_sm_90_and_loads(monkeypatch):
    monkeypatch.setenv("CUDAFLAGS", "-arch=sm_90 -Werror=all-warnings")
    file = EXAMPLES / "cuda_kernel.cu"
    function = NativeFunction(file, library_of(file, "cu").path, "my_rope")
    assert function.declared.parameters == ("x", "out", "cos", "sin", "stream")


def test_fast_math_leaves_the_oracle_its_subnormal_numbers(written, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-ffast-math")
    NativeBackend(written(RIGHT), "c", "my_rope")
    assert (torch.tensor(1e-37) / 1024).view(torch.int32) != 0


def test_it_is_built_again_only_when_something_has_changed(written, counting_compiler, monkeypatch):
    file = written(f'#include "outer $1.h"\n{RIGHT}')
    written('#include "inner.h"', "outer $1.h"), written("", "inner.h")
    changes = [
        lambda: None,
        lambda: written("#define A", "inner.h"),
        lambda: file.write_text(f"{file.read_text()}\n"),
        lambda: monkeypatch.setenv("CFLAGS", "-O1"),
        lambda: monkeypatch.setenv("CC", f"{os.environ['CC']} -g"),
    ]
    for builds, change in enumerate(changes, 1):
        change()
        assert library_of(file, "c") == library_of(file, "c") and counting_compiler() == builds


def test_builds_at_the_same_time_compile_once(written, counting_compiler):
    with ThreadPoolExecutor(4) as pool:
        libraries = set(pool.map(library_of, [written(RIGHT)] * 4, ["c"] * 4))
    assert len(libraries) == counting_compiler() == 1


def test_a_killed_build_neither_blocks_nor_serves_the_next(written, counting_compiler, tmp_path):
    file, hang = written(RIGHT), written("", "hang")
    words = [sys.executable, "-m", "rope_bench", "verify", "-b", f"{file}:my_rope", "--no-isolate"]
    with subprocess.Popen(words, start_new_session=True) as build:
        while not counting_compiler():
            assert build.poll() is None
            time.sleep(0.05)
        os.killpg(build.pid, signal.SIGKILL)
    hang.unlink()
    assert NativeBackend(file, "c", "my_rope").open(None).tensors == "cpu" and counting_compiler() == 2


def test_resuming_and_merging_see_a_changed_header(cli, written, lengths):
    header, file = written("", "tuning.h"), written(f'#include "tuning.h"\n{RIGHT}')
    run = "verify", "-b", f"{file}:my_rope", "-s", lengths(4)
    assert cli(*run, "--shard", "1/2", "--out", "first.jsonl").status == 0
    first = Path("first.jsonl")
    Path("cut.jsonl").write_text("".join(first.read_text().splitlines(keepends=True)[:-2]))
    header.write_text("#define A")
    resumed = cli(*run, "--shard", "1/2", "--out", "cut.jsonl", "--resume")
    assert resumed.status == 2 and "has changed" in resumed.err
    assert cli(*run, "--shard", "2/2", "--out", "second.jsonl").status == 0
    merged = cli("report", first, "second.jsonl")
    assert merged.status == 2 and "different versions" in merged.out


def test_a_model_states_the_rope_of_a_kernel_that_is_told_none(written):
    source = 'const char my_rope_signature[] = "x, out";\nint my_rope(void *x, void *out) { return 0; }'
    [spec] = parse_specs([f"{written(source)}:my_rope"])
    backend, _ = load_with_origin(spec, [Case(base=5e5)])
    assert backend.open(None).axes["base"] == (5e5,)
