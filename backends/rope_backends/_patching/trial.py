"""The check of a patch: a forward pass in which every replaced call is also made as the model makes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rope_backends._patching.pending import Norm, Normed, settled
from rope_backends._patching.rewriting import Place
from rope_backends._patching.rotation import Rotation, flattened
from rope_backends._portable import kernel_for

_ROUNDINGS = 8  # of the largest value, in a model's own norm and rotation
_LEAST_ERROR = 2e-5
# Of the whole output. Only the strides of q and k differ, but those may choose another kernel for attention.
_DRIFT, _DRIFT_IN_16_BITS = 0.01, 0.1


class Differs(Exception):
    pass


class Trial:
    """Of one plan. It hands on the model's own values, so that rounding does not build up with depth."""

    def __init__(self, plan: Mapping[Place, Norm | Rotation], device: torch.device) -> None:
        self.used: set[Place] = set()  # the rotations that a kernel did, and the norms that it did with them
        self._put_off: list[tuple[Place, Normed, Tensor]] = []
        self.norms = [place for place, hook in plan.items() if isinstance(hook, Norm)]
        self.hooks: dict[Place, Callable[..., Any]] = {}
        for place, hook in plan.items():
            hook = replace(hook, kernel=kernel_for(device, hook.kernel) or "torch")
            tried = self._norm if isinstance(hook, Norm) else self._rotation
            self.hooks[place] = partial(tried, place, hook)

    def _norm(self, place: Place, norm: Any, module: Any, x: Any) -> Any:
        if isinstance(result := norm(module, x), Normed):
            self._put_off.append((place, result, result.raw.clone()))
        return result

    def _rotation(self, place: Place, rotation: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        ours = rotation.by_kernel(function, args, kwargs)
        waiting = [each for each in self._put_off if each[1].result is None]
        result = function(*map(settled, args), **{name: settled(x) for name, x in kwargs.items()})
        if any(not torch.equal(normed.raw.nan_to_num(), raw.nan_to_num()) for _, normed, raw in waiting):
            raise Differs("the input of a norm is overwritten before the rotation")
        self._put_off = [each for each in waiting if each[1].result is None]
        if ours is None:
            return result
        # The kernel did those norms that only the model's own rotation has now asked for.
        self.used |= {place, *(at for at, normed, _ in waiting if normed.result is not None)}
        tensors = [*ours, *(x for x in flattened(args, kwargs) if isinstance(x, Tensor))]
        allowed = max(_ROUNDINGS * max(torch.finfo(x.dtype).eps for x in tensors), _LEAST_ERROR)
        for own, theirs in zip(ours, result if len(ours) == 2 else [result], strict=True):
            if own.dtype != theirs.dtype and not torch.is_autocast_enabled(own.device.type):
                raise Differs(f"its rotation returns {theirs.dtype}, and ours {own.dtype}")
            got, due = own.float().nan_to_num(), theirs.float().nan_to_num()
            if got.numel() and (error := (got - due).abs().max()) > allowed * due.abs().max():
                raise Differs(f"our kernel's result differs from its own by {error / due.abs().max():.1e}")
            own.copy_(theirs)
        return tuple(ours) if len(ours) == 2 else ours[0]


def check_outputs(before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
    for due, got in zip(before, after, strict=True):
        allowed = _DRIFT if due.element_size() > 2 else _DRIFT_IN_16_BITS
        due, got = (x.float().nan_to_num(0, 0, 0) for x in (due, got))
        if (got - due).norm() > allowed * due.norm():
            raise Differs("its output would change")
