"""The Python code and the integers that a kernel refers to, found with none of its code run."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rope_bench._bindings.declaration import innermost
from rope_bench._bindings.files import LIBRARIES

_FRAMEWORKS = LIBRARIES | {"jax", "jaxlib"}  # their constants say nothing about a kernel that calls them
# Where their objects keep a user's kernels, configs, constants, submodules and hooks.
_HOLDERS = {"fn", "configs", "kwargs", "value", "values", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_NOT_THE_KERNEL = {"__init__", "open", "why_unsupported", "when"}  # set-up, and the choice of cases
_MOST_OBJECTS, _MOST_ITEMS = 4000, 256


@dataclass
class Reach:
    codes: list[CodeType] = field(default_factory=list)  # the nearest first
    in_triton: set[CodeType] = field(default_factory=set)
    integers: list[int] = field(default_factory=list)
    file: str = ""  # its own, and not a decorator's
    globals: dict[str, object] = field(default_factory=dict)  # those that it names in that file
    compiled: bool = False  # torch runs a copy of some of it, whose lines are not the source's


def within_reach(kernel: object) -> Reach:
    reach, waiting = Reach(), deque([innermost(kernel), kernel])
    home: dict[str, object] | None = None
    seen: dict[int, object] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        item = waiting.popleft()
        if id(item) in seen:
            continue
        seen[id(item)] = item  # held, so that its id stays its own
        if type(item) is int:
            reach.integers.append(item)
        elif type(item) is FunctionType and is_users(item.__globals__.get("__name__")):
            codes = list(nested(item.__code__))
            reach.codes += (code for code in codes if code not in reach.codes)
            used = [name for code in codes for name in code.co_names]
            named = {name: item.__globals__[name] for name in used if name in item.__globals__}
            if home is None:
                home, reach.file = item.__globals__, item.__code__.co_filename
            if item.__globals__ is home:
                reach.globals |= named
            waiting += [*_named(named.values(), used), *vars(item).values(), *bound_in(item)]
        else:
            module, own = str(type(item).__module__), _attributes(item)
            reach.compiled |= module.startswith("torch.jit") or "_torchdynamo_orig_callable" in own
            if module.startswith("triton.runtime") and type(body := own.get("fn")) is FunctionType:
                reach.in_triton.update(nested(body.__code__))
            waiting += [*_items(item), *_parts(item)]
    return reach


def is_users(module: object) -> bool:
    return str(module).partition(".")[0] not in _FRAMEWORKS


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
        elif is_users(item.__name__):
            yield from (vars(item)[name] for name in used if name in vars(item))


def bound_in(item: Any) -> list[object]:
    """What a function has captured, or what a partial, method or property wraps. Empty for anything else."""
    kind = type(item)
    if issubclass(kind, functools.partial):
        return [item.func, item.args, *sorted(item.keywords.items())]
    if kind in (MethodType, staticmethod, classmethod):
        return [item.__func__, getattr(item, "__self__", None)]
    if kind is property:
        return [item.fget]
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


def _items(item: Any) -> list[object]:
    """Of a container. They are read through its built-in base, as a subclass may have code of its own."""
    kind = type(item)
    if issubclass(kind, dict):
        return [*dict.keys(item), *dict.values(item)][:_MOST_ITEMS]
    if kind in (set, frozenset):
        return [*sorted(member for member in item if type(member) is int)[:_MOST_ITEMS]]
    for base in (list, tuple):
        if issubclass(kind, base):
            return list(itertools.islice(base.__iter__(item), _MOST_ITEMS))
    return []


def _parts(item: Any) -> list[object]:
    kind = type(item)
    if kind is not FunctionType and (wrapped := bound_in(item)):
        return wrapped
    if issubclass(kind, type):
        bases = (base for base in item.__mro__ if is_users(base.__module__))
        members = (member for base in bases for member in vars(base).items())
        return [value for name, value in members if name not in _NOT_THE_KERNEL]
    if issubclass(kind, ModuleType):
        return []
    own = _attributes(item)
    if is_users(kind.__module__):
        return [kind, *own.values()]
    # A framework's wrapper may keep the user's code under any name, or in a closure.
    names = (name for name, part in own.items() if name in _HOLDERS or callable(part))
    return [*(own[name] for name in names if name not in _NOT_THE_KERNEL), *filter(callable, bound_in(item))]
