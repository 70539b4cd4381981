"""Holds the reader's tables against each family of the installed transformers, by its own forward pass.

    python tests/reference/family_sweep.py [MODEL_TYPE ...]

Each family is built small, with random weights and with its own head sizes and RoPE. Exits with 1 if one differs.
"""

import copy
import importlib
import inspect
import re
import sys
import warnings
from collections import Counter

import numpy as np
import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

from rope_bench._errors import UsageError
from rope_bench._live.record import record_model
from rope_reference._families import families

FAMILIES = sorted(families().keys() & CONFIG_MAPPING_NAMES.keys())
MOST_WEIGHTS = 60_000_000
# The most that each size may be, by a pattern of its name.
SMALL = {
    r"vocab_size.*|.*_vocab_size": 64,
    r".*intermediate_size.*|.*ffn.*_(size|dim)|n_inner|.*_lora_rank|hidden_size_per_layer_input": 32,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"n_group|topk_group": 1,
    r"mamba_(d_state|chunk_size)|linear_(key|value)_head_dim": 16,
    r"linear_num_(key|value)_heads|index_n_heads": 2,
    r"num_hidden_layers|n_layers?|num_layers": 4,
}
# What a family needs besides, to rotate at all, to have each kind of layer, or to be built.
OWN = {
    "esm": {"position_embedding_type": "rotary", "vocab_size": 64, "pad_token_id": 0},
    "granitemoehybrid": {"position_embedding_type": "rope", "layer_types": ["mamba", "attention"] * 2},
    "zamba2": {"use_mem_rope": True, "layers_block_type": ["mamba", "hybrid"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
}


def small_settings(model_type):
    """Only sizes that leave the rotation alone, so that its keys keep the class's defaults."""
    defaults = CONFIG_MAPPING[model_type]().to_dict()
    settings = {
        key: most
        for key, value in defaults.items()
        for pattern, most in SMALL.items()
        if re.fullmatch(pattern, key) and type(value) is int and value > most
    }
    settings |= {key: 0 for key, value in defaults.items() if key.endswith("_token_id") and value is not None}
    heads_key = next((key for key in ("num_attention_heads", "n_head", "n_heads") if key in defaults), None)
    width_key = next((key for key in ("hidden_size", "n_embd", "d_model") if key in defaults), None)
    if heads_key and width_key:
        heads = defaults[heads_key]
        settings |= {heads_key: 2, width_key: 2 * min(defaults[width_key] // heads // 4 * 4, 128)}
        if "num_key_value_heads" in defaults:
            settings["num_key_value_heads"] = 2 if defaults.get("kv_lora_rank") else 1
    # The fewest layers that hold one of each kind.
    kinds = defaults.get("layer_types") or []
    if "num_hidden_layers" in settings:
        plans = [defaults.get(key) for key in ("layer_types", "no_rope_layers", "layer_rope_theta")]
        firsts = [plan.index(kind) for plan in plans if plan for kind in plan]
        settings["num_hidden_layers"] = max(2, max(firsts, default=0) + 1)
    return settings | OWN.get(model_type, {})


def model_class(config):
    """The one that can generate, if there is one."""
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    mapped = [
        names.get(config.model_type) for names in (MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES)
    ]
    found = [getattr(transformers, name, None) for name in mapped if isinstance(name, str)]
    found += [
        kind for kind in vars(module).values() if inspect.isclass(kind) and issubclass(kind, PreTrainedModel)
    ]
    takes_ids = [kind for kind in found if kind and "input_ids" in inspect.signature(kind.forward).parameters]

    def is_own(kind):
        annotation = getattr(inspect.signature(kind.__init__).parameters.get("config"), "annotation", None)
        return type(config) in (kind.config_class, annotation)

    return next(filter(is_own, takes_ids), None)


def build(model_type, settings):
    config = CONFIG_MAPPING[model_type](**copy.deepcopy(settings))
    if (kind := model_class(config)) is None:
        raise LookupError("no class of it takes token ids")
    with torch.device("meta"):
        weights = sum(parameter.numel() for parameter in kind(copy.deepcopy(config)).parameters())
    if weights > MOST_WEIGHTS:
        raise LookupError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = kind(config)
    with torch.no_grad():
        # Weights of norms start as ones, which would hide the side of the rotation that they are on.
        for parameter in model.parameters():
            if parameter.ndim == 1 and parameter.is_floating_point():
                parameter.mul_(torch.rand_like(parameter) + 0.5)
    return model


def excess(recording):
    """The largest error, in units of what rounding and float32 angles explain."""
    before, after = recording.before.double().numpy(), recording.after.double().numpy()
    rope, positions = recording.rope, recording.positions.numpy()
    allowed = np.full(before.shape, 4 * torch.finfo(recording.after.dtype).eps + 1e-6)
    if rope is None:
        return np.max(np.abs(after - before) / (allowed * np.abs(before).max() + recording.before_error))
    by_channel = np.tile(rope.inv_freq, 2) if rope.output_pairing == "half" else np.repeat(rope.inv_freq, 2)
    farthest = positions.reshape(-1, *before.shape[:2]).max(axis=0)
    allowed[..., rope.rotary_start : rope.rotary_start + rope.rotary_dim] += (
        2e-6 * farthest[..., None, None] * by_channel
    )
    allowed = rope.magnitude * (allowed * np.abs(before).max() + 2 * recording.before_error)
    return np.max(np.nan_to_num(np.abs(after - rope.apply(before, positions)) / allowed, nan=np.inf))


def wrong(recorded):
    return {(each.layer, each.operand, each.use) for each in recorded.recordings if excess(each) > 1}


def check(model_type):
    """("right", "differs" or "unsettled", the details)"""
    try:
        settings = small_settings(model_type)
        model = build(model_type, settings)
    except Exception as error:
        return "unsettled", f"not built: {' '.join(str(error).split())[:200]}"
    try:
        # A config with only the sizes tries our defaults, and the class's own tries our reading of its keys.
        recorded = record_model(model)
        sparse = record_model(model, {"model_type": model_type} | settings)
    except UsageError as error:
        return "unsettled", str(error)[:250]
    for name, each in (("its own config", recorded), ("our defaults", sparse)):
        if found := wrong(each):
            layers, operands, uses = (sorted(set(column)) for column in zip(*found, strict=True))
            return "differs", f"by {name}: {' and '.join(operands)} of layers {layers} in {', '.join(uses)}"
    return "right", " ".join(recorded.gaps)[:300]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    counts = Counter()
    for family in sys.argv[1:] or FAMILIES:
        verdict, details = check(family)
        counts[verdict] += 1
        print(f"{family:40}{verdict:11}{details}", flush=True)
    print(
        f"transformers {transformers.__version__}:",
        ", ".join(f"{count} {name}" for name, count in counts.items()),
    )
    sys.exit(1 if counts["differs"] else 0)
