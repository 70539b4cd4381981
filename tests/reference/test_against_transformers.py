"""Scalings and older spellings, against transformers' own config class, rotary module and apply function."""

import copy
import importlib

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING

from rope_reference import Rope

SIZES = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"short_factor": np.linspace(1, 2, 64).tolist(), "long_factor": np.linspace(2, 30, 64).tolist()}
CASES = [
    ("gpt_neox_japanese", {}),  # the sweep cannot see its attention
    ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 77.0}),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 256}),
    ("llama", {"rope_scaling": LLAMA3, "rope_theta": 5e5}),
    ("llama", {"rope_scaling": LLAMA3 | {"high_freq_factor": 1.0}}),
    ("qwen2", {"rope_scaling": YARN, "original_max_position_embeddings": 64}),
    ("qwen2", {"rope_scaling": YARN | {"truncate": False, "beta_fast": 8.0, "attention_factor": 1.5}}),
    ("qwen2", {"rope_scaling": YARN | {"factor": None, "mscale": 0.7}}),
    ("phi3", {"rope_scaling": LONG | {"type": "yarn"}, "max_position_embeddings": 8192}),
    ("phi3", {"rope_scaling": LONG | {"type": "longrope"}, "original_max_position_embeddings": 256}),
    ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500, "rope_theta": 77}),
    ("minimax_m2", {"rotary_dim": 64}),
    ("hunyuan_v1_dense", {"head_dim": 64, "rope_scaling": {"type": "dynamic", "alpha": 1e3, "factor": 1.0}}),
    ("gemma3_text", {"rope_scaling": YARN | {"truncate": False}, "rope_local_base_freq": 500.0}),
    ("modernbert", {"global_rope_theta": 3e4, "local_rope_theta": 500.0}),
    ("olmo3", {"rope_scaling": YARN}),
    ("esm", {"position_embedding_type": "rotary"}),
    ("granitemoehybrid", {"position_embedding_type": "rope"}),
    ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
    ("deepseek_v3", {"rope_interleave": False}),
    ("deepseek_v4", {"rope_scaling": YARN, "qk_rope_head_dim": 32}),
]


def load(model_type, settings, *, vision=False):
    config = CONFIG_MAPPING[model_type](**copy.deepcopy(settings))
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    names = [
        name for name in vars(module) if name.endswith("RotaryEmbedding") and ("Vision" in name) == vision
    ]
    return config, module, getattr(module, names[0])(config)


@pytest.mark.parametrize("length", [256, 257, 600])
@pytest.mark.parametrize(("model_type", "settings"), CASES)
def test_text_models(model_type, settings, length):
    config, module, rotary = load(model_type, SIZES | settings)
    interleave = getattr(config, "rope_interleave", False)
    apply = module.apply_rotary_pos_emb_interleave if interleave else module.apply_rotary_pos_emb
    rng = np.random.default_rng(0)
    positions = rng.integers(0, length, (2, 5))
    positions[..., -1] = length - 1
    layer_types = [
        name for name, block in config.to_dict().get("rope_parameters", {}).items() if type(block) is dict
    ]
    for layer_type in layer_types or [None]:
        rope, resaved = (
            Rope.from_transformers(spelling, layer_type=layer_type, seq_len=length)
            for spelling in ({"model_type": model_type} | SIZES | settings, config)
        )
        assert rope == resaved
        x = rng.normal(size=(2, 5, 2, rope.head_dim))
        span = slice(rope.rotary_start, rope.rotary_start + rope.rotary_dim)
        q = torch.from_numpy(x[..., span]).transpose(1, 2)
        cos, sin = rotary(q, torch.from_numpy(positions), *filter(None, [layer_type]))
        want = apply(q, cos, sin) if model_type == "deepseek_v4" else apply(q, q, cos, sin)[0]
        np.testing.assert_allclose(
            rope.apply(x, positions)[..., span], want.transpose(1, 2), rtol=0, atol=4e-4
        )


@pytest.mark.parametrize(
    "model_type",
    [
        *("qwen2_vl_vision", "qwen2_5_vl_vision", "qwen3_vl_vision", "qwen3_vl_moe_vision", "qwen3_5_vision"),
        *("qwen3_5_moe_vision", "qwen2_5_omni_vision_encoder", "qwen3_omni_moe_vision_encoder"),
        *("glm4v_vision", "glm4v_moe_vision"),
    ],
)
def test_axial_vision_models(model_type):
    _, module, rotary = load(model_type, {}, vision=True)
    rope, rng = Rope.from_transformers({"model_type": model_type}), np.random.default_rng(0)
    x, positions = rng.normal(size=(1, 5, 2, rope.head_dim)), rng.integers(0, 40, (2, 1, 5))
    q = torch.from_numpy(x[0])
    cos, sin = rotary(q, torch.from_numpy(positions[:, 0].T))
    want = q * cos[:, None] + module.rotate_half(q) * sin[:, None]
    np.testing.assert_allclose(rope.apply(x, positions)[0], want, rtol=0, atol=2e-5)
