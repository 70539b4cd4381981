"""Reads a transformers config.json into the facts that decide each layer type's rotation."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rope_reference._arguments import WIDEST_HEAD, even, positive, whole
from rope_reference._documents import config_mapping
from rope_reference._effects import defaults_in_effect, defaults_note
from rope_reference._families import Family, families
from rope_reference._layer import Layer
from rope_reference._layer_types import settings_of_layer, split_by_layer_type
from rope_reference._nesting import VISION
from rope_reference._pairs import Pairing
from rope_reference._qk_norm import read_qk_norm
from rope_reference._rope_block import normalised_block
from rope_reference._sections import SectionLayout, pair_axes
from rope_reference._spellings import Settings, derived_sizes, text_model

_ASSUMED_CONTEXT = 2048
# How a family that we do not know may spell a size that would otherwise be assumed.
_LOOKALIKES = {
    "num_key_value_heads": r"(kv|key_value|key)_?(heads?|groups?)|heads?_(kv|in_group)"
    r"|(query|attention)_groups?|multi_?query|^gqa",
    "head_dim": r"^(attention_|attn_|qk_|k_)?head_(size|dims?)$|^(d_head|dim_head|d_kv)$",
}


@dataclass(frozen=True)
class Model:
    model_type: str  # empty if the config names none
    assumptions: tuple[str, ...]
    unread: tuple[str, ...]  # why the layers may be wrong, apart from their pairing
    layers: dict[str | None, Layer]  # the one key is None where the layer types share their settings
    guess: str  # says so, if the model_type is unknown and no key gives the pairing

    def layer(self, layer_type: str | None) -> Layer:
        first, *others = self.layers.values()
        if None in self.layers or (layer_type is None and all(other == first for other in others)):
            return first
        if layer_type not in self.layers:
            raise ValueError(f"layer_type must be one of {list(self.layers)}, not {layer_type!r}")
        return self.layers[layer_type]


def read_model(config: Any) -> Model:
    """Raises ValueError for a model with no RoPE, an unsupported layout, or a senseless value."""
    config = config_mapping(config)
    model_type, stated, defaults = text_model(config)
    settings, notes = defaults | stated, list[str]()
    is_unknown = bool(model_type) and model_type not in families()
    family = families().get(model_type) or _assumed_family(model_type, settings, notes)
    layers = _layers(model_type, family, settings, notes)
    taken = defaults_in_effect(lambda each: _layers(model_type, family, each, []), defaults, stated)
    guess = f"The pairing of the unknown model_type {model_type!r} is a guess."
    return Model(
        str(config.get("model_type") or model_type),
        (*dict.fromkeys(notes), *defaults_note(model_type, taken)),
        tuple(_unknowable(model_type, settings | derived_sizes(model_type, settings))) if is_unknown else (),
        layers,
        guess if is_unknown and "rope_interleave" not in settings else "",
    )


def read_layer(config: Mapping[str, Any], index: int) -> Layer | None:
    """The rotation in one layer of the text model, or None if that layer does not rotate."""
    model_type, stated, defaults = text_model(config)
    settings = defaults | stated
    family = families().get(model_type) or _assumed_family(model_type, settings, [])
    found = settings_of_layer(model_type, settings | derived_sizes(model_type, settings), index)
    if found is None:
        return None
    name, own = found
    return _layer(model_type, family, own, name, [])


def _layers(model_type: str, family: Family, settings: Settings, notes: list[str]) -> dict[str | None, Layer]:
    by_type = split_by_layer_type(model_type, settings | derived_sizes(model_type, settings))
    return {name: _layer(model_type, family, own, name, notes) for name, own in by_type.items()}


def _unknowable(model_type: str, settings: Settings) -> Iterator[str]:
    """What an unknown family's config leaves to its code, or says in words that we cannot read."""
    keys = set(_keys_within(settings))
    for key in ("rope_theta", "num_attention_heads"):
        if key not in keys:
            yield f"The config has no {key}, and the default of {model_type!r} is unknown: add it to a copy."
    for key, pattern in _LOOKALIKES.items():
        others = sorted(other for other in keys if re.search(pattern, other))
        if others and key not in settings and "qk_nope_head_dim" not in settings:
            yield f"The config has no {key}, which {', '.join(others)} may stand for: add it to a copy."


def _keys_within(value: object) -> Iterator[str]:
    """The keys that have a value, at any depth, apart from those of other models."""
    if isinstance(value, list | tuple):
        for member in value:
            yield from _keys_within(member)
    elif isinstance(value, Mapping):
        for key, member in value.items():
            if member and not (isinstance(member, Mapping) and (key == VISION or member.get("model_type"))):
                yield str(key)
                yield from _keys_within(member)


def _assumed_family(model_type: str, settings: Settings, notes: list[str]) -> Family:
    unknown = f"The model_type {model_type!r} is unknown" if model_type else "The config has no model_type"
    if "qk_rope_head_dim" in settings and settings.get("rope_interleave", True):
        notes.append(f"{unknown}: assumed DeepSeek-V3's layout, a trailing span read adjacent, written half.")
        return Family("adjacent", "half")
    pairing: Pairing = "adjacent" if settings.get("rope_interleave") else "half"
    notes.append(f"{unknown}: assumed {pairing} pairing.")
    return Family(pairing, pairing)


def _layer(model_type: str, family: Family, settings: Settings, name: str | None, notes: list[str]) -> Layer:
    if "max_position_embeddings" not in settings:
        notes.append(f"The config has no max_position_embeddings: assumed {_ASSUMED_CONTEXT}.")
    context = whole("max_position_embeddings", settings.get("max_position_embeddings", _ASSUMED_CONTEXT))
    if model_type and "num_attention_heads" not in settings:
        notes.append("The config has no num_attention_heads: assumed 1.")
    heads = whole("num_attention_heads", settings.get("num_attention_heads", 1))
    head_dim, start, width = _span(model_type, family, settings, heads, notes)
    parameters = normalised_block(model_type, settings, width, context, by_layer=bool(name), notes=notes)
    layout, sections = _sections(family, settings["rope_parameters"], parameters["rope_type"], width, notes)
    k_heads = settings.get("num_key_value_heads", heads)
    if start and "qk_nope_head_dim" in settings and model_type != "deepseek_v4":
        k_heads = heads  # latent attention makes a key for each query head, whatever the config says
    elif model_type and not family.defaults and "num_key_value_heads" not in settings:
        notes.append("The config has no num_key_value_heads: assumed as many as the query heads.")
    plain_halves = family.output_pairing == "half" and settings.get("rope_interleave") is False
    return Layer(
        heads=heads,
        k_heads=whole("num_key_value_heads", k_heads),
        head_dim=head_dim,
        rotary_start=start,
        rotary_dim=width,
        pairing="half" if plain_halves else family.pairing,
        output_pairing=family.output_pairing,
        conjugate=model_type == "nanochat",
        max_position_embeddings=context,
        rope_parameters=parameters,
        section_layout=layout,
        sections=sections,
        qk_norm=read_qk_norm(model_type, settings),
    )


def _span(
    model_type: str, family: Family, settings: Settings, heads: int, notes: list[str]
) -> tuple[int, int, int]:
    """(head_dim, rotary_start, rotary_dim)"""
    block = settings["rope_parameters"]
    trailing = "qk_rope_head_dim" in (family.defaults or settings)
    if trailing and "qk_nope_head_dim" in settings and model_type != "deepseek_v4":
        start = whole("qk_nope_head_dim", settings["qk_nope_head_dim"], least=0)
        width = even("qk_rope_head_dim", settings["qk_rope_head_dim"])
        return start + width, start, width
    if "head_dim" in settings:
        head_dim = whole("head_dim", settings["head_dim"], most=WIDEST_HEAD)
    elif "hidden_size" in settings and "num_attention_heads" in settings:
        head_dim = whole("hidden_size", settings["hidden_size"]) // heads
    else:
        raise ValueError("the config needs head_dim, or hidden_size and num_attention_heads")
    share = block.get("partial_rotary_factor")
    channels = settings.get("qk_rope_head_dim" if trailing else "rotary_dim")
    if share is None and (channels is None or trailing):
        share = settings.get("partial_rotary_factor")
    if block.get("rope_type", block.get("type")) == "proportional":
        channels = head_dim
    elif share is not None:
        channels = int(head_dim * positive("partial_rotary_factor", share))
        if share != 1 and family.defaults and not trailing and "partial_rotary_factor" not in family.defaults:
            notes.append(f"Applied partial_rotary_factor, which transformers' {model_type} does not support.")
    width = even("the rotated width", head_dim if channels is None else channels)
    if width > head_dim:
        raise ValueError(f"the rotated width {width} exceeds head_dim {head_dim}")
    return head_dim, head_dim - width if trailing else 0, width


def _sections(
    family: Family, block: Settings, rope_type: str, width: int, notes: list[str]
) -> tuple[SectionLayout | None, tuple[int, ...]]:
    if rope_type == "axial":
        return "blocked", (width // 4, width // 4)
    sections, layout = block.get("mrope_section") or family.sections, family.section_layout
    if not sections:
        return None, ()
    if not isinstance(sections, list | tuple):
        raise ValueError(f"mrope_section must be a list of pair counts, not {sections!r}")
    if not block.get("mrope_section"):
        notes.append(f"The config has no mrope_section: took its family's default, {list(sections)}.")
    if layout is None:
        layout = "alternating" if block.get("mrope_interleaved") or block.get("interleaved") else "blocked"
        notes.append(f"Assumed that the axes of mrope_section are {layout}.")
    pair_axes(layout, sections, width // 2)  # refuses sections that do not fit
    return layout, tuple(map(int, sections))
