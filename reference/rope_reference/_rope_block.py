"""One layer type's rope block, in transformers' current spelling and with only the keys that count."""

from rope_reference._arguments import positive
from rope_reference._families import families
from rope_reference._spellings import Settings

_ASSUMED_BASE = 10000
_CONTEXT = "original_max_position_embeddings"
_KEYS = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": (
        *("factor", _CONTEXT, "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "mscale", "mscale_all_dim"),
    ),
    "longrope": ("factor", _CONTEXT, "short_factor", "long_factor", "attention_factor"),
    "llama3": ("factor", _CONTEXT, "low_freq_factor", "high_freq_factor"),
    "proportional": ("factor", "partial_rotary_factor"),
}
_OLD_TYPES = {"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn"}


def normalised_block(
    model_type: str, settings: Settings, width: int, context: int, *, by_layer: bool, notes: list[str]
) -> Settings:
    given = {key: value for key, value in settings["rope_parameters"].items() if value is not None}
    rope_type = _rope_type(model_type, given)
    inherited = {key: settings[key] for key in ("rope_theta", "partial_rotary_factor") if key in settings}
    block = {_CONTEXT: context} | inherited | given
    if _CONTEXT in settings and not by_layer:
        block[_CONTEXT] = settings[_CONTEXT]
    if "rope_theta" not in block:
        notes.append(f"The config has no rope_theta: assumed {_ASSUMED_BASE}.")
    base = positive("rope_theta", block.get("rope_theta", _ASSUMED_BASE))
    if rope_type == "dynamic" and block.get("alpha") and _reads("hunyuan", model_type):
        exponent = width / (width - 2) if width > 2 else 0
        return {"rope_type": "default", "rope_theta": base * positive("alpha", block["alpha"]) ** exponent}
    if by_layer and not block.pop("truncate", True):
        notes.append("Ignored truncate in a layer type's block, as transformers does.")
    keys = _KEYS.get(rope_type, ())
    if rope_type == "longrope" and _reads("phimoe", model_type):
        keys += ("short_mscale", "long_mscale")
        if model_type == "phimoe":
            notes.append("Long sequences use long_factor, where transformers' phimoe keeps short_factor.")
    return {"rope_type": rope_type, "rope_theta": base} | {key: block[key] for key in keys if key in block}


def _rope_type(model_type: str, block: Settings) -> str:
    rope_type = str(block.get("rope_type", block.get("type", "default")))
    known = model_type in families()
    if rope_type == "yarn" and model_type in ("phi3", "phi4_multimodal"):
        return "longrope"
    if rope_type == "default" and known and model_type.endswith(("_vision", "_vision_encoder")):
        return "axial"
    if model_type and not known and (rope_type == "axial" or model_type.endswith("_vision")):
        raise ValueError(f"vision models lay out their axes in several ways, and {model_type!r} is unknown")
    return _OLD_TYPES.get(rope_type, rope_type)


def _reads(prefix: str, model_type: str) -> bool:
    """Whether a family's own key counts: in that family, and in models that we know nothing about."""
    return model_type.startswith(prefix) or model_type not in families()
