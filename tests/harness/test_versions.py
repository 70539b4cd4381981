"""One version of a kernel never stands in for another."""

import functools
import os
import py_compile
import shutil
import sys
from pathlib import Path

import pytest
import torch

import rope_bench
from rope_bench._bindings.loading import load_with_origin
from rope_bench._bindings.spec import parse_specs
from rope_bench._bindings.version import version_of
from rope_bench._runs.request import request_for

SIGNED = "def rope(x, cos, sin): return right(x, cos, SIGN * sin)\n"
C_KERNEL = """
#include <sign.h>
const char rope_signature[] = "x, out, cos, sin";
int rope(void *x, void *out, void *cos, void *sin) { return SIGN; }
"""


@pytest.fixture
def version(monkeypatch, tmp_path):
    """As a fresh worker would find it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def find(backend):
        path = list(sys.path)
        try:
            return version_of(load_with_origin(parse_specs([backend])[0])[1], "").digest
        finally:
            sys.path[:] = path
            for name, module in list(sys.modules.items()):
                if str(vars(module).get("__file__")).startswith(str(tmp_path)):
                    del sys.modules[name]

    return find


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("line", "body", "edited"),
    [
        ("import parts.deep", "pass", "parts/deep.py"),
        ("import parts.deep", "pass", "parts/__init__.py"),
        ("", "from parts import shallow", "parts/deep.py"),
        ("", "import loose.inner.last", "loose/inner/last.py"),
        ("import importlib", "importlib.import_module('beside')", "beside.py"),
        ("__import__('be' + str(len) [:0] + 'side')", "pass", "beside.py"),
        ("", "open(HERE / 'csrc' / 'rope.cu')", "csrc/sign.cuh"),
        ("", "HERE.glob('csrc/*.cu')", "csrc/rope.cu"),
        ("", "ctypes.CDLL('./librope.so')", "librope.so"),
    ],
)
def test_every_file_that_a_kernel_uses_is_part_of_its_version(version, line, body, edited):
    empty = ["parts/__init__.py", "parts/deep.py", "loose/inner/last.py", "beside.py", "csrc/sign.cuh"]
    write(dict.fromkeys([*empty, "librope.so", "unused.py"], ""))
    write({"parts/shallow.py": "from . import deep", "csrc/rope.cu": '#include "sign.cuh"'})
    write({"mine.py": f"{line}\ndef rope(x, cos, sin): {body}"})
    first = version("mine.py:rope")
    write({"unused.py": "# edited"})
    assert version("mine.py:rope") == version("mine:rope") == first
    write({edited: "# edited"})
    assert version("mine.py:rope") != first


def test_a_version_names_its_function_and_no_folder(version):
    write({"a/mine.py": "import part\ndef f(x, cos, sin): ...\ndef g(x, cos, sin): ...", "a/part.py": ""})
    shutil.copytree("a", "z")
    assert version("a/mine.py:f") == version("z/mine.py:f") != version("a/mine.py:g")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("variable", "value"), [("CFLAGS", "-Iinc"), ("CFLAGS", "-isystem inc"), ("C_INCLUDE_PATH", "inc")]
)
def test_headers_and_flags_are_part_of_a_version(version, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    write({"mine.c": C_KERNEL, "inc/sign.h": "#define SIGN 0"})
    versions = {version("mine.c:rope"), version("mine.c:rope")}
    write({"inc/sign.h": "#define SIGN 1"})
    versions.add(version("mine.c:rope"))
    monkeypatch.setenv("CC", "cc -DFAST")
    assert len(versions | {version("mine.c:rope")}) == 3


def test_a_function_from_python_has_the_version_of_its_code_and_values(version):
    def closure(by):
        return lambda x, cos, sin: x * by

    def notebook(source):
        exec(source, cell := {"__name__": "__main__"})
        return cell["rope"]

    def made():
        return [
            *map(closure, (1, -1, torch.ones(2), -torch.ones(2))),
            *(functools.partial(lambda x, cos, sin, by: x, by=by) for by in (1, 2)),
            rope_bench.kernel(dtypes="bf16")(closure(1)),
            notebook("S = 1\ndef rope(x, cos, sin): return S * x"),
            notebook("S = 2\ndef rope(x, cos, sin): return S * x"),
            notebook("def f(x): return x\ndef rope(x, cos, sin): return f(x)"),
            notebook("def f(x): return -x\ndef rope(x, cos, sin): return f(x)"),
        ]

    first, second = (list(map(version, made())) for _ in range(2))
    assert first == second and len(set(first)) == len(first)


@pytest.mark.parametrize("mode", ["TIMESTAMP", "UNCHECKED_HASH"])
@pytest.mark.parametrize("edited", ["kernels.py", "signs.py"])
def test_stale_bytecode_is_not_run(cli, kernels, edited, mode):
    path = kernels(f"from signs import SIGN\nSIGN *= +1\n{SIGNED}")
    write({"signs.py": "SIGN = +1"})
    py_compile.compile(file := path.with_name(edited), invalidation_mode=py_compile.PycInvalidationMode[mode])
    before = file.stat()
    file.write_text(file.read_text().replace("+1", "-1"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cli("verify", "-b", f"{path}:rope", "--case", "seq=3").status == 1


@pytest.mark.parametrize("finished", [True, False])
def test_only_the_same_kernel_and_known_failures_resume(cli, kernels, lengths, finished):
    path = kernels(f"from signs import SIGN\n{SIGNED}")
    write({"signs.py": "SIGN = 1", "known.toml": "[[failure]]\nseq = 3"})

    def resumed(name="rope", *flags):
        return cli(
            "verify", "-b", f"mine={path}:{name}", "-s", lengths(3), "--out", "run", "--resume", *flags
        )

    assert resumed().status == 0
    if not finished:
        write({"run": "".join(Path("run").read_text().splitlines(True)[:3])})
    stored = Path("run").read_text()
    assert "mine has changed" in resumed("backwards_at_3").err
    assert "other known failures" in resumed("rope", "--known-failures", "known.toml").err
    write({"signs.py": "SIGN = -1"})
    assert (ran := resumed()).status == 2 and "mine has changed" in ran.err
    assert Path("run").read_text() == stored
    write({"signs.py": "SIGN = 1"})
    assert resumed().status == 0


def test_a_helper_from_a_folder_that_the_call_adds_is_part_of_the_version(cli, kernels, tmp_path):
    path = kernels(f"""
        import sys
        def rope(x, cos, sin):
            sys.path.append("{tmp_path}/far")
            import far_signs
            return right(x, cos, far_signs.SIGN * sin)
    """)
    words = "verify", "-b", f"{path}:rope", "--case", "seq=3", "--out", "run", "--resume"
    write({"far/far_signs.py": "SIGN = 1"})
    assert cli(*words).status == 0
    write({"far/far_signs.py": "SIGN = -1"})
    assert (ran := cli(*words)).status == 2 and "has changed" in ran.err


def test_a_timing_does_not_borrow_another_versions_verification(cli, kernels):
    path = kernels(f"from signs import SIGN\n{SIGNED}")
    words = "-b", f"{path}:rope", "--case", "seq=3", "--out"
    write({"signs.py": "SIGN = 1"})
    cli("verify", *words, "verified")
    cli("perf", "--seconds", 0.01, *words, "same")
    write({"signs.py": "SIGN = 1.0"})
    cli("perf", "--seconds", 0.01, *words, "other")
    assert cli("report", "verified", "same").status == cli("report", "same", "other").status == 0
    assert (ran := cli("report", "verified", "other")).status == 2 and "another version" in ran.out


def test_a_kernel_that_is_edited_during_a_run_does_not_finish_it(cli, kernels, lengths):
    path = kernels("""
        def rope(x, cos, sin):
            if x.shape[1] == 2:
                open(__file__, "a").write("# edited")
                os._exit(1)
            return right(x, cos, sin)
    """)
    ran = cli("verify", "-b", f"{path}:rope", "-s", lengths(4), "--out", "run")
    assert "kernels.py changed during the run" in ran.out and "2 of its 4 cases did not run" in ran.out


@pytest.mark.parametrize("change", ["each = 'seq'", "sample = 3"])
def test_shards_of_different_suites_are_not_one_run(cli, change):
    for index, line in ((1, ""), (2, change)):
        sample = "" if "sample" in line else "sample = 2"
        write({"suite.toml": f"[[grid]]\nseq = [1, 2]\nheads = [1, 2, 3]\n{sample}\n{line}"})
        cli("verify", "-b", "torch", "-s", "suite.toml", "--shard", f"{index}/2", "--out", index)
    assert (ran := cli("report", 1, 2)).status == 2 and "shards of different runs" in ran.out


def test_a_relative_import_gets_the_name_that_works(cli, tmp_path):
    write({"top/__init__.py": "", "top/ops/mine.py": "from . import part"})
    ran = cli("verify", "-b", f"{tmp_path}/top/ops/mine.py:rope")
    assert ran.status == 2 and f"in {tmp_path}, use -b top.ops.mine:FUNCTION" in ran.err


def test_a_declaration_is_part_of_the_version_in_whatever_order_it_is_given(kernels):
    def version(declare):
        [spec] = request_for("verify", [f"{kernels()}:right"], ["smoke"], declare=declare).specs
        return version_of(load_with_origin(spec)[1], "").digest

    assert version("order=bhsd inplace=may") == version("inplace=may order=bhsd") != version("order=bhsd")
