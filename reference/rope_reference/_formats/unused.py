"""Finds the keys that look like RoPE and had no effect."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from rope_reference._effects import KeyPath, has_effect
from rope_reference._formats.reading import Reading
from rope_reference._layer import Layer
from rope_reference._nesting import TOWARDS_TEXT

Reader: TypeAlias = Callable[[Mapping[str, Any]], Reading]

_LOOKS_LIKE_ROPE = re.compile(
    r"(?<![a-z])rope|rope(?![a-z])|rotary|yarn|theta|(?<![a-z])ntk|inv_freq|freq_base|axes_dim", re.IGNORECASE
)
# These hold names of labels, modules and files.
_NO_SETTINGS = re.compile(r"label2id|id2label|auto_map|quantization(_config)?|.*_plan")
# Which layers or tokens rotate, the softmax's scale, and notes on training: none changes a rotation.
_HARMLESS = re.compile(
    r"no_rope_layers?(_interval)?|use_rope_layers|rope_pattern|rope_temporal_skip_len|use_layer3d_rope"
    r"|llama_4_scaling_beta|finetuned|time_theta|ignore_keys_at_rope_validation"
)
# A key that no reader needs is no loss where it says what was understood anyway.
_RESTATEMENTS: dict[str, Callable[[Layer], Any]] = {
    r"(compress_)?rope_theta|freq_base(_swa)?|rotary_emb_base": lambda layer: layer.rope_parameters[
        "rope_theta"
    ],
    r"rotary_dim|(qk_)?rope_head_dim|dimension_count(_swa)?": lambda layer: layer.rotary_dim,
    r"partial_rotary_factor|ro(pe|tary)_pct": lambda layer: layer.rotary_dim / layer.head_dim,
    r"rope_interleaved?": lambda layer: layer.pairing == "adjacent",
    r"(mrope_)?interleaved": lambda layer: layer.section_layout == "alternating",
    r"use_mrope": lambda layer: bool(layer.sections),
    r"(rope_)?type": lambda layer: layer.rope_parameters["rope_type"].replace("longrope", "su"),
    r"(rope_scaling_)?factor": lambda layer: layer.rope_parameters.get("factor", 1),
    r"(yarn_)?beta_fast": lambda layer: layer.rope_parameters.get("beta_fast", 32),
    r"(yarn_)?beta_slow": lambda layer: layer.rope_parameters.get("beta_slow", 1),
    r"(yarn_)?truncate": lambda layer: layer.rope_parameters.get("truncate", True),
    r"(yarn_)?attn_factor|mscale(_all_dim)?": lambda layer: layer.frequencies(None)[1],
    r"(original_)?max_position_embeddings|original_context_length": lambda layer: (
        layer.max_position_embeddings
    ),
    r"original_max_position_embeddings": lambda layer: layer.rope_parameters.get(
        "original_max_position_embeddings"
    ),
    r"extrapolation_factor|yarn_ext_factor|use_rope|rotary": lambda _: 1,
    r"rotary_value": lambda _: False,
}


def read_whole(read: Reader, config: Mapping[str, Any]) -> Reading:
    """The reading, with a sentence that names the unused keys if there are any."""
    reading = read(config)
    if not reading.layers:
        return reading
    keys = {path: value for path, value in _leaves(config, ()) if _looks_like_rope(path)}
    used = [
        path
        for path, value in keys.items()
        if has_effect(lambda changed: read(changed).layers, config, path, value, reading.layers)
    ]
    unused = [
        ".".join(map(str, path))
        for path, value in keys.items()
        if path not in used
        and not any(_is_repeat(path, value, other, keys[other]) for other in used)
        and not _is_accounted_for(path, value, reading)
    ]
    if not unused:
        return reading
    names = ", ".join(unused)
    if not used and (reading.guess or not reading.kind):
        raise ValueError(f"the kind of model is unknown, and so is the meaning of {names}")
    sentence = (
        "This key looks like RoPE and was" if len(unused) == 1 else "These keys look like RoPE and were"
    )
    return replace(reading, unread=(*reading.unread, f"{sentence} not used: {names}."))


def _leaves(config: Mapping[Any, Any], above: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            if not _NO_SETTINGS.fullmatch(str(key)):
                yield from _leaves(value, (*above, key))
        elif value is not None and not (isinstance(value, list | tuple) and not value):
            yield (*above, key), value


def _looks_like_rope(path: KeyPath) -> bool:
    return any(_LOOKS_LIKE_ROPE.search(str(key)) for key in path)


def _word(path: KeyPath) -> str:
    """A GGUF key has its whole path in its name."""
    return str(path[-1]).rpartition(".")[2]


def _is_repeat(path: KeyPath, value: Any, used: KeyPath, used_value: Any) -> bool:
    """Configs often say a thing twice: at the top and in text_config, or in an old and a new spelling."""
    first, second = ({key for key in keys if not _looks_like_rope((key,))} for keys in (path[:-1], used[:-1]))
    if not first <= second or _word(path).removeprefix("rope_") != _word(used).removeprefix("rope_"):
        return False
    return bool(value == used_value) or (value, used_value) in (("mrope", "default"), ("yarn", "longrope"))


def _is_accounted_for(path: KeyPath, value: Any, reading: Reading) -> bool:
    word = _word(path)
    if _HARMLESS.fullmatch(word) or (word, value) == ("yarn_only_types", ["full_attention"]):
        return True
    in_layer_block = len(path) > 2 and path[-3] == "rope_parameters" and re.search("sliding|full", path[-2])
    if in_layer_block and path[-2] not in reading.layers:  # the model has no layer of that type
        return True
    return any(
        fact(layer) == value
        for pattern, fact in _RESTATEMENTS.items()
        if re.fullmatch(pattern, word)
        for layer in _layers_of(path, reading)
    )


def _layers_of(path: KeyPath, reading: Reading) -> list[Layer]:
    """Those of the part that holds the key: the text model's do not explain an audio tower's key."""
    nests = [
        str(key).removesuffix("_config") for key in path[:-1] if key not in TOWARDS_TEXT and _is_nest(key)
    ]
    if nests:
        return [layer for name, layer in reading.layers.items() if set(nests) <= set(name.split("."))]
    return [layer for name, layer in reading.layers.items() if not name.startswith("vision")]


def _is_nest(key: object) -> bool:
    return (str(key).endswith("_config") and key != "attn_config") or key == "encoder"
