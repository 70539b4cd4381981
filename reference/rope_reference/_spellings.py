"""Finds the text model in a config.json, and renames its keys to transformers' current ones."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from rope_reference._arguments import positive, whole
from rope_reference._families import (
    DEFAULT_TEXT_MODELS,
    IGNORE_ROPE_KEYS,
    READ_ROPE_INTERLEAVE,
    families,
    listed_name,
    refuse_unsupported,
    without_rope,
)
from rope_reference._nesting import other_parts, text_path
from rope_reference._qk_norm import qk_norms

Settings: TypeAlias = dict[str, Any]

GEMMA_3 = ("gemma3_text", "gemma3n_text", "t5gemma2_text", "t5gemma2_decoder")
GEMMA_4 = ("gemma4_text", "gemma4_unified_text", "diffusion_gemma_text", "embedding_gemma2_text")
MODERNBERT = ("modernbert", "modernbert-decoder")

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

# The defaults of keys that have no column in the table of families.
_OWN_DEFAULTS: dict[str, Settings] = {
    **{name: {"rotary_dim": 64} for name in ("gptj", "codegen")},
    **{name: {"original_max_position_embeddings": 4096} for name in ("phi3", "phi4_multimodal")},
    **{name: {"rope_local_base_freq": 10000} for name in GEMMA_3},
    **{name: {"global_head_dim": 512} for name in GEMMA_4},
    **{name: {"global_rope_theta": 160000, "local_rope_theta": 10000} for name in MODERNBERT},
    **{name: {"qk_norm_type": "qwen3"} for name in ("molmo2_text", "molmo3_text")},
    **{name: {"use_qk_norm": True} for name in ("param2moe", "sarvam_moe")},
    **{name: {"sliding_window": 4096} for name in ("exaone4", "exaone_moe")},
    "kolibri1": {"sliding_window": 513},
    "glm4_moe": {"use_qk_norm": False},
    "chatglm": {"rope_interleave": True, "partial_rotary_factor": 0.5, "rope_theta": 10000},
    "deepseek_v4": {"compress_rope_theta": 160000},
    "falcon": {"multi_query": True},
    "jetmoe": {"num_experts_per_tok": 2},
}


class NoRope(ValueError):
    """The model does not rotate at all, which is no fault in one part of a larger model."""


class MayRotate(ValueError):
    """Neither the config nor our tables say whether the model rotates."""


def text_model(config: Mapping[str, Any]) -> tuple[str, Settings, Settings]:
    """The text model's type, its stated settings and its defaults. Refuses what has no usable RoPE."""
    path = text_path(config)
    named = [str(each["model_type"]) for each in reversed(path) if each.get("model_type")]
    for name in reversed(named):
        refuse_unsupported(name)
    innermost, text = next(iter(named), ""), path[-1]
    model_type = next(filter(None, map(listed_name, named)), DEFAULT_TEXT_MODELS.get(innermost, innermost))
    rotates = _has_rope(model_type, text)
    if not rotates:
        label = f"model_type {innermost!r}" if named else "this config"
        parts = ", ".join(key for key, _, _ in other_parts(config))
        apart = f", leaving aside its {parts}" if parts else ""
        if rotates is None:
            raise MayRotate(
                f"cannot tell whether {label} rotates{apart}: it has no RoPE key, and no default is known"
            )
        raise NoRope(f"{label} has no rotary position embedding{apart}")
    _refuse_null(text)
    settings = {key: value for key, value in text.items() if value is not None}
    if model_type == "dbrx":
        settings = {**settings.get("attn_config", {}), **settings}
    _rename(settings, _SIZE_SPELLINGS)
    if model_type in READ_ROPE_INTERLEAVE and "rope_interleave" in text:
        settings["rope_interleave"] = bool(text["rope_interleave"])
    if model_type not in families():
        _rename(settings, _ROPE_SPELLINGS)
    _respell_family(model_type, settings)
    _join_blocks(settings)
    defaults = _defaults(model_type, settings)
    for key in text.keys() & {"num_key_value_heads", "sliding_window"}:
        defaults.pop(key, None)  # null means "as many as the query heads", and "no window"
    return model_type, settings, defaults


def _has_rope(model_type: str, config: Mapping[str, Any]) -> bool | None:
    """None if nothing says."""
    if model_type in IGNORE_ROPE_KEYS or config.get("alibi"):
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
    if known or any(re.search("(^|_)(rope|rotary)", str(key)) for key in config):
        return True
    return False if model_type in without_rope() else None


def _refuse_null(text: Mapping[str, Any]) -> None:
    """Elsewhere null means the default. For these it is a lost number, with which no model can be built."""
    blocks = [text[key] for key in ("rope_scaling", "rope_parameters") if isinstance(text.get(key), Mapping)]
    blocks += [each for block in blocks for each in block.values() if isinstance(each, Mapping)]
    needed = ["^(rope_theta|rotary_emb_base)$"]
    if any(block.get("rope_type") == "llama3" for block in blocks):
        needed.append("^original_max_position_embeddings$")
    for pattern in needed:
        found = [
            item for place in (text, *blocks) for item in place.items() if re.search(pattern, str(item[0]))
        ]
        if found and all(value is None for _, value in found):
            raise ValueError(f"{found[0][0]} is null: give its number, or leave the key out for the default")


def _rename(settings: Settings, spellings: Mapping[str, tuple[str, ...]]) -> None:
    for key, others in spellings.items():
        for other in others:
            if other in settings:
                settings.setdefault(key, settings[other])


def _join_blocks(settings: Settings) -> None:
    """A rope_scaling that is added to a newer file replaces its scaling, and not its base, width or axes."""
    old, new = settings.get("rope_scaling"), settings.get("rope_parameters")
    if old and isinstance(old, Mapping) and isinstance(new, Mapping):
        kept = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
        settings["rope_scaling"] = {key: new[key] for key in kept if key in new and key not in settings} | {
            **old
        }


def _defaults(model_type: str, settings: Settings) -> Settings:
    family = families().get(model_type)
    defaults: Settings = dict(family.defaults) if family else {}
    if (
        family
        and family.default_block
        and not (settings.get("rope_scaling") or settings.get("rope_parameters"))
    ):
        settings.pop("rope_parameters", None)
        defaults["rope_parameters"] = family.default_block
    if norm := qk_norms().get(model_type):
        defaults["rms_norm_eps"] = norm.eps
    return defaults | _OWN_DEFAULTS.get(model_type, {})


def _respell_family(model_type: str, settings: Settings) -> None:
    """The keys that only some known families read."""
    if model_type in families() and model_type not in ("gptj", "codegen", "minimax_m2"):
        settings.pop("rotary_dim", None)
    if model_type in families() and model_type not in READ_ROPE_INTERLEAVE:
        settings.pop("rope_interleave", None)
    match model_type:
        case "gptj" | "codegen":
            for unread in ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"):
                settings.pop(unread, None)
        case "dory" if isinstance(blocks := settings.get("layer_types"), list):  # it lists each MLP too
            settings["layer_types"] = [block for block in blocks if block != "mlp"]
        case "esm":
            for unread in ("rope_scaling", "rope_parameters"):
                settings.pop(unread, None)
        case "minimax_m2" if "partial_rotary_factor" in settings:
            settings.pop("rotary_dim", None)
        case "gpt_neox" | "gpt_neox_japanese":
            for unread in ("rope_theta", "partial_rotary_factor"):
                settings.pop(unread, None)
            _rename(settings, {"rope_theta": ("rotary_emb_base",), "partial_rotary_factor": ("rotary_pct",)})
        case "jetmoe":
            _rename(settings, {"head_dim": ("kv_channels",)})
        case "step3p5":
            _rename(settings, {"num_key_value_heads": ("num_attention_groups",)})
            other = settings.get("attention_other_setting")
            if isinstance(other, Mapping) and "num_attention_heads" in other:
                settings.setdefault("num_sliding_attention_heads", other["num_attention_heads"])
        case "molmo2_text":
            _rename(settings, {"rms_norm_eps": ("layer_norm_eps",)})
        case "bamba":
            settings.pop("partial_rotary_factor", None)
        case "qwen2_vl_vision":  # hidden_size is the width that it hands to the text model
            settings.pop("hidden_size", None)
            _rename(settings, {"hidden_size": ("embed_dim",)})
        case "chatglm":
            if settings.get("position_encoding_2d"):
                raise ValueError("model_type 'chatglm' with position_encoding_2d is not supported")
            if "rope_ratio" in settings:
                settings.setdefault("rope_theta", 10000 * positive("rope_ratio", settings["rope_ratio"]))
            if settings.get("multi_query_attention"):
                _rename(settings, {"num_key_value_heads": ("multi_query_group_num",)})


def derived_sizes(model_type: str, settings: Settings) -> Settings:
    """The sizes that some families work out from other keys, stated or not."""
    match model_type:
        case "falcon" | "RefinedWeb" | "RefinedWebModel":
            if settings.get("multi_query") and not settings.get("new_decoder_architecture"):
                return {"num_key_value_heads": 1}
        case "jetmoe":
            groups = whole("num_key_value_heads", settings.get("num_key_value_heads"))
            return {
                "num_attention_heads": groups * whole("num_experts_per_tok", settings["num_experts_per_tok"])
            }
        case "zamba2":  # its attention reads the hidden state and the embeddings side by side
            return {"hidden_size": 2 * whole("hidden_size", settings["hidden_size"])}
        case "nemotron-nas" if "block_configs" in settings:
            heads = whole("num_attention_heads", settings.get("num_attention_heads"))
            return {"num_key_value_heads": heads // _heads_in_group(settings["block_configs"])}
    return {}


def _heads_in_group(blocks: Any) -> int:
    """Nemotron's searched models say, block by block, how many query heads share a key head."""
    try:
        sizes = {block["attention"].get("n_heads_in_group") for block in blocks} - {None}
    except (TypeError, KeyError, AttributeError):
        raise ValueError("block_configs must be a list of blocks, each with its attention") from None
    if len(sizes) != 1:
        raise ValueError(f"block_configs must give one n_heads_in_group for all blocks, not {len(sizes)}")
    return whole("n_heads_in_group", sizes.pop())
