"""Floating point as on a GPU.

The stock interpreter holds bfloat16 as uint16 and computes on those bits, truncates when it converts,
and rounds twice in a fused multiply-add. Its conversion to fp8 neither rounds to nearest nor saturates.
"""

from collections.abc import Callable
from typing import Any

import lazy_loader
import numpy as np
import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

from rope_bench._errors import Unsupported
from rope_bench._interpreter.patching import replace, state, wrap
from rope_bench._interpreter.rounding import Array, from_bfloat16, multiply_add, to_bfloat16, truncate

ml_dtypes = lazy_loader.load("ml_dtypes")  # its import takes most of a second
Method = Callable[..., Any]
_FP8 = {"fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2"}


def install() -> None:
    wrap(InterpreterBuilder, "binary_op", _binary_op)
    wrap(InterpreterBuilder, "unary_op", _in_float32)
    wrap(InterpreterBuilder, "create_clampf", _in_float32)
    wrap(InterpreterBuilder, "create_dot", _dot)
    wrap(InterpreterBuilder, "create_atomic_rmw", _atomic)
    wrap(InterpreterBuilder, "create_fp_to_fp", _convert_with_mode)
    replace(InterpreterBuilder, "cast_impl", lambda _, source, to: _handle(_values(source), to.scalar))
    replace(InterpreterBuilder, "create_fma", _fma)
    replace(InterpreterBuilder, "create_minnumf", _ignoring_nan(np.minimum))
    replace(InterpreterBuilder, "create_maxnumf", _ignoring_nan(np.maximum))
    InterpreterBuilder.get_bf16 = lambda _, value: _handle(np.array([value], np.float32), tl.bfloat16)
    for owner, names in ((ReduceOps, ("sum", "min_max")), (ScanOps, ("cumsum", "cumprod"))):
        for name in names:
            wrap(owner, name, _reduce_in_float32)


def _is_bfloat16(handle: Any) -> bool:
    return isinstance(handle, TensorHandle) and handle.dtype.scalar.name == "bf16"


def _values(handle: Any) -> Array:
    if small := _FP8.get(handle.dtype.scalar.name):
        return np.asarray(handle.data.view(getattr(ml_dtypes, small)), np.float32)
    return from_bfloat16(handle.data) if _is_bfloat16(handle) else np.asarray(handle.data)


def _handle(values: Array, dtype: Any) -> Any:
    if dtype.name == "bf16":
        return TensorHandle(to_bfloat16(values), dtype)
    if dtype.name in _FP8:
        small = getattr(ml_dtypes, _FP8[dtype.name])
        largest = float(ml_dtypes.finfo(small).max)
        return TensorHandle(np.clip(values, -largest, largest).astype(small).view(np.uint8), dtype)
    return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)


def _widen(operand: Any) -> Any:
    return TensorHandle(_values(operand), tl.float32) if _is_bfloat16(operand) else operand


def _in_float32(stock: Method, builder: Any, first: Any, *rest: Any) -> Any:
    """float32 has over twice bfloat16's digits, so rounding to each in turn equals rounding once."""
    if not _is_bfloat16(first):
        return stock(builder, first, *rest)
    result = stock(builder, _widen(first), *map(_widen, rest))
    return result if result.data.dtype == np.bool_ else _handle(result.data, tl.bfloat16)


def _binary_op(stock: Method, builder: Any, left: Any, right: Any, op: Any) -> Any:
    result = _in_float32(stock, builder, left, right, op)
    if result.data.dtype == np.bool_:
        result.dtype = tl.int1  # A comparison otherwise keeps its operands' type.
    return result


def _convert_with_mode(stock: Method, builder: Any, source: Any, to: Any, mode: Any) -> Any:
    dtype = to.scalar
    others = any(own.is_fp8() and own.name not in _FP8 for own in (source.dtype.scalar, dtype))
    if others or (dtype.is_fp8() and mode == ir.ROUNDING_MODE.RTZ):
        return stock(builder, source, to, mode)
    values = _values(source)
    if mode != ir.ROUNDING_MODE.RTZ:
        return _handle(values, dtype)
    if dtype.is_bf16():
        return TensorHandle(to_bfloat16(values, toward_zero=True), dtype)
    return TensorHandle(truncate(values, interpreter._get_np_dtype(dtype)), dtype)


def _ignoring_nan(choose: Method) -> Method:
    """np.fmin and np.fmax would let a signalling NaN through."""

    def op(x: Array, y: Array) -> Array:
        return np.where(np.isnan(x), y, np.where(np.isnan(y), x, choose(x, y)))

    return lambda builder, x, y: builder.binary_op(x, y, op)


def _atomic(stock: Method, builder: Any, op: Any, pointer: Any, value: Any, *rest: Any) -> Any:
    if _is_bfloat16(value):
        raise Unsupported("Triton's interpreter has no atomic operations on bfloat16")
    return stock(builder, op, pointer, value, *rest)


def _fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return _handle(multiply_add(_values(x), _values(y), _values(z)), z.dtype.scalar)


def _dot(stock: Method, builder: Any, a: Any, b: Any, total: Any, *options: Any) -> Any:
    result = stock(builder, _widen(a), _widen(b), _widen(total), *options)
    return _handle(result.data, total.dtype.scalar)


def _reduce_in_float32(stock: Method, reduction: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_bfloat16(tensor.handle):
        return stock(reduction, tensor, *args, **kwargs)
    result = stock(reduction, tensor.to(tl.float32), *args, **kwargs)
    if isinstance(result, tl.tensor):
        return result.to(tl.bfloat16)
    return [part.to(tl.bfloat16) if part.dtype.is_fp32() else part for part in result]


def require_bfloat16() -> None:
    """Its mend rests on private API, so it is checked against torch on first use."""
    if not state.bfloat16_tested:
        state.bfloat16_tested = True
        counts = state.launches, state.stores
        state.bfloat16_problem = state.bfloat16_problem or _self_test()
        state.launches, state.stores = counts
    if state.bfloat16_problem:
        raise Unsupported(
            f"bfloat16 is wrong in the interpreter of Triton {triton.__version__}: {state.bfloat16_problem}"
        )


def _probe(source: tl.tensor, out: tl.tensor) -> None:
    lane = tl.arange(0, 8)
    wide = tl.load(source + lane)
    x = wide.to(tl.bfloat16)
    tl.store(out + lane, wide)
    tl.store(out + 8 + lane, x * x + x)
    tl.store(out + 16 + lane, -x * 1.5)
    tl.store(out + 24 + lane, tl.where(x < -1.0, x, 2.0))
    tl.store(out + 32 + lane, tl.fma(x, x, x))


def _self_test() -> str | None:
    values = [1.5, -1.3, 1 + 2**-8, 1 + 3 * 2**-8, -0.7, 1.999, 1e-39, 3.4e38]
    source = torch.tensor(values, dtype=torch.float32, device="cpu")
    x = source.bfloat16()
    expected = {
        "conversion": x,
        "arithmetic": x * x + x,
        "negation or a constant": -x * 1.5,
        "comparison": torch.where(x < -1.0, x, 2.0),
        "fma": (x.double() * x + x).bfloat16(),
    }
    out = x.new_zeros(len(expected), len(values))
    try:
        triton.jit(_probe)[(1,)](source, out)
    except Exception as error:
        return f"the self-test raised {error!r}"
    for (name, wanted), got in zip(expected.items(), out, strict=True):
        if not torch.equal(got, wanted):
            return f"{name} failed the self-test"
    return None
