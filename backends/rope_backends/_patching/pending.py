"""A norm that has been put off, so that the rotation which follows can do it in the same launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rope_backends._portable import kernel_for


@dataclass(frozen=True)
class Norm:
    """Takes the place of a call of a module that was found to be an RMSNorm over the last axis."""

    kind: type[nn.Module]
    forward: Callable[..., Any]  # the class's, as it was checked
    width: int
    eps_name: str
    weight_name: str | None
    offset: float
    kernel: str | None

    def __call__(self, module: Any, x: Any) -> Any:
        if (
            type(module) is self.kind
            and self.kind.forward is self.forward
            and type(x) is Tensor
            and kernel_for(x.device, self.kernel)
            and x.shape[-1] == self.width
            and x.stride(-1) == 1
            and not _is_hooked(module)
        ):
            return Normed(self, module, x)
        return module(x)


def _is_hooked(module: nn.Module) -> bool:
    """Whether somebody counts on its being called: to see its result, or to fetch its weight."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


class Pending:
    """Stands for a tensor. The rewritten code hands it only to its own methods, `joined` and a rotation."""

    def __init__(self) -> None:
        self.result: Tensor | None = None

    def compute(self) -> Tensor:
        raise NotImplementedError

    def moved(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return getattr(settled(self), method)(*args, **kwargs)

    @property
    def shape(self) -> Any:
        return settled(self).shape


class NormedView(Pending):
    """`raw` is the same view of the norm's input."""

    raw: Tensor

    @property
    def root(self) -> "Normed":
        raise NotImplementedError

    def moved(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if method in _ALWAYS_VIEWS or self.raw.is_contiguous():
            return _Moved(self, method, args, kwargs)
        return getattr(settled(self), method)(*args, **kwargs)

    @property
    def shape(self) -> Any:
        return self.raw.shape


class Normed(NormedView):
    def __init__(self, norm: Norm, module: nn.Module, x: Tensor) -> None:
        self.result, self.raw, self.norm, self.module = None, x, norm, module

    @property
    def root(self) -> "Normed":
        return self

    def compute(self) -> Tensor:
        result: Tensor = self.module(self.raw)
        return result


class _Moved(NormedView):
    def __init__(self, source: NormedView, method: str, args: Any, kwargs: dict[str, Any]) -> None:
        self.result, self.source, self.step = None, source, (method, args, kwargs)
        self.raw = getattr(source.raw, method)(*args, **kwargs)

    @property
    def root(self) -> Normed:
        return self.source.root

    def compute(self) -> Tensor:
        method, args, kwargs = self.step
        result: Tensor = getattr(settled(self.source), method)(*args, **kwargs)
        return result


class Joined(Pending):
    """As where the tokens of a text and of an image have norms of their own, and rotate together."""

    def __init__(self, parts: Sequence[Any], dim: int) -> None:
        self.result, self.parts, self.dim = None, parts, dim

    def compute(self) -> Tensor:
        return torch.cat([settled(part) for part in self.parts], self.dim)


def settled(x: Any) -> Any:
    """The tensor that the model's own code would have had here."""
    if not isinstance(x, Pending):
        return x
    if x.result is None:
        x.result = x.compute()
    return x.result


def joined(cat: Callable[..., Any], parts: Sequence[Any], dim: int = 0) -> Any:
    if cat is torch.cat and any(isinstance(part, Pending) for part in parts):
        return Joined(parts, dim)
    return cat([settled(part) for part in parts], dim)


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.moved(name, args, kwargs)


_ALWAYS_VIEWS = ("transpose", "permute", "unflatten", "unsqueeze")
# Each gives a view that holds every element once; the last four if their input is contiguous.
METHODS = (*_ALWAYS_VIEWS, "view", "reshape", "flatten", "contiguous")
for _name in METHODS:
    setattr(Pending, _name, _method(_name))
