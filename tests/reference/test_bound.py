"""The pass rule from both sides: what a contract allows passes, and the next looser thing fails."""

import numpy as np
import pytest
import torch

from rope_reference._angles import reduced_angles, turn_fractions
from rope_reference._bound import Rounding, angle_error, arithmetic_dtype, stored, ulp
from rope_reference._pairs import Factors
from rope_reference._scaling import ladder

DTYPES = ["float64", "float32", "float16", "bfloat16"]
INV_FREQ = ladder(10000.0, 64)
TOKENS = 512


def cast(values, dtype):
    return torch.as_tensor(values).to(getattr(torch, dtype))


def pairs(dtype, size="unit"):
    limits = torch.finfo(getattr(torch, dtype))
    scale = {"unit": 1, "tiny": limits.tiny, "subnormal": limits.tiny / 16, "huge": limits.max / 32}[size]
    return cast(np.random.default_rng(0).normal(size=(2, TOKENS, INV_FREQ.size)) * scale, dtype)


def positions_below(limit):
    return torch.from_numpy(np.random.default_rng(1).integers(-limit, limit, size=(TOKENS, 1)))


def exact_angles(positions):
    return reduced_angles(torch, positions, *map(torch.from_numpy, turn_fractions(INV_FREQ)))


def factors_of(angles, magnitude=1.0):
    cos, sin = angles.cos() * magnitude, angles.sin() * magnitude
    return Factors(cos, sin, cos, sin)


def kernel(x, factors, arithmetic, flush=False):
    """Every product and sum rounded to `arithmetic`; the result is not yet stored."""
    tiny = torch.finfo(getattr(torch, arithmetic)).tiny

    def rounded(values):
        values = cast(values, arithmetic)
        return values * (values.abs() >= tiny) if flush else values

    u, v, cos, sin = map(rounded, (*x, factors.cos, factors.sin))
    first, second = rounded(u * cos) - rounded(v * sin), rounded(u * sin) + rounded(v * cos)
    return rounded(torch.stack([first, second]))


def worst_ratio(y, x, factors, rounding, delta=0.0, carried=None):
    u, v = x.double()
    factors = Factors(*(factor.double() for factor in factors))
    exact, errors = torch.stack(factors.turn(u, v)), rounding.element_errors(u, v, factors, delta, carried)
    bounds = stored(torch, exact.abs(), torch.stack(errors), rounding.dtype)
    return ((y.double() - exact).abs() / bounds).max().item()


def angle_ratio(angles, positions, contract, dtype="float32", frequencies="given", magnitude=1.0):
    """How a kernel that arrived at `angles` fares under a contract."""
    x, arithmetic = pairs(dtype), arithmetic_dtype(dtype, "wide")
    y = cast(kernel(x, factors_of(angles, magnitude), arithmetic), dtype)
    allowed = angle_error(INV_FREQ, dtype=dtype, angles=contract, frequencies=frequencies)
    delta = torch.from_numpy(allowed.at(positions.numpy().astype(np.float64)))
    exact = factors_of(exact_angles(positions), magnitude)
    return worst_ratio(y, x, exact, Rounding(dtype, arithmetic, None, magnitude), delta)


def tables(dtype, magnitude=1.0):
    return Factors(*(cast(f, dtype) for f in factors_of(exact_angles(positions_below(4096)), magnitude)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_ulp_is_the_gap_to_the_next_number(dtype):
    limits = torch.finfo(getattr(torch, dtype))
    sizes = cast(np.array([0, limits.tiny / 4, limits.tiny, 0.75, 1, 1.5, 2, limits.max / 2]), dtype)
    gaps = torch.nextafter(sizes, torch.full_like(sizes, limits.max)).double() - sizes.double()
    assert ulp(torch, sizes.double(), dtype).tolist() == gaps.tolist()
    assert ulp(np, sizes.double().numpy(), dtype).tolist() == gaps.tolist()


@pytest.mark.parametrize("size", ["unit", "tiny", "subnormal", "huge"])
@pytest.mark.parametrize("magnitude", [1.0, 1.37])
@pytest.mark.parametrize("float32_tables", [False, True])
@pytest.mark.parametrize("contract", ["wide", "native"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_kernel_that_keeps_its_contract_passes(dtype, contract, float32_tables, magnitude, size):
    table_dtype, arithmetic = "float32" if float32_tables else dtype, arithmetic_dtype(dtype, contract)
    x, factors = pairs(dtype, size), tables(table_dtype, magnitude)
    rounding = Rounding(dtype, arithmetic, table_dtype, magnitude)
    for flush in {False, arithmetic != "float16"}:
        assert worst_ratio(cast(kernel(x, factors, arithmetic, flush), dtype), x, factors, rounding) <= 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_correctly_rounded_16_bit_kernel_reaches_the_bound(dtype):
    x, factors = pairs(dtype), tables(dtype)
    y = cast(kernel(x, factors, "float32"), dtype)
    assert 0.99 < worst_ratio(y, x, factors, Rounding(dtype, "float32", dtype, 1.0)) <= 1


@pytest.mark.parametrize(("dtype", "dropped_bits"), [("float16", 13), ("bfloat16", 16)])
def test_a_truncating_store_fails(dtype, dropped_bits):
    x, factors = pairs(dtype), tables(dtype)
    y = (kernel(x, factors, "float32").view(torch.int32) & -(1 << dropped_bits)).view(torch.float32)
    assert 1.9 < worst_ratio(cast(y, dtype), x, factors, Rounding(dtype, "float32", dtype, 1.0)) <= 2


@pytest.mark.parametrize(
    ("dtype", "used"), [("float16", "float16"), ("bfloat16", "bfloat16"), ("float64", "float32")]
)
def test_narrower_arithmetic_fails_the_wide_contract(dtype, used):
    x, factors = pairs(dtype), tables(dtype)
    rounding = Rounding(dtype, arithmetic_dtype(dtype, "wide"), dtype, 1.0)
    assert worst_ratio(kernel(x, factors, used), x, factors, rounding) > 10


def test_flushing_float16_subnormals_fails():
    x, factors = pairs("float16", "tiny"), tables("float16")
    y = kernel(x, factors, "float16", flush=True)
    assert worst_ratio(y, x, factors, Rounding("float16", "float16", "float16", 1.0)) > 10


@pytest.mark.parametrize("magnitude", [1.0, 1.37])
@pytest.mark.parametrize("dtype", DTYPES)
def test_angles_reduced_before_rounding_pass_the_exact_contract(dtype, magnitude):
    positions = positions_below(2**31)
    angles = cast(exact_angles(positions), arithmetic_dtype(dtype, "wide"))
    assert angle_ratio(angles, positions, "exact", dtype, magnitude=magnitude) <= 1


@pytest.mark.parametrize("limit", [2**12, 2**20, 2**31])
def test_float32_angles_pass_float32_and_fail_exact(limit):
    positions = positions_below(limit)
    angles = positions.float() * cast(INV_FREQ, "float32")
    assert angle_ratio(angles, positions, "float32") <= 1
    assert angle_ratio(angles, positions, "exact") > 10


def test_a_float64_product_passes_exact_in_float64_and_a_float32_one_fails():
    positions = positions_below(2**31)
    angles = positions * torch.from_numpy(INV_FREQ)
    assert angle_ratio(angles, positions, "exact", "float64") <= 1
    assert angle_ratio(exact_angles(positions).float(), positions, "exact", "float64") > 10


@pytest.mark.parametrize("method", ["power", "exponential", "repeated product"])
def test_frequencies_made_in_float32_pass(method):
    exponents = torch.arange(0, 64, 2, dtype=torch.float32) / 64
    step = torch.tensor(10000.0) ** -exponents[1]
    inv_freq = {
        "power": 1 / 10000.0**exponents,
        "exponential": torch.exp(-exponents * torch.tensor(10000.0).log()),
        "repeated product": torch.from_numpy(np.cumprod([1, *[step.item()] * 31], dtype=np.float32)),
    }[method]
    positions = positions_below(2**17)
    assert angle_ratio(positions.float() * inv_freq, positions, "float32", frequencies="made") <= 1


def test_a_float32_reduction_to_one_turn_needs_the_fast_contract():
    positions = positions_below(2**16)
    turns = positions.float() * cast(INV_FREQ / (2 * np.pi), "float32")
    angles = (turns - turns.round()) * (2 * np.pi)
    assert angle_ratio(angles, positions, "fast") <= 1
    assert angle_ratio(angles, positions, "float32") > 10


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bfloat16_positions_fail_the_loosest_contract(dtype):
    positions = positions_below(1024)
    angles = positions.bfloat16().float() * cast(INV_FREQ, "float32")
    assert angle_ratio(angles, positions, "fast", dtype, frequencies="scaled") > 10


def test_a_pair_of_frequency_zero_gets_no_allowance_from_its_position():
    allowed = angle_error(np.array([0.5, 0.0]), dtype="float32", angles="fast", frequencies="scaled")
    assert allowed.at(np.array([2.0**31])).tolist() == [2.0**-20 + 64 * (4 + 2 * np.log(2)), 2.0**-20]


@pytest.mark.parametrize("contract", ["wide", "native"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_only_the_length_bound_catches_zeros_at_huge_positions(dtype, contract):
    x, positions = pairs(dtype), 2**40 + positions_below(1000)
    arithmetic = arithmetic_dtype(dtype, contract)
    rounding = Rounding(dtype, arithmetic, None, 1.37)
    allowed = angle_error(INV_FREQ, dtype=dtype, angles="float32", frequencies="given")
    delta = torch.from_numpy(allowed.at(positions.double().numpy()))
    zeros = torch.zeros_like(x)
    assert worst_ratio(zeros, x, factors_of(exact_angles(positions), 1.37), rounding, delta) <= 1

    def length_ratio(y):
        error = torch.hypot(*y.double()) - 1.37 * torch.hypot(*x.double())
        return (error.abs() / rounding.length_and_bound(torch, *x.double())[1]).max()

    factors = factors_of(positions.float() * cast(INV_FREQ, "float32"), 1.37)
    assert length_ratio(cast(kernel(x, factors, arithmetic), dtype)) <= 1
    assert length_ratio(zeros) > 10


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_error_in_the_inputs_is_carried_and_no_more(dtype):
    x, factors = pairs("float64"), factors_of(exact_angles(positions_below(4096)))
    carried, rounding = x.abs() * 2.0**-5, Rounding(dtype, "float32", None, 1.0)
    signs = torch.from_numpy(np.random.default_rng(2).choice([-1.0, 1.0], x.shape))

    def ratio(size, declared):
        y = cast(kernel(x + size * signs * carried, factors, "float32"), dtype)
        return worst_ratio(y, x, factors, rounding, carried=declared)

    assert 0.95 < ratio(1, carried) <= 1 < ratio(1.2, carried) < ratio(1, None)
