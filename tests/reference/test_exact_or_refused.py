"""A model is read exactly, or else the reading says what it lacks. Nothing passes for read that was not."""

import json

import pytest
from transformers import CONFIG_MAPPING

from rope_reference import Rope
from rope_reference._formats.files import read_config, read_path
from rope_reference._spellings import NoRope

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "rope_theta": 500}
LLAMA |= {"max_position_embeddings": 64}
NOVEL = LLAMA | {"model_type": "novel", "rope_interleave": False}
KIMI_TOWER = {"vt_hidden_size": 64, "vt_num_attention_heads": 2}


def saved(model_type):
    return CONFIG_MAPPING[model_type]().to_dict()


@pytest.mark.parametrize(
    ("model_type", "parts"),
    [
        ("colpali", ["text"]),
        ("colqwen2", ["text", "vision"]),
        ("pi0", ["text", "dit"]),
        ("dia", ["text", "encoder"]),
        ("t5gemma", ["text", "encoder"]),
        ("deepseek_ocr2", ["text", "vision.encoder"]),
        ("gemma3n", ["full_attention", "sliding_attention"]),  # its towers do not rotate
    ],
)
def test_every_nested_model_that_rotates_is_read(model_type, parts):
    reading = read_config(saved(model_type))
    assert (list(reading.layers), reading.gaps) == (parts, ())


def test_a_config_is_followed_under_any_name_and_at_any_depth():
    reading = read_config(
        {"model_type": "novel", "policy": {"brain_config": {"text_config": LLAMA, "model_type": "x"}}}
    )
    assert (reading.layers, reading.gaps) == ({"policy.brain": read_config(LLAMA).layers["text"]}, ())


def test_two_parts_under_one_name_are_both_read():
    thinker = {"text_config": LLAMA, "audio_config": LLAMA | {"rope_theta": 7}}
    reading = read_config({"audio_config": LLAMA, "thinker_config": thinker})
    assert list(reading.layers) == ["text", "audio", "thinker.audio"]


@pytest.mark.parametrize(
    "beside",
    [{"decoder_config": {"model_type": "bert"}}, {"slice_config": {"model_type": "llama", "most": 9}}],
)
def test_a_plain_decoder_or_a_table_of_settings_changes_nothing(beside):
    assert read_config(LLAMA | beside) == read_config(LLAMA)


@pytest.mark.parametrize(
    ("config", "gap"),
    [
        (LLAMA | {"audio_config": {"model_type": "ear"}}, "audio_config was not read: cannot tell whether"),
        (LLAMA | {"audio_config": LLAMA | {"model_type": "ear"}}, "we do not know how 'ear' rotates"),
        (LLAMA | {"vision_config": {"model_type": "dinov3_vit"}}, "a rotary layout of its own"),
        (
            {"text_config": {"model_type": "x"}, "vision_config": {"model_type": "pixtral"}},
            "The text model was not",
        ),
        ({"model_type": "llava", "text_config": LLAMA | {"model_type": "novel"}}, "'novel' is a guess"),
        ({"model_type": "deepseek_v32", "rope_interleave": False}, "not used: rope_interleave"),
        ({key: value for key, value in NOVEL.items() if key != "rope_theta"}, "has no rope_theta"),
        (NOVEL | {"num_query_groups": 2}, "no num_key_value_heads, which num_query_groups may stand for"),
        (NOVEL | {"blocks": [{"kv_heads": 2}]}, "which kv_heads may stand for"),
        (NOVEL | {"head_size": 32}, "no head_dim, which head_size may stand for"),
        (
            LLAMA | {"vision_config": {"model_type": "pixtral", "vit_heads": 2}},
            "which vit_heads may stand for",
        ),
    ],
)
def test_what_was_not_read_is_named(config, gap):
    assert gap in " ".join(read_config(config).gaps)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lambda: saved("sam3"), "'sam3_vit_model' has a rotary layout of its own"),
        (lambda: saved("mistral_large4"), "depend on learned weights"),
        (lambda: {"dim": 64, "n_heads": 4, "rope_theta": 5, "lerope": True}, "depend on learned weights"),
        (lambda: {"model_type": "baichuan", "num_attention_heads": 32}, "cannot tell whether"),
        (lambda: {"text_config": {"model_type": "t5"}, "vision_config": {"model_type": "eye"}}, "may rotate"),
        (lambda: {"_class_name": "AutoencoderKLPImageOSS"}, "is unknown"),
    ],
)
def test_a_model_that_may_rotate_is_never_said_to_have_no_rope(config, reason):
    with pytest.raises(ValueError, match=reason) as raised:
        read_config(config())
    assert not isinstance(raised.value, NoRope)


def test_a_pipeline_names_each_component_that_may_rotate(tmp_path):
    components = {
        "transformer": {"_class_name": "FluxTransformer2DModel"},
        "vae": {"_class_name": "AutoencoderKLPImageOSS"},
        "text_encoder": {"model_type": "novel"},
        "text_encoder_2": {"model_type": "whisper"},
        "text_encoder_3": {"model_type": "colpali", "vlm_config": {"text_config": LLAMA}},
    }
    for name, config in components.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    index = {name: ["library", config.get("_class_name", "Model")] for name, config in components.items()}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    reading = read_path(tmp_path)
    assert list(reading.layers) == ["transformer", "text_encoder_3"]
    assert [gap.split()[0] for gap in reading.gaps] == ["vae", "text_encoder"]


@pytest.mark.parametrize(
    ("outer", "vision", "head_dim"),
    [
        ("kimi_k25", KIMI_TOWER, 32),
        ("kimi_k3", KIMI_TOWER | {"model_type": "kimi_k3_vision", "qkv_hidden_size": 96}, 48),
        ("step3p7", {"width": 64, "heads": 2}, 32),
    ],
)
def test_a_tower_is_read_in_its_checkpoints_spelling_and_pairing(outer, vision, head_dim):
    reading = read_config(
        {"model_type": outer, "text_config": {"model_type": "kimi_linear"}, "vision_config": vision}
    )
    (tower,) = reading.layers.values()
    assert (tower.heads, tower.head_dim, tower.pairing, reading.gaps) == (2, head_dim, "adjacent", ())


@pytest.mark.parametrize(
    ("config", "taken"),
    [
        (LLAMA, None),
        (LLAMA | {"head_dim": 16, "hidden_size": None}, None),
        (LLAMA | {"hidden_size": None}, "llama: hidden_size=4096."),
        (LLAMA | {"model_type": "mistral"}, "mistral: num_key_value_heads=8."),
        ({"model_type": "step3p7", "text_config": {}}, "rope_theta=10000"),
        (LLAMA | {"model_type": "gemma3_text"}, "rope_local_base_freq=10000"),
        (LLAMA | {"model_type": "gpt_oss"}, "rope_parameters"),
        (LLAMA | {"model_type": "gpt_neox"}, "rope_theta=10000"),
        ({"dim": 64, "n_heads": 4, "hidden_dim": 8}, "rope_theta=1000000, max_seq_len=128000."),
    ],
)
def test_a_default_that_decides_the_rotation_is_called_a_default(config, taken):
    notes = [note for note in read_config(config).notes if "taken from the defaults" in note]
    assert taken in notes[0] if taken else not notes


@pytest.mark.parametrize(
    ("config", "k_heads"),
    [
        ({"model_type": "hy_v4_vl_text", "num_key_value_heads": 32}, 64),
        ({"model_type": "deepseek_v3", "num_attention_heads": 16}, 16),
        (
            NOVEL
            | {"model_type": "nemotron-nas", "num_key_value_heads": None}
            | {"block_configs": [{"attention": {"n_heads_in_group": size}} for size in (2, None, 2)]},
            2,
        ),
    ],
)
def test_the_count_of_key_heads_is_the_one_that_attention_has(config, k_heads):
    reading = read_config(config)
    assert (reading.layers["text"].k_heads, reading.gaps) == (k_heads, ())


@pytest.mark.parametrize(
    ("model_type", "stated", "pairing"),
    [("deepseek_v3", False, "half"), ("deepseek_v3", None, "half"), ("longcat_flash", False, "adjacent")],
)
def test_rope_interleave_counts_as_it_does_in_the_familys_code(model_type, stated, pairing):
    assert Rope.from_transformers({"model_type": model_type, "rope_interleave": stated}).pairing == pairing


@pytest.mark.parametrize(("kind", "over"), [("qwen3", "head"), ("olmo", "token")])
def test_molmo_says_what_its_norm_is_taken_over(kind, over):
    config = {"model_type": "molmo2_text", "qk_norm_type": kind, "layer_norm_eps": 1e-3}
    assert read_config(config).layers["text"].qk_norm[:2] == (over, 1e-3)
