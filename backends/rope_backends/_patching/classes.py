"""A module is patched by giving that one instance a subclass, in which one method is rewritten."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping
from types import MethodType
from typing import Any

from torch import nn

from rope_backends._patching.rewriting import Place, rewritten

_ORIGINAL, _DESCRIPTION = "_rope_backends_original", "_rope_backends_description"


def worker_of(module: nn.Module) -> Any:
    """Whose code attends. A module of diffusers leaves that to its processor."""
    processor = getattr(module, "processor", None)
    return processor if callable(processor) else module


def own_class(worker: object) -> type:
    original: type = vars(type(worker)).get(_ORIGINAL, type(worker))
    return original


def description_of(module: nn.Module) -> str | None:
    description: str | None = vars(type(worker_of(module))).get(_DESCRIPTION)
    return description


def method_name(kind: type) -> str:
    return "forward" if kind.__call__ is nn.Module.__call__ else "__call__"


def subclass(
    kind: type,
    hooks: Mapping[Place, Callable[..., Any]],
    norms: Collection[Place] = (),
    description: str = "",
) -> type:
    """It has the same name, by which transformers and FSDP know a layer."""
    name = method_name(kind)
    members = {
        name: _until_replaced(kind, name, rewritten(getattr(kind, name), hooks, norms)),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
        "__reduce_ex__": _pickled_without_us,
        "__deepcopy__": _copied,
        _ORIGINAL: kind,
        _DESCRIPTION: description,
    }
    new: type = type(kind)(kind.__name__, (kind,), members)
    return new


def _until_replaced(kind: type, name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    """Another library may later give the class a new method, which ours must not hide."""
    original = getattr(kind, name)

    @functools.wraps(ours)
    def method(*args: Any, **kwargs: Any) -> Any:
        current = getattr(kind, name)
        return (ours if current is original else current)(*args, **kwargs)

    return method


def set_class(module: nn.Module, kind: type) -> None:
    if (worker := worker_of(module)) is not module:
        worker = module.processor = copy.copy(worker)  # other modules, or other models, may share it
    old, new = (getattr(each, method_name(kind)) for each in (type(worker), kind))
    worker.__class__ = kind
    # accelerate's hooks keep the bound method, and call that.
    for name, value in list(vars(worker).items()):
        if isinstance(value, MethodType) and value.__self__ is worker and value.__func__ is old:
            vars(worker)[name] = MethodType(new, worker)


def _pickled_without_us(worker: Any, protocol: int) -> Any:
    return object.__new__, (own_class(worker),), worker.__getstate__()


def _copied(worker: Any, memo: dict[int, Any]) -> Any:
    new = memo[id(worker)] = object.__new__(type(worker))
    vars(new).update(copy.deepcopy(worker.__getstate__() or {}, memo))
    return new
