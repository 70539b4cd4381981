"""Triton's compiler, which needs no GPU, rejects kernels that its interpreter accepts."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rope_backends._jobs import CHAINS, chain_of, operands_of
from rope_bench._bindings.job import Job, Rig
from rope_bench._cases.planning import plan
from rope_bench._cases.resolve import resolve
from rope_bench._cases.scope import Scope
from rope_bench._cases.selection import parse_settings
from rope_bench._cases.suite import load_suite
from rope_bench._devices.choosing import device_named
from rope_bench._operands.memory import Guarding
from rope_bench._stages.operation import Operation

_QWEN = "dtype=bf16 heads=32 k_heads=8 head_dim=128 inplace=true source=position-table table_dtype=float32"
# Each case's kernel, and the bytes of its narrowest store. Its data is loaded as widely.
# A chain over many tokens also prefetches.
CASES = {
    "dtype=bfloat16 head_dim=128 k_heads=2 inplace=true": "fast:16",
    "dtype=float16 head_dim=80 k_heads=2 source=angles positions=offset pairing=adjacent": "fast:16",
    "dtype=bf16 head_dim=192 rotary_dim=64 rotary_start=end pairing=adjacent output_pairing=half": "fast:16",
    "dtype=float32 head_dim=64 source=position-table positions=scattered sections=blocked": "fast:16",
    "dtype=float64 head_dim=256 source=angles": "fast:16",
    "dtype=bfloat16 head_dim=72 k_heads=2 layout=heads-first": "fast:8",
    "dtype=float16 head_dim=80 rotary_dim=20 source=angles pairing=adjacent": "fast:4",
    "dtype=bfloat16 head_dim=66 inplace=true": "fast:2",
    "dtype=bfloat16 head_dim=10 rotary_dim=6 source=full-table table_dtype=float32": "general:2",
    "dtype=float32 layout=strided source=angles positions=scattered sections=alternating": "general:4",
    _QWEN: "fast:16",
    f"{_QWEN} norm=head store=kv": "fused:16",
    f"{_QWEN} norm=head store=kv seq=512": "fused:16:prefetch",
    "dtype=f32 k_heads=8 head_dim=128 rotary_dim=64 rotary_start=end store=k seq=2048": "fused:16:prefetch",
    f"{_QWEN} norm=head fp8=kv store=kv pairing=adjacent": "fused:8",
    "dtype=f16 heads=40 k_heads=40 head_dim=128 source=angles norm=token store=kv": "fused:16",
    f"{_QWEN} norm=head source=angles positions=scattered sections=blocked": "fused:16",
    "dtype=bf16 heads=21 k_heads=7 head_dim=120 norm=head pairing=adjacent table_dtype=float32": "fused:16",
    "dtype=bf16 heads=16 k_heads=16 head_dim=104 norm=head layout=heads-first table_dtype=float32"
    " seq=3": "fused:8",
    "dtype=float32 k_heads=2 layout=strided source=full-table norm=head fp8=qk": "fused:4",
}
BACKWARD_CASES = [
    "dtype=bf16 seq=64 heads=8 k_heads=2 head_dim=128 norm=head",
    "dtype=f16 seq=64 heads=12 k_heads=1 head_dim=96 rotary_dim=72 norm=token source=angles pairing=adjacent",
]


class Hopper:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", 90, 32)


def case_of(text):
    return resolve({axis: values[0] for axis, values in parse_settings(text.split()).items()})


def call_of(case):
    job = Job(Rig(Operation(case, device_named("cpu")), Guarding()))
    return operands_of(job), chain_of(job)


def compiled(case):
    from rope_backends.triton._fused_tiling import fused_launches
    from rope_backends.triton._tiling import launches

    o, chain = call_of(case)
    kernel, grid, arguments = (fused_launches(o, chain) if chain else launches(o))[0]
    return kernel.warmup(grid=grid, **arguments)


def access_bytes(ptx, verb):
    found = re.findall(rf"{verb}\.global(?:\.v(\d))?\.b(\d+)", ptx)
    return [int(count or 1) * int(bits) // 8 for count, bits in found]


def widths():
    for text in CASES:
        binary = compiled(case_of(text))
        loads, stores = (access_bytes(binary.asm["ptx"], verb) for verb in ("ld", "st"))
        assert min(stores) < 4 or min(loads) >= 4, f"{text} loads single elements"
        assert binary.metadata.enable_fp_fusion
        print(f"{binary.name}:{min(stores)}" + ":prefetch" * ("prefetch.global" in binary.asm["ptx"]))


def chains():
    """Only through the compiler's front end, which is quick, and is the part that rejects source."""
    from triton.compiler import ASTSource

    class Accepted(Exception):
        pass

    def make_ir(*arguments, stock=ASTSource.make_ir):
        stock(*arguments)
        raise Accepted

    ASTSource.make_ir = make_ir
    grids = load_suite(str(Path(__file__).parents[1] / "fixtures/fused-paths.toml")).grids
    for number, planned in enumerate(
        plan(grids, Scope("gpu", {}, True, lambda _: None, accepts=CHAINS["accepts"]))
    ):
        if planned.case.seq > 5 and number % 5:
            continue  # these take long to allocate, and differ from the others in few ways
        with contextlib.suppress(Accepted):
            compiled(planned.case)
        print(f"{planned.case.norm}:{planned.case.sections != 'none'}")


def backward_passes():
    import torch

    from rope_backends._operands import Backward
    from rope_backends.triton._backward_tiling import backward_launches

    for text in BACKWARD_CASES:
        o, c = call_of(case_of(text))
        gradients = [torch.empty_like(x) for x in (o.q, o.k, c.q_weight, c.k_weight)]
        b = Backward(*gradients[:2], c.q_weight, c.k_weight, *gradients[2:], c.eps, c.norm_offset, c.by_token)
        first, second = (kernel.warmup(grid=grid, **given) for kernel, grid, given in backward_launches(o, b))
        assert "cp.async" in first.asm["ptx"] and "atom." not in first.asm["ptx"] + second.asm["ptx"]
        print(max(access_bytes(first.asm["ptx"], "st")))


def printed_by(function):
    pytest.importorskip("triton")
    # In a process of its own, as another test may have switched this one to the interpreter.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, __file__, function.__name__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.split()


def test_kernels_compile_for_sm_90_and_the_fast_ones_move_whole_vectors():
    assert printed_by(widths) == list(CASES.values())


def test_the_compiler_accepts_every_form_of_the_fused_kernel():
    assert set(printed_by(chains)) == {
        f"{n}:{axes}" for n in ("none", "head", "token") for axes in (False, True)
    }


def test_the_backward_kernels_compile_with_their_loads_in_a_pipeline():
    assert printed_by(backward_passes) == ["16"] * len(BACKWARD_CASES)


if __name__ == "__main__":
    import triton

    triton.runtime.driver.set_active(Hopper())
    globals()[sys.argv[1]]()
