"""Splits a model's settings by layer type, where its layers rotate differently."""

from collections.abc import Mapping
from typing import Any

from rope_reference._arguments import whole
from rope_reference._spellings import GEMMA_3, GEMMA_4, MODERNBERT, Settings

FULL, SLIDING = "full_attention", "sliding_attention"
_LISTS_BY_LAYER = {
    "rope_theta": "rope_theta",
    "layer_rope_theta": "layer_rope_theta",
    "partial_rotary_factors": "partial_rotary_factor",
    "num_attention_heads_per_layer": "num_attention_heads",
}
# The keys that say which layer is of which kind. A config class works them out if its file has none.
LAYER_PLANS = ("layer_types", "mlp_layer_types", "no_rope_layers", "layer_rope_theta")
# In these families only the sliding layers rotate; in the second group, only if the model has a window.
_ONLY_SLIDING = ("afmoe", "beam", "cohere2", "cohere2_moe", "flint", "kolibri1_1", "lara_mini")
_ONLY_SLIDING_IF_ANY = ("exaone4", "exaone_moe", "kolibri1")


def settings_of_layer(model_type: str, settings: Settings, index: int) -> tuple[str | None, Settings] | None:
    """One layer's name and settings, as `split_by_layer_type` gives them. None if it does not rotate."""
    _refuse_malformed(settings)
    if not _rotates(model_type, settings, index):
        return None
    lists = [key for key in ("layer_types", *_LISTS_BY_LAYER) if isinstance(settings.get(key), list | tuple)]
    alone = settings | {key: [_entry(settings, key, index)] for key in lists}
    if "per_layer_config" in settings:
        by_index = {int(key): values for key, values in settings["per_layer_config"].items()}
        alone["per_layer_config"] = {0: by_index.get(index, {})}
    layers = split_by_layer_type(model_type, alone)
    if None in layers:
        return None, layers[None]
    if "scaled" in layers:
        name = "scaled" if index in settings["rope_scaling_layers"] else "unscaled"
    elif model_type == "deepseek_v4":
        name = "main" if _entry(settings, "layer_types", index) == SLIDING else "compress"
    else:
        name = _entry(settings, "layer_types", index)
    if name in layers:
        return name, layers[name]
    block = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if name in block or model_type == "ergo":  # its block is null
        return None
    raise ValueError(f"rope_parameters says nothing of layer {index}, of type {name!r}")


def _rotates(model_type: str, settings: Settings, index: int) -> bool:
    # Despite its name, no_rope_layers holds 1 for a layer that rotates.
    for key in ("no_rope_layers", "layer_rope_theta"):
        if settings.get(key) and not _entry(settings, key, index):
            return False
    rotates_dense = (
        model_type == "cohere2_moe" and settings.get("prefix_dense_sliding_window_pattern", 1) == 1
    )
    if rotates_dense and _entry(settings, "mlp_layer_types", index) == "dense":
        return True
    if model_type in _ONLY_SLIDING or (model_type in _ONLY_SLIDING_IF_ANY and "sliding_window" in settings):
        return bool(_entry(settings, "layer_types", index) == SLIDING)
    return True


def _entry(settings: Settings, key: str, index: int) -> Any:
    values = settings.get(key)
    if not isinstance(values, list | tuple) or index >= len(values):
        raise ValueError(f"its layers differ, and {key} has no entry for layer {index}")
    return values[index]


def split_by_layer_type(model_type: str, settings: Settings) -> dict[str | None, Settings]:
    """The settings of each layer type that rotates, each with one flat `rope_parameters`."""
    _refuse_malformed(settings)
    block = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(block, Mapping):
        raise ValueError(f"rope_parameters or rope_scaling must be a mapping, not {block!r}")
    blocks = _blocks(model_type, settings, block)
    overrides = _layer_overrides(settings)
    if None in blocks and len({repr(override) for override in overrides.values()}) > 1:
        blocks = dict.fromkeys(overrides, blocks[None])
    if used := [name for name in blocks if name in settings.get("layer_types", ())]:
        blocks = {name: blocks[name] for name in used}
    layers = {}
    for name, parameters in blocks.items():
        override = overrides.get(name, {}) if name else next(iter(overrides.values()), {})
        layer = settings | _family_overrides(model_type, settings, name) | override
        if "layer_rope_theta" in override:
            parameters = {**parameters, "rope_theta": override["layer_rope_theta"]}
        layers[name] = layer | {"rope_parameters": parameters}
    return layers


def _refuse_malformed(settings: Settings) -> None:
    for key, kind, members in (
        ("layer_types", list | tuple, str),
        ("rope_scaling_layers", list | tuple, int),
        ("per_layer_config", Mapping, Mapping),
    ):
        if (value := settings.get(key)) is None:
            continue
        if not isinstance(value, kind) or not all(
            isinstance(member, members)
            for member in (value.values() if isinstance(value, Mapping) else value)
        ):
            raise ValueError(f"{key} cannot be {value!r}")


def _blocks(model_type: str, settings: Settings, block: Mapping[str, Any]) -> dict[str | None, Settings]:
    """The rope block of each layer type, from the current spelling or a family's older one."""
    nested, flat = _nested(block), {} if _nested(block) else dict(block)
    current, scaling = _nested(settings.get("rope_parameters", {})), flat
    full, sliding = (nested or current).get(FULL, {}), (nested or current).get(SLIDING, {})
    match model_type:
        case _ if model_type in GEMMA_3:
            local = {"rope_theta": settings["rope_local_base_freq"]}
            return {FULL: full | scaling, SLIDING: local | sliding}
        case _ if model_type in MODERNBERT:
            return {
                FULL: {"rope_theta": settings["global_rope_theta"]} | full | scaling,
                SLIDING: {"rope_theta": settings["local_rope_theta"]} | sliding | scaling,
            }
        case "olmo3" | "step3p5":
            return {FULL: full | scaling, SLIDING: sliding}
        case "ergo" if not nested:
            return {SLIDING: flat}
        case "deepseek_v4" if not nested:
            base = {"rope_theta": settings["compress_rope_theta"]}
            return {"main": {}, "compress": {"attention_factor": 1.0} | scaling | base}
        case "molmo2_text" if flat and "rope_scaling_layers" in settings:
            if len(settings["rope_scaling_layers"]) != settings.get("num_hidden_layers"):
                return {"scaled": flat, "unscaled": {**flat, "rope_type": "default"}}
    return nested or {None: flat}


def _nested(block: object) -> dict[str | None, Settings]:
    """A null in place of a layer type's block means that those layers do not rotate."""
    items = block.items() if isinstance(block, Mapping) else ()
    return {name: dict(inner) for name, inner in items if isinstance(inner, Mapping)}


def _family_overrides(model_type: str, settings: Settings, layer_type: str | None) -> Settings:
    if model_type in GEMMA_4 and layer_type == FULL and "per_layer_config" not in settings:
        always = model_type in ("diffusion_gemma_text", "embedding_gemma2_text")
        heads = settings.get("num_global_key_value_heads", 1 if model_type == "embedding_gemma2_text" else 0)
        own_keys = (
            {"num_key_value_heads": heads} if heads and settings.get("attention_k_eq_v", always) else {}
        )
        return {"head_dim": settings["global_head_dim"]} | own_keys
    if model_type == "mimo_v2_flash" and layer_type == SLIDING:
        return {"num_key_value_heads": 2 * whole("num_key_value_heads", settings.get("num_key_value_heads"))}
    if layer_type == SLIDING and "num_sliding_attention_heads" in settings:
        return {"num_attention_heads": settings["num_sliding_attention_heads"]}
    return {}


def _layer_overrides(settings: Settings) -> dict[str | None, Settings]:
    """What the config sets layer by layer, gathered by layer type."""
    lists = {
        new: settings[key] for key, new in _LISTS_BY_LAYER.items() if isinstance(settings.get(key), list)
    }
    by_index = {int(index): values for index, values in settings.get("per_layer_config", {}).items()}
    if not lists and not by_index:
        return {}
    layer_types = settings.get("layer_types") or [None] * max(map(len, lists.values()), default=0)
    overrides: dict[str | None, Settings] = {}
    for index, name in enumerate(layer_types):
        given = {key: values[index] for key, values in lists.items() if index < len(values)}
        given |= {
            key: value for key, value in by_index.get(index, {}).items() if "head" in key or "rope" in key
        }
        if given.get("layer_rope_theta") != 0 and overrides.setdefault(name, given) != given:
            raise ValueError(f"layers of one type ({name}) differ: {overrides[name]} and {given}")
    if not overrides:
        raise ValueError("the settings given layer by layer need layer_types, and a layer that rotates")
    return overrides
