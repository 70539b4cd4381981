"""Turning the interpreter on, in processes that start in different states."""

import importlib.util
import os
import subprocess
import sys
import textwrap

import pytest

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")

HEADER = """
import os, sys
from rope_bench._errors import Unsupported
from rope_bench._interpreter import holds_interpreted_kernel, interpret_triton, launch_count
assert "triton" not in sys.modules
"""
KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, DTYPE: tl.constexpr):
    values = tl.load(x + tl.arange(0, 2)).to(DTYPE) + tl.zeros((2,), DTYPE)
    tl.store(x + tl.program_id(0) * 2, values.sum())

def outcome(dtype, compute):
    x = torch.full((4,), 1.5, dtype=dtype)
    try:
        kernel[(2,)](x, compute)
    except Unsupported as error:
        return str(error)
    return x.tolist()

RIGHT = [3, 1.5, 4.5, 1.5]
"""


@pytest.fixture
def run(tmp_path):
    def run_script(*parts):
        script = tmp_path / "script.py"
        script.write_text("\n".join(map(textwrap.dedent, (HEADER, *parts))))
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return run_script


def test_without_triton_only_the_variable_is_set(run):
    run("""
        sys.modules["triton"] = None
        interpret_triton()
        assert os.environ["TRITON_INTERPRET"] == "1"
        assert launch_count() == 0 and not holds_interpreted_kernel(globals())
    """)


@needs_triton
def test_kernels_defined_earlier_are_interpreted(run):
    checks = """
        assert not holds_interpreted_kernel(globals())
        interpret_triton()
        interpret_triton()
        assert outcome(torch.float32, tl.bfloat16) == RIGHT
        assert launch_count() == 1 and holds_interpreted_kernel(globals())
    """
    run(KERNEL, checks)


@needs_triton
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ("interpret_triton(); InterpreterBuilder.cast_impl = stock_cast", "failed the self-test"),
        ("del InterpreterBuilder.create_clampf; interpret_triton()", "create_clampf"),
    ],
    ids=["wrong result", "moved API"],
)
def test_only_bfloat16_is_unsupported_when_its_mend_fails(run, damage, reason):
    stock = """
        from triton.runtime.interpreter import InterpreterBuilder
        stock_cast = InterpreterBuilder.cast_impl
    """
    checks = f"""
        assert {reason!r} in outcome(torch.float32, tl.bfloat16)
        assert {reason!r} in outcome(torch.bfloat16, tl.float32)
        assert outcome(torch.float16, tl.float32) == RIGHT
    """
    run(stock, damage, KERNEL, checks)


@needs_triton
def test_every_launch_is_unsupported_when_the_interpreter_has_changed(run):
    damage = """
        from triton.runtime import interpreter
        del interpreter._patch_lang
        interpret_triton()
    """
    run(damage, KERNEL, "assert '_patch_lang' in outcome(torch.float32, tl.float32)")


def test_a_broken_triton_stops_only_the_kernels_that_need_it(command, tmp_path, monkeypatch):
    (tmp_path / "triton.py").write_text("raise OSError('libtriton.so is damaged')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    done = command("verify", "-b", "torch", "-b", "triton", "--case", "seq=3")
    assert done.returncode == 3 and "torch passed" in done.stdout and "is damaged" in done.stdout
