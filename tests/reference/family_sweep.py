"""Holds the reader's tables against each family of the installed transformers, by its own forward pass.

    python tests/reference/family_sweep.py [MODEL_TYPE ...]

Each family is built small, with random weights and its own RoPE. Exits with 1 if one differs.
"""

import copy
import dataclasses
import importlib.util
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

from rope_bench._live.record import record_model
from rope_reference._families import families, listed_name
from rope_reference._formats.reading import table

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
EXPERTS = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
HALF_OF_128 = {"hidden_size": 256, "partial_rotary_factor": 0.5}
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TWO_KINDS = ["sliding_attention", "full_attention"]
OWN = {
    **dict.fromkeys(("deepseek_v2", "dots1"), EXPERTS),
    **dict.fromkeys(("glm4v_text", "glm4v_moe_text", "glm_image_text"), HALF_OF_128),
    **{name: {"head_dim": 64} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"num_key_value_heads": 2} for name in ("diffllama", "esmc")},
    **{name: {"dropout_rate": 0.0} for name in ("t5gemma2_text", "t5_gemma_module")},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_local_experts": 4},
    "bamba": {"attn_layer_indices": [1, 3]},
    "chameleon": {
        "vocabulary_map": {"<image>": 3},
        "vq_config": {"base_channels": 32, "channel_multiplier": [1]},
    },
    "csm": {"num_codebooks": 2, "codebook_size": 16},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 32}},
    "deepseek_ocr2_text": EXPERTS | {"mlp_layer_types": ["dense", "sparse"], "num_hidden_layers": 2},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dory": {"num_hidden_layers": 6, "n_input_layers": 1, "n_output_layers": 1, "n_recurrent_loops": 2},
    "esm": {"position_embedding_type": "rotary", "vocab_size": 64, "pad_token_id": 0},
    "evolla": {
        "protein_encoder_config": TOWER | {"num_hidden_layers": 1},
        "aligner_num_add_layers": 1,
        "resampler_depth": 1,
    },
    "flint": {"num_hidden_layers": 4},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "layer_types": TWO_KINDS * 2,
        "num_kv_shared_layers": 2,
        "intermediate_size": 32,
    },
    "granitemoehybrid": {"position_embedding_type": "rope", "layer_types": ["mamba", "attention"]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "phi4_multimodal": {
        "vision_config": TOWER | {"num_hidden_layers": 1},
        "audio_config": TOWER | {"num_blocks": 1, "nemo_conv_channels": 32},
    },
    "qwen4_exp_text": INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 256},
    "step3p5": {"sliding_window": 512, "layer_types": TWO_KINDS},
    "zamba2": {"use_mem_rope": True, "layers_block_type": ["mamba", "hybrid"]},
}
CLASSES = {
    "t5_gemma_module": "T5GemmaEncoder",
    "diffusion_gemma_text": "DiffusionGemmaEncoderTextModel",
    "csm": "CsmBackboneModel",
}
# These are run on embeddings, with these arguments besides.
NEEDS = {
    "csm": {},
    "qwen3_omni_moe_talker_code_predictor": {},
    "deepseek_ocr2_encoder": {"num_patches": 0},
    "voxtral_realtime_text": {"t_cond": torch.ones(1, 1, 256)},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
OLDER_FILES = {
    "rope_theta": {"rope_theta": 777.0},
    "rope_scaling": {"rope_theta": 777.0, "rope_scaling": YARN},
}
# The trials in which the library does not do what the config states. reference/formats.md lists them.
LIBRARY_FAULTS = {
    "bamba": lambda trial, use: use == "decoding",
    "cohere2_moe": lambda trial, use: trial == "rope_scaling",
    "olmo3": lambda trial, use: trial in OLDER_FILES,
}


def all_families():
    """Those in our table, and any other whose config has a RoPE key. Towers have a test of their own."""

    def has_key(name):
        return any(re.search("rope|rotary", field.name) for field in dataclasses.fields(CONFIG_MAPPING[name]))

    names = CONFIG_MAPPING_NAMES.keys() - table("towers")["rotating"].keys()
    return sorted(name for name in names if name in families() or (not listed_name(name) and has_key(name)))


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
    if "num_hidden_layers" in settings:
        plans = [defaults.get(key) for key in ("layer_types", "no_rope_layers", "layer_rope_theta")]
        firsts = [plan.index(kind) for plan in plans if plan for kind in plan]
        settings["num_hidden_layers"] = max(2, max(firsts, default=0) + 1)
    return settings | OWN.get(model_type, {})


class OnEmbeddings(torch.nn.Module):
    """Gives token ids to a model that takes only embeddings."""

    def __init__(self, model):
        super().__init__()
        self.model, self.config = model, model.config

    def forward(self, input_ids, position_ids=None):
        embeddings = torch.ones(*input_ids.shape, self.config.hidden_size, dtype=self.model.dtype)
        others = NEEDS.get(self.config.model_type, {})
        return self.model(inputs_embeds=embeddings, position_ids=position_ids, **others)


def takes(kind, name):
    return name in inspect.signature(kind.forward).parameters


def model_class(config):
    """The one that can generate, if there is one."""
    if config.model_type in CLASSES:
        name = CLASSES[config.model_type]
    else:
        name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) or MODEL_MAPPING_NAMES.get(
            config.model_type
        )
    kinds = [getattr(transformers, name)] if isinstance(name, str) and hasattr(transformers, name) else []
    modeling = type(config).__module__.replace("configuration_", "modeling_")
    if importlib.util.find_spec(modeling):  # if not, it borrows another family's classes
        classes = vars(importlib.import_module(modeling))
        if config.model_type in CLASSES:
            return classes[name]
        kinds += [
            kind for kind in classes.values() if inspect.isclass(kind) and issubclass(kind, PreTrainedModel)
        ]
        kinds = [
            kind
            for kind in kinds
            if type(config) in (kind.config_class, kind.__init__.__annotations__.get("config"))
        ]
    return next(
        (kind for name in ("input_ids", "inputs_embeds") for kind in kinds if takes(kind, name)), None
    )


def build(model_type, settings):
    config = CONFIG_MAPPING[model_type](**copy.deepcopy(settings))
    if (kind := model_class(config)) is None:
        raise LookupError("no class of it takes token ids or embeddings")
    with torch.device("meta"):
        weights = sum(parameter.numel() for parameter in kind(copy.deepcopy(config)).parameters())
    if weights > MOST_WEIGHTS:
        raise LookupError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = kind(config)
    with torch.no_grad():
        # Weights of norms start all equal, which would hide the side of the rotation that they are on.
        for parameter in model.parameters():
            if parameter.ndim == 1 and parameter.is_floating_point():
                parameter.add_(torch.rand_like(parameter) / 2)
    return model if takes(kind, "input_ids") and model_type not in NEEDS else OnEmbeddings(model)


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


def wrong(recordings):
    return {
        (each.layer, each.operand, each.use) for each in recordings if each.is_exchanged or excess(each) > 1
    }


def differences(recordings):
    if found := wrong(recordings):
        layers, operands, uses = (sorted(set(column)) for column in zip(*found, strict=True))
        return f"{' and '.join(operands)} of layers {layers} in {', '.join(uses)}"
    for each in recordings:
        if each.stated and each.after.shape[2] not in (each.stated.heads, each.stated.k_heads):
            return f"{each.operand} of layer {each.layer} has {each.after.shape[2]} heads"
    return ""


def check(model_type):
    """("right", "differs", "library's fault" or "unsettled", the details)"""
    if model_type not in families():
        return "unsettled", "it is not in our table, and the reader says that it guesses"
    named = {"model_type": model_type}
    try:
        settings = small_settings(model_type)
        model = build(model_type, settings)
        trials = {
            "its own config": record_model(model),
            "our defaults": record_model(model, named | settings),
        }
    except Exception as error:
        return "unsettled", " ".join(str(error).split())[:200]
    notes = list(trials["its own config"].gaps)
    for name, keys in OLDER_FILES.items():
        try:
            trials[name] = record_model(build(model_type, settings | keys), named | settings | keys)
        except Exception as error:
            notes.append(f"Not tried by {name}, on which it raised {type(error).__name__}.")
    is_known = LIBRARY_FAULTS.get(model_type, lambda trial, use: False)
    verdict = "right"
    for trial, recorded in trials.items():
        if text := differences([each for each in recorded.recordings if not is_known(trial, each.use)]):
            return "differs", f"By {trial}: {text}."
        if text := differences(recorded.recordings):
            verdict = "library's fault"
            notes.append(f"By {trial}: {text}.")
    return verdict, " ".join(notes)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    counts = Counter()
    for family in sys.argv[1:] or all_families():
        verdict, details = check(family)
        counts[verdict] += 1
        print(f"{family:40}{verdict:17}{details}", flush=True)
    print(
        f"transformers {transformers.__version__}:",
        ", ".join(f"{name} {count}" for name, count in counts.items()),
    )
    sys.exit(1 if counts["differs"] else 0)
