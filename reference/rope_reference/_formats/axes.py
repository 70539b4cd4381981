"""The layers of image and video models, in which each position axis has its own ladder of frequencies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rope_reference._arguments import even, positive, whole
from rope_reference._layer import Layer
from rope_reference._pairs import Pairing
from rope_reference._sections import SectionLayout

USUAL_REACH = 4096  # for the many models that set no limit to a position: 65,536 pixels in patches of 16


def per_axis_layer(
    heads: int,
    k_heads: int,
    head_dim: int,
    widths: Sequence[int],
    base: float,
    pairing: Pairing,
    *,
    reach: int = USUAL_REACH,
    **parameters: Any,
) -> Layer:
    """`widths` counts each axis's channels, and `parameters` are the other keys of the per-axis type."""
    widths = [even("each axis's share of the head", width) for width in widths]
    scaling = {"rope_type": "per-axis", "axis_dims": widths} if len(widths) > 1 else {"rope_type": "default"}
    layout: SectionLayout = "alternating" if parameters.get("axes_alternate") else "blocked"
    return Layer(
        heads=heads,
        k_heads=k_heads,
        head_dim=head_dim,
        rotary_dim=sum(widths),
        pairing=pairing,
        output_pairing=pairing,
        max_position_embeddings=whole("the largest position", reach),
        rope_parameters=scaling | {"rope_theta": positive("rope_theta", base)} | parameters,
        section_layout=layout if len(widths) > 1 else None,
        sections=tuple(width // 2 for width in widths) if len(widths) > 1 else (),
    )


def separate_spans(part: str, axes: Sequence[str], first: Layer) -> dict[str, Layer]:
    """Where each axis pairs the halves of its own channels, a head holds one RoPE for each axis."""
    return {
        f"{part}.{axis}": replace(first, rotary_start=place * first.rotary_dim, axis_order=(place,))
        for place, axis in enumerate(axes)
    }


def head_size(width: object, heads: object) -> int:
    size, rest = divmod(whole("the hidden size", width), whole("the count of heads", heads))
    if rest:
        raise ValueError(f"the hidden size {width} cannot be shared among {heads} heads")
    return size
