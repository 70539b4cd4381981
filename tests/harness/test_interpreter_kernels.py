"""Kernels in the mended interpreter compute what they would on a GPU.

Interpreting is process-wide, so this file runs itself as a script, once, and each check_ function
becomes a test that reads its outcome.
"""

import ctypes
import importlib.util
import json
import math
import mmap
import subprocess
import sys
import traceback
import warnings
from fractions import Fraction
from pathlib import Path

import pytest
import torch

from rope_bench._errors import Unsupported
from rope_bench._interpreter import holds_interpreted_kernel, interpret_triton, launch_count

if __name__ == "__main__":
    interpret_triton()
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.language.extra.cuda import libdevice as cuda_libdevice
    from triton.language.extra.cuda.libdevice import cos as imported_cuda_cos
    from triton.language.extra.libdevice import cos as imported_cos
    from triton.language.math import sqrt as imported_sqrt

HALVES = (torch.bfloat16, torch.float16)


def apply(function, x, y=None, z=None, *, dtype=None):
    """Store function(x, y, z), computed by one program instance, into a tensor of `dtype`."""

    @triton.jit
    def kernel(x, y, z, out, N: tl.constexpr):
        i = tl.arange(0, N)
        tl.store(out + i, function(tl.load(x + i), tl.load(y + i), tl.load(z + i)))

    out = torch.empty(x.shape, dtype=dtype or x.dtype)
    kernel[(1,)](x, x if y is None else y, x if z is None else z, out, len(x))
    return out


def evaluate(expression, *operands, dtype=None):
    @triton.jit
    def function(x, y, z):
        return expression(x, y, z)

    return apply(function, *operands, dtype=dtype)


def same(got, expected):
    torch.testing.assert_close(
        got, torch.as_tensor(expected, dtype=got.dtype), rtol=0, atol=0, equal_nan=True
    )


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def check_a_cast_to_fp8_rounds_to_nearest_and_saturates():
    for small in (torch.float8_e4m3fn, torch.float8_e5m2):
        x, largest = every_value(torch.bfloat16).float(), torch.finfo(small).max
        got = evaluate(lambda x, y, z: x, x, dtype=small)
        same(got.float(), x.clamp(-largest, largest).to(small).float())
        same(evaluate(lambda x, y, z: x.to(tl.float32), got, dtype=torch.float32), got.float())


def check_casts_between_floats_match_torch():
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    low = torch.tensor([0, 1, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    wide = (high | low).flatten().view(torch.float32)
    for dtype in HALVES:
        same(evaluate(lambda x, y, z: x, wide, dtype=dtype), wide.to(dtype))
        for other in (*HALVES, torch.float32, torch.float64):
            same(evaluate(lambda x, y, z: x, every_value(dtype), dtype=other), every_value(dtype).to(other))


def check_wide_values_round_once():
    x = torch.tensor([1 + 2**-8 + 2**-40, -1 - 3 * 2**-8 + 2**-40, 1e300, 1e-300], dtype=torch.float64)
    same(evaluate(lambda x, y, z: x, x, dtype=torch.bfloat16), [1 + 2**-7, -1 - 2**-7, math.inf, 0])
    n = torch.tensor([2**60 + 2**52 + 1, 257, -259, 3])
    same(evaluate(lambda x, y, z: x, n, dtype=torch.bfloat16), [2.0**60 + 2.0**53, 256, -260, 3])
    same(evaluate(lambda x, y, z: x, torch.tensor([2.5, -3.75]).bfloat16(), dtype=torch.int32), [2, -3])


def check_explicit_rounding_modes():
    x = torch.tensor([2 - 2**-20, -2 + 2**-20, torch.finfo(torch.float32).max, math.inf])
    for ours, theirs in zip(HALVES, (tl.bfloat16, tl.float16), strict=True):
        below_two, largest = 2 - torch.finfo(ours).eps, torch.finfo(ours).max
        for source in (x, x.double()):
            got = evaluate(lambda x, y, z, to=theirs: x.to(to, fp_downcast_rounding="rtz"), source)
            same(got, [below_two, -below_two, largest, math.inf])
            got = evaluate(lambda x, y, z, to=theirs: x.to(to, fp_downcast_rounding="rtne"), source)
            same(got, [2, -2, math.inf, math.inf])


def check_half_arithmetic_matches_torch():
    for dtype in HALVES:
        x = every_value(dtype)
        y = x[torch.randperm(len(x))]
        for expression in (
            lambda x, y, z: x + y,
            lambda x, y, z: x * y - x,
            lambda x, y, z: -x * 1.5,
            lambda x, y, z: x / y,
            lambda x, y, z: x < y,
            lambda x, y, z: x >= -2,
            lambda x, y, z: x == y,
        ):
            same(evaluate(expression, x, y), expression(x, y, None))
        same(evaluate(lambda x, y, z: tl.abs(x), x), x.abs())
        same(evaluate(lambda x, y, z: tl.maximum(x, y), x, y), torch.where(x.isnan() | (y > x), y, x))
        same(evaluate(lambda x, y, z: tl.where(x > y, x, 0.3), x, y), torch.where(x > y, x, 0.3))


def check_fma_rounds_once():
    for dtype in (*HALVES, torch.float32, torch.float64):
        x, y = (torch.rand(2, 64, dtype=torch.float64) + 1).to(dtype)
        z = -(x * y)
        exact = [Fraction(a) * Fraction(b) + Fraction(c) for a, b, c in torch.stack([x, y, z], 1).tolist()]
        assert any(exact)
        same(evaluate(lambda x, y, z: tl.fma(x, y, z), x, y, z), [float(value) for value in exact])
    # The product is a tie in float32, and the addend is lost even in float64.
    x, z = torch.full((2,), 1 + 2**-12), torch.tensor([2.0**-80, -(2.0**-80)])
    same(evaluate(lambda x, y, z: tl.fma(x, y, z), x, x, z), [1 + 2**-11 + 2**-23, 1 + 2**-11])


def check_half_reductions_and_dot():
    def square(x, y, z):
        matrix = tl.reshape(x, (16, 16))
        return tl.reshape(tl.dot(matrix, matrix), (256,))

    for dtype in HALVES:
        x = torch.randint(-3, 4, (256,)).to(dtype)
        same(evaluate(lambda x, y, z: x * 0 + tl.sum(x), x), x.sum().expand(256))
        same(evaluate(lambda x, y, z: x * 0 + x.min(), x), x.min().expand(256))
        same(evaluate(lambda x, y, z: x * 0 + tl.argmax(x, 0), x), x.argmax().expand(256))
        same(evaluate(lambda x, y, z: tl.cumsum(x), x), x.cumsum(0))
        same(evaluate(square, x), (x.view(16, 16) @ x.view(16, 16)).flatten())


def check_shuffles_and_hints():
    @triton.jit
    def swap_pairs(x, y, z):
        even, odd = tl.split(tl.reshape(x, (4, 2)))
        tl.debug_barrier()
        return tl.interleave(odd, even) + tl.reshape(tl.join(odd, even), (8,))

    @triton.jit
    def copy(x, out):
        i = tl.max_contiguous(tl.multiple_of(tl.arange(0, 8), 8), 8)
        values = tl.load(x + i, i < 6, other=-1.5, cache_modifier=".cg", eviction_policy="evict_first")
        tl.store(out + i, values, cache_modifier=".cs", eviction_policy="evict_last")

    for dtype in (*HALVES, torch.float32):
        x, out = torch.randn(8).to(dtype), torch.empty(8)
        same(apply(swap_pairs, x), 2 * x.view(4, 2).flip(1).flatten())
        same(evaluate(lambda x, y, z: tl.flip(x, 0), x), x.flip(0))
        copy[(1,)](x, out)
        same(out, [*x[:6].tolist(), -1.5, -1.5])


def check_liger_is_bit_equal_to_torch():
    from liger_kernel.ops.rope import rope_forward

    for dtype in (*HALVES, torch.float32):
        q, k = torch.randn(2, 3, 5, 24).to(dtype), torch.randn(2, 1, 5, 24).to(dtype)
        angles = torch.randn(1, 5, 12).repeat(1, 1, 2)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        expected = [x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin for x in (q, k)]
        for got, wanted in zip(rope_forward(q, k, cos, sin)[:2], expected, strict=True):
            same(got, wanted)


def check_tensor_descriptors():
    @triton.jit
    def kernel(x, n):
        # Triton 3.5's interpreter wants a stride of 16 elements, where a GPU wants 16 bytes.
        rows = tl.make_tensor_descriptor(x, [n, 16], [16, 1], [4, 16])
        rows.store([0, 0], rows.load([0, 0]) * 1.5)

    x = torch.randn(4, 16).bfloat16()
    expected = torch.cat([x[:3] * 1.5, x[3:]])
    kernel[(1,)](x, 3)
    same(x, expected)


def check_scalar_arguments_are_typed_as_on_a_gpu():
    @triton.jit
    def kernel(
        out, scale, precise: tl.float64, flag, small, wide: tl.int64, large, pair, C: tl.constexpr = 3
    ):
        tl.store(out, tl.full((), 1, tl.bfloat16) * scale)
        tl.store(out + 1, precise)
        tl.store(out + 2, flag.to(tl.int32) + C.value)
        tl.store(out + 3, small * small)
        tl.store(out + 4, wide * wide)
        tl.store(out + 5, large + large)
        tl.store(out + 6, pair[1].to(tl.int64))

    out = torch.empty(7, dtype=torch.float64)
    kernel[(1,)](out, 0.1, 0.1, True, 2**16 + 1, 2**16, 2**31, (4, 5), num_warps=2)
    same(out, [torch.tensor(0.1).item(), 0.1, 4, 2**17 + 1, 2**32, 2**32, 5])


def check_loop_counters_are_tensors_that_wrap():
    @triton.jit
    def kernel(out, n):
        for i in range(n):
            tl.store(out + i, i * 2**30)
        for i in tl.range(1, n, 2, num_stages=2):
            tl.store(out + 4 + i // 2, i.to(tl.int64) * 2**30)
        for i in tl.static_range(2):
            tl.store(out + 6 + i, (7, 8)[i])

    out = torch.empty(8, dtype=torch.int64)
    kernel[(1,)](out, 4)
    same(out, [0, 2**30, -(2**31), -(2**30), 2**30, 3 * 2**30, 7, 8])


def check_python_operators_work_lane_by_lane():
    @triton.jit
    def kernel(out, absent):
        i = tl.arange(0, 4)
        tl.store(out + i, i > 0 and i < 3)
        tl.store(out + 4 + i, i < 1 or i > 2)
        tl.store(out + 8 + i, not i > 1)
        tl.store(out + 12 + i, max(min(i, 2), 1))
        tl.store(out + 16 + i, 1, mask=~(i < 9) | ~((tl.program_id(0) > 0) & (i < 9)))
        if absent is not None and tl.load(absent):
            tl.store(out, 9)

    out = torch.zeros(5, 4, dtype=torch.int32)
    kernel[(1,)](out, None)
    same(out, [[0, 1, 1, 0], [1, 0, 0, 1], [1, 1, 0, 0], [1, 1, 2, 2], [1, 1, 1, 1]])


def check_libdevice_matches_torch():
    x = torch.rand(64) * 20 + 0.1
    wide = x.double()
    names = ["sin", "cos", "exp", "exp2", "log", "log2", "sqrt", "rsqrt", "floor"]
    cases = {name: getattr(torch, name)(wide) for name in names}
    cases |= {"rint": wide.round(), "sinpi": (wide * math.pi).sin(), "cospi": (wide * math.pi).cos()}
    cases |= {"fast_sinf": wide.sin(), "fast_cosf": wide.cos(), "fast_expf": wide.exp(), "rcp_rn": 1 / wide}
    for module in (libdevice, cuda_libdevice):

        @triton.jit
        def binary(x, y, z, module=module):
            return module.pow(1e4, -x) + module.fmod(x, 3.0) + module.fast_dividef(x, 2.0) + module.pow(x, 2)

        for name, expected in cases.items():

            @triton.jit
            def unary(x, y, z, function=getattr(module, name)):  # noqa: B008
                return function(x)

            same(apply(unary, x), expected)
            if not name.startswith("fast"):
                torch.testing.assert_close(apply(unary, wide), expected, rtol=1e-13, atol=1e-13)
        torch.testing.assert_close(apply(binary, x), 1e4**-x + x % 3 + x / 2 + x * x)

    @triton.jit
    def imported(x, y, z):
        return imported_cos(x) + imported_cuda_cos(x) + imported_sqrt(x)

    torch.testing.assert_close(apply(imported, x), 2 * x.cos() + x.sqrt())


def check_what_cannot_be_interpreted_is_unsupported():
    @triton.jit
    def bessel(x, y, z):
        return libdevice.j0(x)

    @triton.jit
    def assembly(x, y, z):
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    with pytest.raises(Unsupported, match="j0"):
        apply(bessel, torch.ones(2))
    with pytest.raises(Unsupported, match="inline assembly"):
        apply(assembly, torch.ones(2))

    @triton.jit
    def accumulate(x):
        tl.atomic_add(x, 1.0)

    with pytest.raises(Unsupported, match="atomic"):
        accumulate[(1,)](torch.ones(1, dtype=torch.bfloat16))
    with pytest.raises(Unsupported, match="lacks the operation"):
        evaluate(lambda x, y, z: tl.map_elementwise(bessel, x, y, z), torch.ones(2))


def check_launches_are_limited_and_counted():
    @triton.jit
    def kernel(out, n):
        tl.store(out, tl.load(out) + 1)

    out, before = torch.zeros(1), launch_count()
    with pytest.raises(Unsupported, match=r"1025 program instances .*limit 1024"):
        kernel[(5, 41, 5)](out, 0)
    assert (out.item(), launch_count()) == (0, before)
    kernel[lambda meta: [math.isqrt(meta["n"]), 32]](out, 1024)
    assert (out.item(), launch_count()) == (1024, before + 1)


def check_an_error_names_the_kernels_line():
    @triton.jit
    def faulty(x, y, z):
        return tl.arange(0, 3)

    with pytest.raises(ValueError, match="power of 2") as caught:
        apply(faulty, torch.ones(4))
    assert "return tl.arange(0, 3)" in [frame.line for frame in traceback.extract_tb(caught.tb)]


def check_autotuning_runs_the_first_valid_config_once():
    @triton.autotune([triton.Config({"BLOCK": size}) for size in (1, 2, 4)], key=["n"])
    @triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})
    @triton.jit
    def kernel(out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.static_assert(BLOCK > 1)
        tl.store(out, tl.load(out) + BLOCK + 10 * EVEN)

    out = torch.zeros(1)
    kernel[(1,)](out, 4)
    assert out.item() == 12
    assert holds_interpreted_kernel({"other": 1, "kernel": kernel})
    assert not holds_interpreted_kernel({"triton": triton, "function": apply})


def check_wrappers_written_for_a_gpu():
    @triton.jit
    def double(x, out):
        tl.store(out, 2 * tl.load(x))

    @torch.library.triton_op("interpreter_test::double", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        with torch.cuda.device(x.device), torch.cuda.device(x.device.index), torch.cuda._DeviceGuard(None):
            torch.cuda.set_device(x.device)
            torch.library.wrap_triton(double)[(1,)](x, out)
        return out

    assert operator(torch.tensor([3.0])).item() == 6


def check_only_unmasked_lanes_touch_memory():
    @triton.jit
    def kernel(x, alias, stride):
        i = tl.arange(0, 8)
        offsets = tl.where(i < 6, i, i * stride)
        tl.store(x + offsets, tl.load(x + offsets, i < 4) + 1, i < 4)
        tl.store(alias, 2 * tl.load(alias))

    page, size = mmap.PAGESIZE, 2**26
    memory = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.bfloat16)
    guarded = ctypes.c_void_p(memory.data_ptr() + page)
    assert ctypes.CDLL(None).mprotect(guarded, ctypes.c_size_t(size - page), 0) == 0
    x = memory[page // 2 - 4 : page // 2]
    kernel[(1,)](x, x[1:], 2**20)
    assert x.tolist() == [1, 2, 1, 1]


CHECKS = {
    name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    path = tmp_path_factory.mktemp("interpreter") / "failures.json"
    subprocess.run([sys.executable, "-X", "faulthandler", __file__, path], check=True)
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", CHECKS)
def test_interpreted(name, failures):
    if failures[name]:
        pytest.fail(failures[name], pytrace=False)


def failure_of(check):
    torch.manual_seed(0)
    try:
        check()
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    torch.set_num_threads(1)
    Path(sys.argv[1]).write_text(json.dumps({name: failure_of(check) for name, check in CHECKS.items()}))
