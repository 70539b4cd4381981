"""The vision tower beside a text model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from rope_reference._arguments import positive, whole
from rope_reference._formats.axes import head_size, per_axis_layer, separate_spans
from rope_reference._formats.reading import table
from rope_reference._layer import Layer
from rope_reference._pairs import Pairing


def tower_layers(
    layout: str, pairing: Pairing, heads: int, k_heads: int, head_dim: int, base: float
) -> dict[str, Layer]:
    layer = partial(per_axis_layer, heads, k_heads, whole("head_dim", head_dim), base=base, pairing=pairing)
    if layout == "thirds":  # time, height and width; what is left of the head does not rotate
        return {"vision": layer([head_dim // 6 * 2] * 3)}
    if head_dim % 4:
        raise ValueError(f"a tower with two axes needs a head size divisible by 4, not {head_dim}")
    halves = [head_dim // 2] * 2
    match layout:
        case "spans":
            return separate_spans("vision", ("width", "height"), layer(halves[:1]))
        case "shared-ladder":  # height takes the head's even frequencies, and width the odd ones
            return {"vision": layer(halves, axis_factors=[1, positive("rope_theta", base) ** (2 / head_dim)])}
        case "reversed" | "alternating":  # width comes first
            turns: dict[str, Any] = {"axes_alternate": True} if layout == "alternating" else {}
            return {"vision": replace(layer(halves, **turns), axis_order=(1, 0))}
    return {"vision": layer(halves)}


def tower_type(outer: str, config: Mapping[str, Any]) -> str | None:
    """The name under which a vision_config is known. Many repeat the model_type of the whole model."""
    towers, own = table("towers"), str(config.get("model_type") or "")
    stem = outer.removesuffix("_thinker")
    named = [f"{name}_{end}" for name in (own, stem) for end in ("vision", "vision_model", "vision_encoder")]
    names = [own, *named, *([towers["default"].get(stem)] if own in ("", stem) else [])]
    return next((name for name in names if name in [*towers["rotating"], *towers["without_rope"]]), None)


def read_tower(name: str, config: Mapping[str, Any]) -> dict[str, Layer]:
    """`name` is a `tower_type`. A tower that does not rotate has no layers."""
    if not (row := table("towers")["rotating"].get(name)):
        return {}
    given = {key: value for key, value in config.items() if value is not None}
    settings = row | given
    block = given.get("rope_scaling") or given.get("rope_parameters", {})
    if not isinstance(block, Mapping) or block.get("rope_type", block.get("type", "axial")) not in (
        "axial",
        "default",
    ):
        raise ValueError(f"the vision tower {name!r} takes no scaling, but has {block!r}")
    spellings = ("num_attention_heads", "num_heads") if "num_heads" in row else ("num_attention_heads",)
    heads = next(source[key] for source in (given, row) for key in spellings if key in source)
    width = "embed_dim" if "embed_dim" in row else "hidden_size"
    return tower_layers(
        row.get("layout", "blocked"),
        row.get("pairing", "half"),
        heads,
        settings["num_key_value_heads"] if "num_key_value_heads" in row else heads,
        settings["head_dim"] if "head_dim" in settings else head_size(settings[width], heads),
        block.get("rope_theta", settings.get("rope_theta", 10000)),
    )
