"""Finds the text model in a config.json, and renames its keys to transformers' current ones."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from rope_reference._arguments import positive, whole
from rope_reference._families import UNSUPPORTED, WITHOUT_ROPE, families, listed_name

Settings: TypeAlias = dict[str, Any]

_NESTS = ("thinker_config", "text_config", "llm_config", "language_config", "decoder")
_SIZE_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model", "model_dim"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "n_kv_heads", "kv_n_heads"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "model_max_length", "seq_length"),
}
_ROPE_SPELLINGS = {
    "head_dim": ("kv_channels", "attention_head_dim"),
    "rope_theta": ("rotary_emb_base", "rope_base", "rope_freq_constant"),
    "partial_rotary_factor": ("rotary_pct", "rope_pct", "rotary_emb_fraction", "rotary_percentage"),
    "rope_interleave": ("rope_interleaved", "rotary_emb_interleaved", "rope_traditional"),
}


class NoRope(ValueError):
    """The model does not rotate at all, which is no fault in one part of a larger model."""


def text_model(config: Mapping[str, Any]) -> tuple[str, Settings]:
    """The text model's type and its settings, class defaults included. Refuses what has no usable RoPE."""
    types = [config.get("model_type")]
    while nest := next((key for key in _NESTS if isinstance(config.get(key), Mapping)), None):
        config = config[nest]
        types.append(config.get("model_type"))
    named = [str(name) for name in reversed(types) if name]
    listed = [name for name in map(listed_name, named) if name]
    model_type = next(iter(listed + named), "")
    label = f"model_type {named[-1]!r}" if named else "this config"
    if UNSUPPORTED.intersection(listed):
        raise ValueError(f"{label} has a rotary layout of its own, which is not supported")
    settings = {key: value for key, value in config.items() if value is not None}
    if not _has_rope(model_type, config):
        raise NoRope(f"{label} has no rotary position embedding")
    if model_type == "dbrx":
        settings = {**settings.get("attn_config", {}), **settings}
    _rename(settings, _SIZE_SPELLINGS)
    family = families().get(model_type)
    if family is None:
        _rename(settings, _ROPE_SPELLINGS)
    defaults = dict(family.defaults) if family else {}
    if "num_key_value_heads" in config:  # null means "as many as the query heads"
        defaults.pop("num_key_value_heads", None)
    _respell_family(model_type, settings, defaults)
    return model_type, defaults | settings


def _has_rope(model_type: str, config: Mapping[str, Any]) -> bool:
    if model_type in WITHOUT_ROPE or config.get("alibi"):
        return False
    if any(config.get(switch) is False for switch in ("rope", "rotary", "use_rope")):
        return False
    if model_type == "zamba2":
        return bool(config.get("use_mem_rope"))
    if model_type == "olmo_hybrid":
        block = config.get("rope_parameters")
        return not isinstance(block, Mapping) or block.get("rope_theta", 1) is not None
    kind = config.get("position_embedding_type")
    if model_type in ("esm", "granitemoehybrid") or (kind and model_type not in families()):
        return bool(re.search("rope|rotary", str(kind), re.IGNORECASE))
    known = model_type in families() or model_type == "chatglm"
    return known or any(re.search("(^|_)(rope|rotary)", str(key)) for key in config)


def _rename(settings: Settings, spellings: Mapping[str, tuple[str, ...]]) -> None:
    for key, others in spellings.items():
        for other in others:
            if other in settings:
                settings.setdefault(key, settings[other])


def _respell_family(model_type: str, settings: Settings, defaults: Settings) -> None:
    """The keys that only some known families read."""
    if model_type in families() and model_type not in ("gptj", "codegen", "minimax_m2"):
        settings.pop("rotary_dim", None)
    match model_type:
        case "gptj" | "codegen":
            for unread in ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"):
                settings.pop(unread, None)
            defaults["rotary_dim"] = 64
        case "minimax_m2" if "partial_rotary_factor" in settings:
            settings.pop("rotary_dim", None)
        case "gpt_neox" | "gpt_neox_japanese":
            settings["rope_theta"] = settings.get("rotary_emb_base", defaults["rope_theta"])
            settings["partial_rotary_factor"] = settings.get("rotary_pct", defaults["partial_rotary_factor"])
        case "falcon" | "RefinedWeb" | "RefinedWebModel":
            if settings.get("multi_query", model_type == "falcon") and not settings.get(
                "new_decoder_architecture"
            ):
                settings["num_key_value_heads"] = 1
        case "phi3" | "phi4_multimodal":
            defaults["original_max_position_embeddings"] = 4096
        case "jetmoe":
            _rename(settings, {"head_dim": ("kv_channels",)})
            groups = (defaults | settings).get("num_key_value_heads")
            experts = whole("num_experts_per_tok", settings.get("num_experts_per_tok", 2))
            settings["num_attention_heads"] = whole("num_key_value_heads", groups) * experts
        case "zamba2":  # its attention reads the hidden state and the embeddings side by side
            settings["hidden_size"] = 2 * whole("hidden_size", (defaults | settings)["hidden_size"])
        case "step3p5":
            _rename(settings, {"num_key_value_heads": ("num_attention_groups",)})
            other = settings.get("attention_other_setting")
            if isinstance(other, Mapping) and "num_attention_heads" in other:
                settings.setdefault("num_sliding_attention_heads", other["num_attention_heads"])
        case "bamba":
            settings.pop("partial_rotary_factor", None)
        case "qwen2_vl_vision":  # hidden_size is the width that it hands to the text model
            settings["hidden_size"] = settings.get("embed_dim", defaults["hidden_size"])
        case "chatglm":
            if settings.get("position_encoding_2d"):
                raise ValueError("model_type 'chatglm' with position_encoding_2d is not supported")
            defaults.update(
                rope_interleave=True,
                partial_rotary_factor=0.5,
                rope_theta=10000 * positive("rope_ratio", settings.get("rope_ratio", 1)),
            )
            if settings.get("multi_query_attention"):
                _rename(settings, {"num_key_value_heads": ("multi_query_group_num",)})
