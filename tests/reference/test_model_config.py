"""Config spellings, assumptions and refusals."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
from transformers import LlamaConfig, Phi3Config

from rope_reference import Rope
from rope_reference._formats.files import read_config
from rope_reference._model_config import read_layer, read_model

SIZES = {"hidden_size": 512, "num_attention_heads": 4}
GEMMA_4 = {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
TWO_TYPES = {"layer_types": ["sliding_attention", "full_attention"]}


def bare(head_dim=8, **block):
    return {
        "head_dim": head_dim,
        "max_position_embeddings": 64,
        "rope_parameters": {"rope_theta": 100} | block,
    }


@pytest.mark.parametrize(
    ("model_type", "settings", "layer_type", "facts"),
    [
        ("gptj", {"n_embd": 96, "n_head": 2, "rotary_dim": 16}, None, {"head_dim": 48, "rotary_dim": 16}),
        ("llava", {"text_config": {"vocab_size": 9}}, None, {"heads": 32, "head_dim": 128}),
        ("falcon", {"num_kv_heads": 71}, None, {"k_heads": 1}),
        ("falcon", {"num_kv_heads": 8, "new_decoder_architecture": True}, None, {"k_heads": 8}),
        ("mistral", {"num_key_value_heads": None}, None, {"k_heads": 32}),
        ("internvl_chat", {"llm_config": {"model_type": "cohere"}}, None, {"pairing": "adjacent"}),
        ("qwen2_5_omni", {"thinker_config": {"text_config": {}}}, None, {"sections": (16, 24, 24)}),
        ("kimi_k2", {}, None, {"head_dim": 192, "rotary_start": 128, "output_pairing": "half"}),
        ("deepseek_v4", {}, "main", {"head_dim": 512, "rotary_start": 448, "k_heads": 1}),
        ("gemma4", {"text_config": GEMMA_4}, "full_attention", {"head_dim": 512, "k_heads": 2}),
        ("gemma4", {"text_config": GEMMA_4}, "sliding_attention", {"head_dim": 256, "k_heads": 4}),
        ("laguna", TWO_TYPES | {"num_attention_heads_per_layer": [8, 16]}, "full_attention", {"heads": 16}),
    ],
)
def test_known_families(model_type, settings, layer_type, facts):
    model = read_model({"model_type": model_type} | settings)
    layer = dataclasses.asdict(model.layers[layer_type])
    assert {name: layer[name] for name in facts} == facts
    assert (model.model_type, model.unread, model.guess) == (model_type, (), "")
    assert json.loads(json.dumps(layer["rope_parameters"])) == layer["rope_parameters"]


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 500, "rope_parameters": LINEAR},
        {"rope_theta": 500, "rope_parameters": LINEAR | {"rope_theta": None}},
        {"rope_theta": None, "rope_scaling": None, "rope_parameters": LINEAR | {"rope_theta": 500}},
        {"rope_scaling": LINEAR | {"rope_theta": 500}},
        {"rope_scaling": LINEAR, "rope_parameters": {"rope_theta": 500}},
    ],
)
@pytest.mark.parametrize("form", [dict, SimpleNamespace])
def test_old_and_mixed_spellings_mean_the_same(keys, form):
    current = read_config(LlamaConfig(**SIZES, rope_parameters=LINEAR | {"rope_theta": 500}))
    reading = read_config(form(model_type="llama", **SIZES, **keys))
    assert (reading.layers, reading.gaps) == (current.layers, ())
    assert reading.layers["text"].rope_parameters == LINEAR | {"rope_theta": 500}


def test_a_threshold_that_the_class_repeats_in_its_block_was_read():
    block = {"type": "longrope", "short_factor": [1.0] * 64, "long_factor": [2.0] * 64}
    assert read_config(Phi3Config(**SIZES, max_position_embeddings=8192, rope_scaling=block)).gaps == ()


def test_each_layer_can_be_read_where_layers_of_one_type_differ():
    config = {"model_type": "granite_swa", "layer_rope_theta": [1e4, 0, 1e6]}
    layers = [read_layer(config, index) for index in range(3)]
    assert [layer and layer.rope_parameters["rope_theta"] for layer in layers] == [1e4, None, 1e6]


@pytest.mark.parametrize("kinds", [None, ["full_attention"], ["full_attention", "spiral_attention"]])
def test_a_layer_of_no_known_type_is_not_taken_for_plain(kinds):
    with pytest.raises(ValueError, match="layer 1"):
        read_layer({"model_type": "gemma3_text", "layer_types": kinds}, 1)


def test_an_unknown_model_type_says_what_was_assumed():
    block = {"mrope_section": [12, 10, 10], "mrope_interleaved": True}
    model = read_model({"model_type": "novel", "rotary_pct": 0.5, "rope_scaling": block} | SIZES)
    assert (model.layers[None].rotary_dim, model.layers[None].section_layout) == (64, "alternating")
    for assumed in (
        "'novel' is unknown",
        "half pairing",
        "rope_theta",
        "max_position_embeddings",
        "alternating",
    ):
        assert assumed in " ".join(model.assumptions)


def test_a_bare_config_needs_no_model_type():
    assert Rope.from_transformers(bare(partial_rotary_factor=0.5)) == Rope(8, inv_freq=[1, 0.1])
    assert Rope.from_transformers(bare(rope_type="axial")) == Rope(
        8, inv_freq=[1, 0.1] * 2, pair_axis=[0, 0, 1, 1]
    )
    assert Rope.from_transformers(bare(2, rope_type="dynamic", factor=2), seq_len=999) == Rope(
        2, inv_freq=[1]
    )


@pytest.mark.parametrize(("model_type", "magnitudes"), [("phimoe", [1.1, 1.3]), ("phi3", [1, 1])])
def test_only_phimoe_reads_its_mscales(model_type, magnitudes):
    block = bare(2, type="su", short_factor=[1], long_factor=[2], short_mscale=1.1, long_mscale=1.3)
    config = block | {"model_type": model_type, "original_max_position_embeddings": 64}
    assert [Rope.from_transformers(config, seq_len=length).magnitude for length in (64, 65)] == magnitudes


@pytest.mark.parametrize("layer_type", [None, "global"])
def test_differing_layers_need_a_layer_type(layer_type):
    with pytest.raises(ValueError, match=r"full_attention.*sliding_attention"):
        Rope.from_transformers({"model_type": "gemma3_text"}, layer_type=layer_type)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(({"model_type": name} | SIZES, f"'{name}' has no rotary") for name in ("gpt2", "bert", "t5")),
        ({"model_type": "novel"} | SIZES, "cannot tell whether model_type 'novel' rotates"),
        ({"model_type": "mistral_large4"}, "frequencies that depend on learned weights"),
        ({"model_type": "falcon", "alibi": True}, "'falcon' has no rotary"),
        ({"model_type": "nemotron_h", "rope_theta": 1e4}, "'nemotron_h' has no rotary"),
        ({"model_type": "granitemoehybrid", "position_embedding_type": "nope"}, "has no rotary"),
        ({"model_type": "pixtral"}, "'pixtral' has a rotary layout of its own"),
        ({"model_type": "ernie4_5_vl_moe", "text_config": {"rope_theta": 1e4}}, "layout of its own"),
        ({"model_type": "novel"} | bare(rope_type="axial"), "'novel' is unknown"),
        ({"model_type": "granite_swa", "layer_rope_theta": [1e4, 1e6]}, "layers of one type"),
        ({"rope_theta": 1e4}, "needs head_dim"),
        (bare(7), "must be even"),
        (bare(partial_rotary_factor=2), "exceeds head_dim"),
        (bare(rope_type="spiral"), "unknown rope_type 'spiral'"),
        (bare(rope_type="linear"), "needs factor"),
        (bare(rope_type="linear", factor=0), "factor must be positive"),
        (bare(rope_theta="big"), "rope_theta must be a finite number"),
        (bare(rope_type="longrope", short_factor=[1], long_factor=[1]), "short_factor must hold 4"),
        (bare(mrope_section=[1, 1, 1]), "add up to the 4"),
        ([], "must be a mapping"),
    ],
)
def test_refusals_name_the_reason(config, message):
    with pytest.raises(ValueError, match=message):
        read_model(config)
