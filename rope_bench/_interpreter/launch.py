"""Launches a kernel: types its arguments as the compiler would, and runs each program instance in turn.

Tensors are passed by address. Nothing is copied, so arguments may alias and may lie in memory that
is mostly unreadable. An error leaves as it was raised, with the kernel's line in its traceback.
"""

import contextlib
import functools
import inspect
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import KernelInterface, interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder
from triton.runtime.interpreter import interpreter_semantic as semantic
from triton.runtime.jit import JITFunction, _normalize_ty, mangle_type, type_canonicalisation_dict

from rope_bench._errors import Unsupported
from rope_bench._interpreter.floats import require_bfloat16
from rope_bench._interpreter.patching import replace, state, wrap
from rope_bench._interpreter.syntax import rewrite

_MAX_PROGRAMS = 1024  # each program instance costs about the same, however small its tile
_SCALAR_TYPES = frozenset(type_canonicalisation_dict.values())
_NO_DEVICE = -1  # torch.cuda's device guards do nothing for a negative index


def install() -> None:
    # A JITFunction is a kernel, or a part of Triton's library, defined before interpreting began.
    for kind in (InterpretedFunction, JITFunction):
        # A property, since before Triton 3.6 an interpreted kernel sets a `run` of its own.
        kind.run = property(lambda kernel: functools.partial(_launch, kernel), lambda kernel, stock: None)
        replace(kind, "__getitem__", JITFunction.__getitem__)
        replace(kind, "__call__", lambda kernel, *args, **kwargs: rewrite(kernel.fn)(*args, **kwargs))
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, JITFunction):
            setattr(tl.tensor, name, lambda *args, _member=member, **kwargs: _member(*args, **kwargs))
    wrap(InterpreterBuilder, "get_bf16_ty", _bfloat16_type)
    wrap(InterpreterBuilder, "create_masked_store", _count_store)
    # The Python around a kernel was written for a GPU.
    wrap(torch.cuda.device, "__init__", lambda stock, guard, device: stock(guard, _unless_cpu(device)))
    wrap(torch.cuda._DeviceGuard, "__init__", lambda stock, guard, index: stock(guard, _unless_cpu(index)))
    wrap(torch.cuda, "set_device", lambda stock, device: stock(_unless_cpu(device)))
    wrap(torch.library, "wrap_triton", _wrap_triton)


def _launch(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    for hook in getattr(kernel, "pre_run_hooks", ()):
        hook(*args, **kwargs)
    signature, annotations = _parameters(kernel.fn)
    # The other keywords, such as num_warps, are for the compiler.
    bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in annotations})
    bound.apply_defaults()
    shape = _grid_shape(grid(bound.arguments) if callable(grid) else grid)
    body = rewrite(kernel.fn)
    with np.errstate(all="ignore"), _untraced():
        arguments = {name: _argument(value, annotations[name]) for name, value in bound.arguments.items()}
        state.launches += 1
        builder.set_grid_dim(*shape)
        for index in itertools.product(*map(range, shape)):
            builder.set_grid_idx(*index)
            _run_program(body, arguments)


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    """Without the harness's hook on lines, as a kernel's statements say themselves when they run."""
    hook = sys.gettrace()
    ours = getattr(hook, "__module__", "").startswith("rope_bench.")
    sys.settrace(None if ours else hook)
    try:
        yield
    finally:
        sys.settrace(hook)


def _run_program(body: Callable[..., Any], arguments: dict[str, Any]) -> None:
    try:
        body(**arguments)
    except AttributeError as error:
        if error.obj is builder:
            raise Unsupported(f"Triton's interpreter lacks the operation {error.name}") from error
        raise


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[inspect.Signature, dict[str, str]]:
    signature = inspect.signature(function)
    return signature, {name: _normalize_ty(p.annotation) for name, p in signature.parameters.items()}


def _grid_shape(grid: Any) -> list[int]:
    shape = [operator.index(size) for size in grid]
    if not 1 <= len(shape) <= 3 or min(shape) < 0:
        raise ValueError(f"a grid needs one to three sizes, none negative, not {grid}")
    if (programs := math.prod(shape)) > _MAX_PROGRAMS:
        raise Unsupported(
            f"{programs} program instances are too many for Triton's interpreter (limit {_MAX_PROGRAMS})"
        )
    return shape + [1] * (3 - len(shape))


def _argument(value: Any, annotation: str = "") -> Any:
    if "constexpr" in annotation:
        return value
    if isinstance(value, tuple):
        items = [_argument(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, int | float):
        dtype = _type_named(annotation if annotation in _SCALAR_TYPES else mangle_type(value))
        if dtype.is_floating():
            return semantic.scalar_constant(value, dtype)
        data = np.array([value]).astype(interpreter._get_np_dtype(dtype))
        return tl.tensor(TensorHandle(data, dtype), dtype)
    if not hasattr(value, "data_ptr"):
        return interpreter._implicit_cvt(value)
    if value.device.type != "cpu":
        raise Unsupported(f"Triton's interpreter runs on CPU tensors, and was given one on {value.device}")
    pointer = _type_named(mangle_type(value))
    if pointer.element_ty.is_bf16():
        require_bfloat16()
    return tl.tensor(TensorHandle(np.array([value.data_ptr()], np.uint64), pointer), pointer)


@functools.cache
def _type_named(name: str) -> Any:
    return tl.str_to_ty(name, None)


def _bfloat16_type(stock: Callable[..., Any], self: Any) -> Any:
    """Catches a kernel that makes bfloat16 values although no argument holds any."""
    # The self-test is a launch of its own, in the middle of this one.
    place = dict(vars(builder))
    require_bfloat16()
    vars(builder).update(place)
    return stock(self)


def _unless_cpu(device: Any) -> Any:
    """A CPU tensor's `device.index` is None."""
    return _NO_DEVICE if device is None or str(device).startswith("cpu") else device


def _wrap_triton(stock: Callable[..., Any], kernel: Any) -> Any:
    return kernel if isinstance(kernel, KernelInterface | InterpretedFunction) else stock(kernel)


def _count_store(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state.stores += 1
    return stock(*args, **kwargs)
