"""Cuts the interpreter's cost per operation. No result changes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import ReduceOps, TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

from rope_bench._interpreter.patching import replace, wrap

_WIDE = ("int32", "uint32", "int64", "uint64", "fp32", "fp64")


def install() -> None:
    # Each int32 operation is otherwise repeated in int64, for an assertion that only debug mode makes.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    replace(interpreter, "_get_np_dtype", _cached(interpreter._get_np_dtype, lambda dtype: dtype.scalar.name))
    wrap(ReduceOps, "apply_impl", _reduce)
    # A kernel uses few block types, and building them anew for each value is much of its time.
    replace(tl.block_type, "__init__", _cached_block_type(tl.block_type.__init__))
    replace(tl.tensor, "__init__", _cached_tensor(tl.tensor.__init__))
    replace(TritonSemantic, "broadcast_impl_value", _cached_broadcast(TritonSemantic.broadcast_impl_value))
    wrap(TritonSemantic, "binary_op_type_checking_impl", _common_type)
    retyping = _cached(tl.block_type.with_element_ty, lambda block, element: (block.name, element.name))
    replace(tl.block_type, "with_element_ty", retyping)


def _cached(stock: Callable[..., Any], key_of: Callable[..., object]) -> Callable[..., Any]:
    """By Triton's names for the types, which are quicker to hash than the types."""
    known: dict[object, Any] = {}

    def cached(*types: Any) -> Any:
        if (key := key_of(*types)) not in known:
            known[key] = stock(*types)
        return known[key]

    return cached


def _cached_block_type(stock: Callable[..., None]) -> Callable[..., None]:
    known: dict[tuple[Any, ...], dict[str, Any]] = {}

    def initialise(block: Any, element_ty: Any, shape: Any) -> None:
        sizes = [size.value if type(size) is tl.constexpr else size for size in shape]
        if any(type(size) is not int for size in sizes):
            stock(block, element_ty, shape)  # For its error message.
        elif (key := (element_ty.name, *sizes)) in known:
            vars(block).update(known[key])
        else:
            stock(block, element_ty, shape)
            known[key] = dict(vars(block))

    return initialise


def _cached_tensor(stock: Callable[..., None]) -> Callable[..., None]:
    known: dict[str, dict[str, Any]] = {}

    def initialise(tensor: Any, handle: Any, type: Any) -> None:
        if type.name in known:
            vars(tensor).update(known[type.name], handle=handle)
        else:
            stock(tensor, handle, type)
            known[type.name] = dict(vars(tensor), handle=None)

    return initialise


def _common_type(stock: Callable[..., Any], self: Any, left: Any, right: Any, *how: Any, **more: Any) -> Any:
    """Two blocks of one shape and one wide type are never promoted."""
    alike = type(left) is type(right) is tl.tensor and left.type.name == right.type.name
    return (left, right) if alike and left.dtype.name in _WIDE else stock(self, left, right, *how, **more)


def _cached_broadcast(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The first time for two types, the stock function checks them and finds the results' types."""
    known: dict[tuple[str, str], list[tuple[Any, list[int]]]] = {}

    def grown(x: Any, to: Any, shape: list[int]) -> Any:
        if x.type.name == to.name:
            return x
        dtype = x.handle.data.dtype if x.type.is_block() else interpreter._get_np_dtype(x.handle.dtype)
        data = np.empty(shape, dtype)
        data[...] = x.handle.data
        return tl.tensor(TensorHandle(data, x.handle.dtype.scalar), to)

    def broadcast(semantic: Any, left: Any, right: Any) -> Any:
        if types := known.get(key := (left.type.name, right.type.name)):
            return grown(left, *types[0]), grown(right, *types[1])
        results = stock(semantic, left, right)
        known[key] = [(x.type, [int(size) for size in x.shape]) for x in results]
        return results

    return broadcast


def _reduce(stock: Callable[..., Any], reduction: Any, tensors: Any) -> Any:
    """tl.flip is built on reductions by xor, which the stock interpreter does one element at a time."""
    if reduction.combine_fn is not tl.standard._xor_combine:
        return stock(reduction, tensors)
    result = np.bitwise_xor.reduce(tensors[0].handle.data, reduction.axis, keepdims=reduction.keep_dims)
    return reduction.to_tensor(result, tensors[0].dtype)
