"""What runs in place of a model's own rotation. Any call that is not like the checked one goes to that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rope_backends._arguments import FLOATS
from rope_backends._patching.pending import Joined, NormedView, Pending, settled
from rope_backends._portable import kernel_for, run


def flattened(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    leaves: list[Any] = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, (tuple, list)):
            leaves.extend(value)
        else:
            leaves.append(value)
    return leaves


def form_of(leaves: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A call without its tensors."""
    return (*[Tensor if isinstance(x, (Tensor, Pending)) else x for x in leaves], *kwargs)


@dataclass(frozen=True)
class Tables:
    """How a call holds cos and sin."""

    places: tuple[int, ...]  # among its arguments: of cos and sin, or of one complex table
    axes: int
    pairs: int
    columns: str  # "pairs": one for each; "halves": those twice over; "twins": each twice in a row

    def taken_from(self, leaves: Sequence[Any], heads_first: bool) -> list[Tensor] | None:
        """Views of [batch or 1, seq, 1, pairs]."""
        width = self.pairs if self.columns == "pairs" else 2 * self.pairs
        tables = [leaves[place] for place in self.places]
        for table in tables:
            if type(table) is not Tensor or table.dim() != self.axes or table.shape[-1] != width:
                return None
            if table.is_complex() != (len(tables) == 1) or table.requires_grad:
                return None
        if len(tables) == 1:
            tables = [tables[0].real, tables[0].imag]
        return [self._view(table, heads_first) for table in tables]

    def _view(self, table: Tensor, heads_first: bool) -> Tensor:
        if self.columns != "pairs":
            table = table[..., : self.pairs] if self.columns == "halves" else table[..., ::2]
        if self.axes == 4:
            return table.transpose(1, 2) if heads_first else table
        return table.unsqueeze(2) if self.axes == 3 else table[None, :, None]


@dataclass(frozen=True)
class Rotation:
    """Takes the place of a call of a function that was found to rotate one tensor or two."""

    function: Any  # None for one that is defined anew in each forward pass
    form: tuple[Any, ...]
    places: tuple[int, ...]  # of the rotated tensors among the arguments
    tables: Tables
    head_dim: int
    heads_first: bool
    pairing: str
    output_pairing: str
    rotary_start: int
    conjugate: bool
    keeps_dtype: bool  # of 16-bit tensors, where the tables are wider
    kernel: str | None

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        results = self.by_kernel(function, args, kwargs)
        if results is None:
            return function(*[settled(x) for x in args], **{name: settled(x) for name, x in kwargs.items()})
        return results[0] if len(results) == 1 else tuple(results)

    def by_kernel(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor] | None:
        leaves = flattened(args, kwargs)
        if (self.function is not None and function is not self.function) or _is_transformed():
            return None
        return self.of_leaves(leaves) if form_of(leaves, kwargs) == self.form else None

    def of_leaves(self, leaves: Sequence[Any]) -> list[Tensor] | None:
        if (tables := self.tables.taken_from(leaves, self.heads_first)) is None:
            return None
        if (kernel := kernel_for(tables[0].device, self.kernel)) is None:
            return None
        inputs = [leaves[place] for place in self.places]
        if self._are_joined_by_token(inputs):
            return self._part_by_part(kernel, inputs, *tables)
        return self._rotated(kernel, inputs, *tables)

    def _are_joined_by_token(self, inputs: list[Any]) -> bool:
        axes = (2, -2) if self.heads_first else (1, -3)
        return all(
            isinstance(x, Joined)
            and x.result is None
            and x.dim in axes
            and len(x.parts) == len(inputs[0].parts)
            for x in inputs
        )

    def _part_by_part(
        self, kernel: str, inputs: list[Joined], cos: Tensor, sin: Tensor
    ) -> list[Tensor] | None:
        axis = inputs[0].dim
        lengths = [part.shape[axis] for part in inputs[0].parts]
        if sum(lengths) != cos.shape[1]:
            return None
        parts = zip(*[x.parts for x in inputs], cos.split(lengths, 1), sin.split(lengths, 1), strict=True)
        results: list[Any] = [self._rotated(kernel, list(part[:-2]), part[-2], part[-1]) for part in parts]
        if any(result is None for result in results):
            return None
        return [torch.cat(pieces, axis) for pieces in zip(*results, strict=True)]

    def _rotated(self, kernel: str, inputs: list[Any], cos: Tensor, sin: Tensor) -> list[Tensor] | None:
        norm = _fused_norm(inputs, self.heads_first)
        tensors = [x.raw if norm else settled(x) for x in inputs]
        if any(type(x) is not Tensor or x.dim() != 4 for x in tensors):
            return None
        if self.heads_first:
            tensors = [x.transpose(1, 2) for x in tensors]
        q = tensors[0]
        k = tensors[1] if len(tensors) == 2 else q.new_empty((q.shape[0], q.shape[1], 0, q.shape[3]))
        if not self._fits(q, k, cos, sin):
            return None
        if cos.dtype not in (q.dtype, torch.float32):
            cos, sin = cos.float(), sin.float()
        if cos.stride(3) != 1 or cos.stride() != sin.stride():  # the fast kernels read whole rows
            cos, sin = cos.contiguous(), sin.contiguous()
        results = run(
            kernel, q, k, cos, sin, pairing=self.pairing, output_pairing=self.output_pairing,
            rotary_start=self.rotary_start, conjugate=self.conjugate, **norm,
        )  # fmt: skip
        return [x.transpose(1, 2) if self.heads_first else x for x in results[: len(tensors)]]

    def _fits(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
        (batch, seq, _, width), of_k, of_table = q.shape, k.shape, cos.shape
        return (
            (of_k[0], of_k[1], of_k[3], width) == (batch, seq, width, self.head_dim)
            and (of_table[0] == 1 or of_table[0] == batch)
            and (of_table[1], of_table[2]) == (seq, 1)
            and sin.shape == of_table
            and q.device == k.device == cos.device == sin.device
            and q.dtype == k.dtype
            and q.dtype in FLOATS
            and cos.dtype == sin.dtype
            and (cos.dtype == q.dtype or self.keeps_dtype or _is_autocast(q))
        )


def _is_transformed() -> bool:
    """Our operators have no rules for torch.func, and no place in a traced file."""
    if torch.compiler.is_compiling():
        return False
    return bool(torch._C._is_tracing() or torch._C._are_functorch_transforms_active())


def _is_autocast(x: Tensor) -> bool:
    """Attention would then cast a wider result to x's dtype, so we may as well return that."""
    return torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) == x.dtype


def _fused_norm(inputs: list[Any], heads_first: bool) -> dict[str, Any]:
    """The arguments of `rotate_fused` for the norms that are still to be done, if one launch can do them."""
    if not all(isinstance(x, NormedView) and x.root.result is None and x.raw.dim() == 4 for x in inputs):
        return {}
    by_head = by_token = True
    settings, weights = [], []
    for x in inputs:
        raw, root, axis = x.raw, x.root, 1 if heads_first else 2
        norm, heads, width = root.norm, raw.shape[axis], raw.shape[3]
        weight = getattr(root.module, norm.weight_name) if norm.weight_name else None
        if raw.stride(3) != 1 or raw.dtype != root.raw.dtype or not _takes_weight(weight, raw):
            return {}
        # The view holds each element once, so runs in memory of the norm's width are the norm's rows.
        by_head = by_head and norm.width == width
        by_token = by_token and norm.width == heads * width and (heads == 1 or raw.stride(axis) == width)
        settings.append((getattr(root.module, norm.eps_name), norm.offset, weight is None or weight.dtype))
        weights.append(weight)
    if settings[0] != settings[-1] or not (by_head or by_token):
        return {}
    if len(weights) == 1:  # for a k with no heads
        weights.append(None if weights[0] is None else weights[0].detach()[: None if by_head else 0])
    return {
        "eps": settings[0][0],
        "norm_offset": settings[0][1],
        "norm": "head" if by_head else "token",
        "q_weight": weights[0],
        "k_weight": weights[1],
    }


def _takes_weight(weight: Tensor | None, x: Tensor) -> bool:
    if weight is None:
        return True
    if type(weight) not in (nn.Parameter, Tensor) or weight.device != x.device or not weight.is_contiguous():
        return False
    return weight.dtype == x.dtype or (weight.dtype == torch.float32 and _is_autocast(x))
