"""What was recorded of a live model."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from rope_reference import Rope
from rope_reference._layer import Layer

Operand: TypeAlias = Literal["q", "k"]
Use: TypeAlias = Literal[
    "prefill", "decoding", "left-padded", "axes", "below-threshold", "above-threshold", "end", "way-back"
]


@dataclass(frozen=True, kw_only=True, eq=False)
class Recording:
    """One layer's q or k in one use. In a right model, `after` is `rope` applied to `before`."""

    layer: int  # its index in the config's lists
    module: str  # the name of its attention module, with "#2" and so on if the model runs that again
    operand: Operand
    use: Use
    before: torch.Tensor  # [batch, seq, heads, head_dim] on the CPU, the same vectors for every token
    after: torch.Tensor  # what attention received, in the same shape and dtype
    positions: torch.Tensor  # int64, [batch, seq] or [axes, batch, seq]: what these tokens should have
    seq_len: int  # the length that a dynamic scaling should go by
    stated: Layer | None  # what the config says of this layer; None if it should not rotate
    before_error: float  # how far any element of `before` may be from what was really rotated
    shows_magnitude: bool  # if not, `before` was scaled to suit the stated magnitude
    has_misplaced_norm: bool  # the config puts a norm before the rotation, and the model after it
    is_exchanged: bool  # q is made from k's vectors, or k from q's

    @property
    def rope(self) -> Rope | None:
        return Rope._from_layer(self.stated, self.seq_len) if self.stated else None


@dataclass(frozen=True)
class RecordedModel:
    recordings: tuple[Recording, ...]
    gaps: tuple[str, ...]  # each use that could not be recorded and each key that was not read, as a sentence
