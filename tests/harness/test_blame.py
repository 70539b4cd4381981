"""A fault of the harness is never the kernel's, nor the other way round."""

import ast

import pytest
import torch

import rope_bench
from rope_backends._torch import TorchBackend
from rope_bench._checks.outcome import described

BREAKS = """
    import importlib
    def broken(*_):
        raise ZeroDivisionError("planted")
    setattr(getattr(importlib.import_module("rope_bench.{}"), "{}"), "{}", broken)
    def allocating(x, cos, sin):
        return torch.empty_like(x).copy_(right(x, cos, sin))
"""


@pytest.mark.parametrize(
    ("command", "place"),
    [
        ("verify", "_stages.stage Result compare"),
        ("verify", "_stages.rotation.factors FactorSource _at"),  # inside `prepare`
        ("verify", "_bindings.allocations GuardedAllocations _guarded"),  # inside the kernel
        ("verify", "_devices.device Device names"),
        ("verify", "_cases.scope Scope supports"),
        ("perf", "_devices.runtime Runtime copies"),
    ],
)
def test_a_bug_in_the_harness_ends_the_run_with_its_traceback(cli, kernels, command, place):
    path = kernels(BREAKS.format(*place.split()))
    done = cli(command, "-b", f"{path}:allocating", "-s", "smoke", "--device", "cpu", "--out", "run.jsonl")
    assert done.status == 4 and "FAILED" not in done.out
    assert "Traceback" in done.err and "ZeroDivisionError: planted" in done.err
    assert rope_bench.load_results("run.jsonl", partial=True).empty


def test_from_python_it_is_raised(quick_start, kernels):
    path = kernels(BREAKS.format("_stages.stage", "Result", "compare"))
    with pytest.raises(rope_bench.HarnessFault, match="planted"):
        rope_bench.verify(f"{path}:right", suite="smoke")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("return torch.empty(-1)", "error", "negative dimension"),
        ("return x.to_sparse()", "fail", "sparse"),
        ("y = right(x, cos, sin); x.transpose_(1, 2); return y", "fail", "changes the shape"),
        ("y = right(x, cos, sin); cos.unsqueeze_(0); return y", "fail", "changes the shape"),
        ("torch.set_default_dtype(torch.half); return right(x, cos, sin)", "pass", ""),
        (
            "torch.set_default_dtype(torch.half); return right(x, cos, sin).to(torch.get_default_device())",
            "pass",
            "",
        ),
    ],
)
def test_what_a_kernel_does_to_the_harness_is_the_kernels(quick_start, kernels, lengths, body, status, words):
    path = kernels(f"def rope(x, cos, sin):\n    {body}")
    rows = rope_bench.verify(f"{path}:rope", suite=lengths(2), device="cpu")
    assert set(rows.status) == {status} and words in rows.reason[0]


@pytest.mark.parametrize(("sign", "status"), [(1, "pass"), (-1, "fail")])
def test_a_kernel_keeps_its_own_defaults_of_torch(quick_start, kernels, lengths, sign, status):
    path = kernels(
        "torch.set_default_device('meta'); torch.set_default_dtype(torch.bfloat16)\n"
        "def rope(x, cos, sin):\n"
        "    torch.empty_like(x)\n"
        "    assert torch.ones(1).is_meta and torch.ones(1).dtype == torch.bfloat16\n"
        f"    return right(x, cos, {sign} * sin)"
    )
    rows = rope_bench.verify(f"{path}:rope", suite=lengths(2), device="cpu")
    assert set(rows.status) == {status}


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.float8_e4m3fn, torch.complex64, torch.complex128]
)
@pytest.mark.parametrize(("offset", "cause"), [(None, None), (0, "input-modified"), (5, "out-of-bounds")])
def test_a_constant_of_any_dtype_is_guarded(lengths, dtype, offset, cause):
    class WithConstant(TorchBackend):
        def prepare(self, job):
            mine, launch = job.constant("mine", torch.ones(5).to(dtype)), super().prepare(job)
            assert job.constant("scalar", torch.ones(()).to(dtype)).shape == ()
            if offset is not None:
                mine.as_strided((1,), (1,), mine.storage_offset() + offset).copy_(torch.zeros(1))
            return launch

    rows = rope_bench.verify(WithConstant(), suite=lengths(1), isolate=False, device="cpu")
    assert rows.cause.fillna("").tolist() == [cause or ""]


def test_an_error_of_tritons_compiler_is_told_by_its_cause_and_its_own_line():
    errors = pytest.importorskip("triton.compiler.errors")
    inner_source, outer_source = "def inner(n):\n    tl.static_range(n)", "def outer():\n" + "    pass\n" * 99
    with pytest.raises(errors.CompilationError) as raised:
        raise errors.CompilationError(outer_source, ast.parse(outer_source).body[0].body[-1]) from (
            errors.CompilationError(inner_source, ast.parse(inner_source).body[0].body[0], "no constexpr")
        )
    assert described(raised.value).startswith("CompilationError: no constexpr, in `tl.static_range(n)` (")
