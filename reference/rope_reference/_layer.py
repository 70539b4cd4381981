"""What decides one kind of layer's rotation, whichever format it was read from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rope_reference._arguments import WIDEST_HEAD, whole
from rope_reference._pairs import Pairing
from rope_reference._qk_norm import QkNorm
from rope_reference._scaling import Scaled, scaled_frequencies
from rope_reference._sections import SectionLayout, pair_axes


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Raises ValueError where its values do not go together."""

    heads: int
    k_heads: int
    head_dim: int
    rotary_start: int = 0
    rotary_dim: int
    pairing: Pairing
    output_pairing: Pairing
    conjugate: bool = False
    max_position_embeddings: int
    rope_parameters: dict[str, Any]  # as `scaled_frequencies` takes them
    section_layout: SectionLayout | None = None
    sections: tuple[int, ...] = ()
    axis_order: tuple[int, ...] = ()  # each section's position axis, where that is not the section's place
    negative_positions: bool = False
    qk_norm: QkNorm | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            heads=whole("the count of heads", self.heads),
            k_heads=whole("the count of key heads", self.k_heads),
            head_dim=whole("head_dim", self.head_dim, most=WIDEST_HEAD),
            max_position_embeddings=whole("max_position_embeddings", self.max_position_embeddings),
        )
        if self.rotary_dim > self.head_dim:
            raise ValueError(f"the rotated width {self.rotary_dim} exceeds head_dim {self.head_dim}")
        self.frequencies(None)
        self.pair_axis()

    def frequencies(self, seq_len: int | None) -> Scaled:
        context = self.max_position_embeddings
        return scaled_frequencies(
            self.rotary_dim, self.rope_parameters, max_position_embeddings=context, seq_len=seq_len
        )

    def pair_axis(self) -> NDArray[np.int64]:
        pairs = self.rotary_dim // 2
        axes = pair_axes(self.section_layout or "blocked", self.sections or (pairs,), pairs)
        return np.array(self.axis_order, dtype=np.int64)[axes] if self.axis_order else axes
