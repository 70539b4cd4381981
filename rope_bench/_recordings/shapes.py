"""From a dump's own axes to [batch, seq, heads, head_dim], and its positions to [axes, batch, seq]."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import torch

from rope_bench._errors import UsageError
from rope_bench._recordings.files import Opener, Stored

# The axes of each order, by their initials. Tokens without rows are one row.
ORDERS = {"bshd": "bshd", "bhsd": "bhsd", "sbhd": "sbhd", "thd": "shd", "flat": "sf"}
_WORDS = {"b": "batch", "s": "seq", "h": "heads", "d": "head_dim", "f": "heads × head_dim"}
_WIDEST_HEAD = 4096
_LAST_POSITION = 2**31 - 1


class Heads(NamedTuple):
    """What is known of them beforehand."""

    size: int | None = None
    counts: Collection[int] = ()


def arranged(before: Stored, after: Stored, order: str, heads: Heads) -> tuple[Opener, Opener]:
    shapes = [list(each.open().shape) for each in (before, after)]
    if heads.size is None and len(shapes[0]) != len(shapes[1]):
        heads = Heads(max(shapes, key=len)[-1])
    axes = [
        _axes(each.name, shape, order, heads) for each, shape in zip((before, after), shapes, strict=True)
    ]
    first, second = partial(_viewed, before, axes[0], heads), partial(_viewed, after, axes[1], heads)
    if first().shape != second().shape:
        same_size = before.open().numel() == after.open().numel()
        advice = (
            "save both with their axes in one order"
            if same_size
            else "they are not the same tokens and heads"
        )
        raise UsageError(
            f"{before.name} has shape {shapes[0]}, but {after.name} has shape {shapes[1]}: {advice}"
        )
    return first, second


def _axes(name: str, shape: list[int], order: str, heads: Heads) -> str:
    """A letter for each axis. The batch may be left out or put in front, and heads may be flattened."""
    whole = ORDERS[order]
    flat = whole.replace("h", "").replace("d", "f")
    forms = [whole, whole.replace("b", ""), flat, flat.replace("b", ""), "f"]
    if "b" not in whole:
        forms.append(f"b{whole}")
    if not (forms := [form for form in dict.fromkeys(forms) if len(form) == len(shape)]):
        listed = ", ".join(_WORDS[axis] for axis in whole)
        raise UsageError(f"{name} has shape {shape}, but --order {order} means [{listed}]")
    size = heads.size or shape[-1]
    fitting = [form for form in forms if (shape[-1] % size == 0 if "f" in form else shape[-1] == size)]
    if not fitting or size < 2:
        raise UsageError(
            f"{name} has shape {shape}, whose last axis does not hold heads of {max(size, 2)} channels"
        )
    if size > _WIDEST_HEAD:
        raise UsageError(f"{name} has shape {shape}, and a head can have {_WIDEST_HEAD:,} channels at most")
    counts = {form: shape[form.index("h")] if "h" in form else shape[-1] // size for form in fitting}
    return next((form for form in fitting if counts[form] in heads.counts), fitting[0])


def _viewed(stored: Stored, axes: str, heads: Heads) -> torch.Tensor:
    tensor = stored.open()
    if "f" in axes:
        tensor, axes = tensor.unflatten(-1, (-1, heads.size or tensor.shape[-1])), axes.replace("f", "hd")
    for axis in "sb":
        if axis not in axes:
            tensor, axes = tensor[None], axis + axes
    return tensor.permute([axes.index(axis) for axis in "bshd"])


def position_grid(given: torch.Tensor, batch: int, seq: int) -> torch.Tensor:
    """One number is the first token's position."""
    if given.is_floating_point() and not (given == given.round()).all():
        raise UsageError("the positions must be whole numbers")
    if given.numel() and not given.double().abs().max() <= _LAST_POSITION - seq:
        raise UsageError(f"the positions must lie within ±{_LAST_POSITION:,}")
    given, shape = given.to("cpu", torch.int64, copy=True), tuple(given.shape)
    if shape in ((), (1,)):
        return (given + torch.arange(seq)).expand(1, batch, seq)
    if shape == (batch * seq,):
        return given.view(1, batch, seq)
    if len(shape) == 2 and batch == 1 and shape[1] == seq:
        return given[:, None]
    if len(shape) <= 3 and shape[-1] == seq and shape[-2:-1] in ((), (1,), (batch,)):
        return given.expand(shape[0] if len(shape) == 3 else 1, batch, seq)
    raise UsageError(
        f"the positions have shape {list(shape)}, but as --order reads the tensors, they need "
        f"[{batch}, {seq}] or [axes, {batch}, {seq}]"
    )
