"""Binds triton.language to the interpreter, and holds what the kernels rewritten by `syntax` call."""

import functools
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import interpreter_semantic as semantic

from rope_bench._interpreter import libdevice
from rope_bench._interpreter.patching import StaticAssertionError, replace, state


def install() -> None:
    # Once and for good. The stock interpreter does this for every launch and every device function call.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    replace(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
    for module in (tl, tl.core):
        replace(module, "range", _counted_range)
        replace(module, "static_assert", _static_assert)


def assigned(value: Any) -> Any:
    """A number becomes a tensor when it is assigned to a name that is not marked constexpr."""
    if isinstance(value, tl.constexpr):
        value = value.value
    return semantic.to_tensor(value) if isinstance(value, int | float) else value


def value_of(constant: Any) -> Any:
    """`constant.value`, where the interpreter holds a bare value in place of a constexpr."""
    is_bare = constant is None or isinstance(constant, int | float | str | tl.dtype)
    return getattr(constant, "value", constant) if is_bare else constant.value


def conjunction(*operands: Callable[[], Any]) -> Any:
    return _combine(operands, semantic.logical_and, decisive=False)


def disjunction(*operands: Callable[[], Any]) -> Any:
    return _combine(operands, semantic.logical_or, decisive=True)


def _combine(operands: tuple[Callable[[], Any], ...], combine: Callable[..., Any], *, decisive: bool) -> Any:
    """Tensors combine lane by lane; only a compile-time value cuts the evaluation short."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) == decisive:
            return value
    return functools.reduce(combine, tensors) if tensors else value


def negation(value: Any) -> Any:
    return semantic.not_(value) if isinstance(value, tl.tensor) else not value


def callee(function: Any) -> Any:
    """What a call to `function` means inside a kernel, under whatever name it was imported."""
    if function is range:
        return _counted_range
    return _meaning(function) if isinstance(function, FunctionType | BuiltinFunctionType) else function


@functools.lru_cache(maxsize=1024)
def _meaning(function: Any) -> Any:
    if function in (min, max):
        return functools.partial(_extreme, function)
    function = libdevice.resolve(function)
    return functools.partial(function, _semantic=semantic) if tl.core.is_builtin(function) else function


def _extreme(choose: Callable[..., Any], *values: Any, **options: Any) -> Any:
    if not any(isinstance(value, tl.tensor) for value in values):
        return choose(*values)
    return functools.reduce(functools.partial(tl.minimum if choose is min else tl.maximum, **options), values)


def _counted_range(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **hints: Any) -> Iterator[Any]:
    """The counter is a tensor of the bounds' common type. The parameters are named as tl.range's are."""
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds = [semantic.to_tensor(bound) for bound in (start, stop, 1 if step is None else step)]
    dtype = functools.reduce(semantic.integer_promote_impl, (bound.dtype for bound in bounds))
    return (semantic.scalar_constant(count, dtype) for count in range(*bounds))


def _static_assert(cond: Any, msg: str = "") -> None:
    if not cond:
        raise StaticAssertionError(msg)


def reached(file: str, line: int) -> None:
    state.statements.add((file, line))
