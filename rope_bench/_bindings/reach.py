"""The Python code and the integers that a kernel refers to, found with none of its code run."""

import contextlib
import functools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, TypeAlias

from rope_bench._bindings.files import LIBRARIES

_How: TypeAlias = Literal["python", "triton", "compiled"]

_FRAMEWORKS = LIBRARIES | {"jax", "jaxlib"}  # their constants say nothing about a kernel that calls them
# Where the frameworks' wrappers keep a user's function, its configs and its constants.
_WRAPPED = ("fn", "_fn", "_init_fn", "_backward_fn", "__wrapped__", "configs", "kwargs", "value")
_MOST_OBJECTS, _MOST_ITEMS = 4000, 256


@dataclass
class Reach:
    codes: dict[CodeType, _How] = field(default_factory=dict)  # the nearest first, each with how it runs
    integers: list[int] = field(default_factory=list)
    globals: dict[str, object] = field(default_factory=dict)  # those that it names in its own module


def within_reach(kernel: object) -> Reach:
    reach, home = Reach(), None
    waiting: deque[tuple[object, _How]] = deque([(kernel, "python")])
    seen: dict[int, object] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        item, how = waiting.popleft()
        if id(item) in seen:
            continue
        seen[id(item)] = item  # held, so that its id stays its own
        if type(item) is int:
            reach.integers.append(item)
        elif type(item) is FunctionType and _is_users(item.__globals__.get("__name__")):
            home = home or item.__globals__
            codes = list(nested(item.__code__))
            reach.codes |= dict.fromkeys(codes, how)
            used = [name for code in codes for name in code.co_names]
            named = {name: item.__globals__[name] for name in used if name in item.__globals__}
            if item.__globals__ is home:
                reach.globals |= named
            others = [*_named(named.values(), used), *vars(item).values(), *bound_in(item)]
            waiting += ((other, "python") for other in others)
        else:
            waiting += ((part, _how_parts_run(item) or how) for part in _parts(item))
    return reach


def _is_users(module: object) -> bool:
    return str(module).partition(".")[0] not in _FRAMEWORKS


def _how_parts_run(item: object) -> _How | None:
    if "_torchdynamo_orig_callable" in _attributes(item):
        return "compiled"
    return "triton" if str(type(item).__module__).startswith("triton.runtime") else None


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _named(objects: Iterable[object], used: Iterable[str]) -> Iterator[object]:
    """A module stands for those of its members that the code names."""
    for item in objects:
        if not isinstance(item, ModuleType):
            yield item
        elif _is_users(item.__name__):
            yield from (vars(item)[name] for name in used if name in vars(item))


def bound_in(item: Any) -> list[object]:
    """What a function has captured, or what a partial or a method wraps. Empty for anything else."""
    kind = type(item)
    if issubclass(kind, functools.partial):
        return [item.func, item.args, *sorted(item.keywords.items())]
    if kind in (MethodType, staticmethod, classmethod):
        return [item.__func__, getattr(item, "__self__", None)]
    if kind is not FunctionType:
        return []
    values = [item.__defaults__, *sorted((item.__kwdefaults__ or {}).items())]
    for cell in item.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is still empty
            values.append(cell.cell_contents)
    return values


def _attributes(item: object) -> Mapping[str, object]:
    """Read so that no code of the kernel's runs."""
    try:
        found: Mapping[str, object] = object.__getattribute__(item, "__dict__")
    except AttributeError:
        return {}
    return found


def _parts(item: Any) -> list[object]:
    kind = type(item)
    if kind in (list, tuple):
        return list(item[:_MOST_ITEMS])
    if kind is dict:
        return [*item, *item.values()][:_MOST_ITEMS]
    if kind in (set, frozenset):
        return [*sorted(member for member in item if type(member) is int)[:_MOST_ITEMS]]
    if kind is not FunctionType and (wrapped := bound_in(item)):
        return wrapped
    if issubclass(kind, type):
        return [m for base in item.__mro__ if _is_users(base.__module__) for m in _members(vars(base))]
    if issubclass(kind, ModuleType):
        return []
    own = _attributes(item)
    if _is_users(kind.__module__):
        return [kind, *own.values()]
    return [own[name] for name in _WRAPPED if name in own]


def _members(members: Mapping[str, object]) -> list[object]:
    """Set-up, and a Backend's own checks, are no part of the kernel."""
    return [member for name, member in members.items() if name not in ("__init__", "open", "why_unsupported")]
