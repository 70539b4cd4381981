"""Cuts the interpreter's cost per operation. No result changes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import ReduceOps
from triton.runtime.interpreter import interpreter_builder as builder

from rope_bench._interpreter.patching import replace, wrap


def install() -> None:
    # Each int32 operation is otherwise repeated in int64, for an assertion that only debug mode makes.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    replace(interpreter, "_get_np_dtype", _cached_by_name(interpreter._get_np_dtype))
    wrap(ReduceOps, "apply_impl", _reduce)


def _cached_by_name(numpy_type: Callable[[Any], Any]) -> Callable[[Any], Any]:
    known: dict[str, Any] = {}

    def cached(dtype: Any) -> Any:
        name = dtype.scalar.name
        if name not in known:
            known[name] = numpy_type(dtype)
        return known[name]

    return cached


def _reduce(stock: Callable[..., Any], reduction: Any, tensors: Any) -> Any:
    """tl.flip is built on reductions by xor, which the stock interpreter does one element at a time."""
    if reduction.combine_fn is not tl.standard._xor_combine:
        return stock(reduction, tensors)
    result = np.bitwise_xor.reduce(tensors[0].handle.data, reduction.axis, keepdims=bool(reduction.keep_dims))
    return reduction.to_tensor(result, tensors[0].dtype)
