"""Recordings of live models: right ones fit their config, and wrong ones differ only where they are wrong."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama

from rope_bench._errors import UsageError
from rope_bench._live.record import record_model

from .family_sweep import YARN, build, small_settings, wrong

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
SIZES |= {"intermediate_size": 32, "vocab_size": 64, "max_position_embeddings": 4096}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 256, "factor": 16.0}
LONGROPE |= {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
USES = {"prefill", "decoding", "left-padded", "end"}
THRESHOLD_USES = {"below-threshold", "above-threshold", "way-back"}
PLAIN = {"head_dim": 16, "rope_theta": 10000, "max_position_embeddings": 512}


def llama(scaling=None, **settings):
    return build("llama", SIZES | settings | ({"rope_parameters": scaling} if scaling else {}))


def faults(model, config=None):
    recorded = record_model(model, config)
    assert recorded.gaps == ()
    return wrong(recorded.recordings)


def everywhere(uses=USES, layers=(0, 1), operands="qk"):
    return {(layer, operand, use) for layer in layers for operand in operands for use in uses}


def cast_weights(model, dtype):
    """As from_pretrained does, which leaves the frequencies in float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


class Handmade(nn.Module):
    """Two layers with fused qkv, repeated key heads and a table of angles. Tokens mix between them."""

    def __init__(self, *, rows=512, early=None, late=None, scale=None):
        super().__init__()
        self.embedding = nn.Embedding(8, 32)
        self.layers = nn.ModuleList(HandmadeLayer(rows, early, late, scale) for _ in range(2))

    def forward(self, ids, position_ids=None):
        x = self.embedding(ids)
        for layer in self.layers:
            x = x + layer(
                x.cumsum(1), torch.arange(ids.shape[1])[None] if position_ids is None else position_ids
            )
        return x


class HandmadeLayer(nn.Module):
    def __init__(self, rows, early, late, scale):
        super().__init__()
        self.qkv, self.early, self.late, self.scale = nn.Linear(32, 64), early, late, scale
        self.angles = torch.arange(rows)[:, None] * 10000 ** -(torch.arange(8) / 8).repeat(2)

    def forward(self, x, positions):
        q, k, v = self.qkv(x).unflatten(-1, (4, 16)).transpose(1, 2).split([2, 1, 1], dim=1)
        angles = self.angles[positions][:, None]
        q, k = (self.early(each) if self.early else each for each in (q, k))
        q, k = (each * angles.cos() + modeling_llama.rotate_half(each) * angles.sin() for each in (q, k))
        q, k = (self.late(each) if self.late else each for each in (q, k))
        k, v = (each.repeat_interleave(2, dim=1) for each in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, scale=self.scale).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("dtype", "attention"), [(torch.float32, "eager"), (torch.bfloat16, "sdpa"), (torch.float16, "sdpa")]
)
@pytest.mark.parametrize("scaling", [YARN, DYNAMIC, LONGROPE])
def test_a_right_model_is_recorded_exactly_in_every_use(scaling, dtype, attention):
    recorded = record_model(cast_weights(llama(scaling, attn_implementation=attention), dtype))
    found = [(each.layer, each.operand, each.use) for each in recorded.recordings]
    assert sorted(found) == sorted(everywhere(USES | THRESHOLD_USES))
    assert not recorded.gaps and not wrong(recorded.recordings)
    for each in recorded.recordings:
        assert (each.before_error, each.shows_magnitude, each.before.dtype) == (0, True, dtype)
        assert (
            each.before.shape
            == each.after.shape
            == (*each.positions.shape, 4 if each.operand == "q" else 2, 16)
        )


def test_each_use_has_its_own_positions_and_length():
    by_use = {each.use: each for each in record_model(llama(DYNAMIC)).recordings}
    lengths = {"below-threshold": 4096, "above-threshold": 4097, "end": 16384, "way-back": 4095}
    assert {use: by_use[use].seq_len for use in lengths} == lengths
    assert {use: int(by_use[use].positions.max()) + 1 for use in lengths} == lengths
    assert by_use["left-padded"].positions.tolist() == [list(range(2, 10)), list(range(8))]


@pytest.mark.parametrize(
    "family", ["qwen3", "deepseek_v3", "llama4_text", "ministral3", "jetmoe", "zaya", "minicpm3"]
)
def test_sixteen_bits_raise_no_alarm(family):
    assert faults(cast_weights(build(family, small_settings(family)), torch.bfloat16)) == set()


def test_compressed_keys_after_a_window_are_left_out():
    settings = small_settings("deepseek_v4") | {"sliding_window": 4, "num_hidden_layers": 1}
    assert faults(build("deepseek_v4", settings | {"layer_types": ["compressed_sparse_attention"]})) == set()


def test_cast_frequencies_show_far_away():
    assert everywhere({"end"}) <= faults(llama().to(torch.bfloat16))


def planted(monkeypatch, model, change):
    """`change(q, k, cos, sin)` rotates in layer 1."""
    right, attention = modeling_llama.apply_rotary_pos_emb, model.model.layers[1].self_attn
    for register, rotate in (
        (attention.register_forward_pre_hook, change),
        (attention.register_forward_hook, right),
    ):
        register(
            lambda *_, rotate=rotate: monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotate)
        )
    return model


RIGHT = modeling_llama.apply_rotary_pos_emb


def adjacent(q, k, cos, sin):
    halves = (each.unflatten(-1, (8, 2)).mT.flatten(-2) for each in (q, k))
    return tuple(each.unflatten(-1, (2, 8)).mT.flatten(-2) for each in RIGHT(*halves, cos, sin))


def k_turned_further(q, k, cos, sin):
    q, k = RIGHT(q, k, cos, sin)
    return q, k * 0.8 + modeling_llama.rotate_half(k) * 0.6


@pytest.mark.parametrize(
    ("change", "operands"),
    [
        (lambda q, k, cos, sin: (RIGHT(q, k, cos, sin)[0], k), "k"),
        (lambda q, k, cos, sin: (q, k), "qk"),
        (lambda q, k, cos, sin: RIGHT(q, k, cos, -sin), "qk"),
        (lambda q, k, cos, sin: RIGHT(q, k, sin, cos), "qk"),
        (lambda q, k, cos, sin: RIGHT(q, k, 1.05 * cos, 1.05 * sin), "qk"),
        (
            lambda q, k, cos, sin: (
                q * cos[:, None] + q.roll(8, -1) * sin[:, None],
                RIGHT(q, k, cos, sin)[1],
            ),
            "q",
        ),
        (adjacent, "qk"),
        (k_turned_further, "k"),
    ],
)
def test_a_fault_in_one_layer_shows_there_alone(monkeypatch, change, operands):
    assert faults(planted(monkeypatch, llama(), change)) == everywhere(layers=[1], operands=operands)


def test_a_missing_magnitude_shows():
    model = llama(YARN)
    model.model.rotary_emb.attention_scaling = 1.0
    assert faults(model) == everywhere(USES | THRESHOLD_USES)


def test_too_few_rotated_channels_show_under_a_magnitude():
    model = build("phi", SIZES | {"rope_parameters": YARN, "partial_rotary_factor": 0.5})
    whole_heads = SIZES | {"model_type": "llama", "rope_scaling": YARN}
    assert faults(model, whole_heads) == everywhere(USES | THRESHOLD_USES)


def with_positions(model, change):
    def hook(module, args, kwargs):
        return args, kwargs | {"position_ids": change(kwargs["position_ids"])}

    model.model.rotary_emb.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def test_a_decoding_offset_shows_only_in_decoding():
    model = with_positions(llama(), lambda positions: positions + (positions.shape[1] == 1))
    assert faults(model) == everywhere({"decoding", "left-padded"})


def test_a_generate_that_counts_the_padding_shows():
    model = llama()
    right = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = lambda *args, **kwargs: (
        right(*args, **kwargs) | {"position_ids": None}
    )
    model._validate_model_kwargs = lambda _: None
    assert faults(model) == everywhere({"left-padded"})


def test_a_dynamic_scaling_that_never_resets_shows_on_the_way_back():
    model = llama(DYNAMIC)
    model.model.rotary_emb.original_max_seq_len = 0
    assert faults(model) == everywhere({"way-back"})


def test_a_norm_on_the_wrong_side_shows():
    model = build("hunyuan_v1_dense", small_settings("hunyuan_v1_dense"))
    as_qwen3 = model.config.to_dict() | {"model_type": "qwen3"}
    assert faults(model, as_qwen3) == everywhere(layers=range(model.config.num_hidden_layers))


def test_a_file_catches_a_library_that_misread_it(tmp_path):
    mixed = SIZES | {
        "rope_parameters": {"rope_theta": 5e5},
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    }
    (tmp_path / "config.json").write_text(json.dumps(mixed | {"model_type": "llama"}))
    model = build("llama", mixed)
    assert faults(model) == set()
    assert faults(model, tmp_path) == faults(model, tmp_path / "config.json") == everywhere()


def test_a_base_that_was_set_too_late_is_named():
    model = llama()
    model.config.rope_theta = 5e5
    assert record_model(model).gaps == ("This key looks like RoPE and was not used: rope_theta.",)


@pytest.mark.parametrize("mistake", [False, True])
def test_ligers_kernel_is_seen(monkeypatch, mistake):
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    def rotate(q, k, cos, sin):
        return liger_rotary_pos_emb(q, k, cos, -sin if mistake else sin)

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotate)
    model = llama(num_hidden_layers=1).to("cuda" if torch.cuda.is_available() else "cpu")
    assert faults(model) == (everywhere(layers=[0]) if mistake else set())


def normed(x):
    return functional.rms_norm(x, x.shape[-1:])


@pytest.mark.parametrize(
    ("options", "shows_magnitude"),
    [
        ({}, True),
        ({"early": normed}, True),
        ({"early": lambda x: 0.3 * x}, True),
        ({"late": normed}, False),
        ({"late": lambda x: 0.5 * x, "scale": 1.0}, False),
    ],
)
def test_a_model_of_ones_own_is_recorded_through_sdpa(options, shows_magnitude):
    recorded = record_model(Handmade(**options), SimpleNamespace(**PLAIN))
    assert {(each.layer, each.operand, each.use) for each in recorded.recordings} == everywhere(
        {"prefill", "end"}
    )
    assert {each.shows_magnitude for each in recorded.recordings} == {shows_magnitude}
    assert not recorded.gaps and not wrong(recorded.recordings)


def test_a_use_that_the_model_cannot_run_is_a_gap():
    (gap,) = record_model(Handmade(rows=100), PLAIN).gaps
    assert "'end' was not recorded" in gap and "row 511 was asked of a table of 100 rows" in gap


def test_a_model_without_position_ids_gets_real_tokens():
    recorded = record_model(nn.Sequential(Handmade(rows=4096)), PLAIN | {"max_position_embeddings": 4096})
    assert max(each.seq_len for each in recorded.recordings) == 2048 and not wrong(recorded.recordings)
    assert "not to position 4,095" in recorded.gaps[0]


@pytest.mark.parametrize(
    ("model", "config", "reason"),
    [
        (lambda: "llama", None, "must be a torch.nn.Module"),
        (Handmade, None, "has no config"),
        (Handmade, "missing.json", "No such file"),
        (Handmade, LlamaConfig, "not a class"),
        (Handmade, {"model_type": "gpt2"}, "has no rotary"),
        (Handmade, PLAIN | {"head_dim": 32}, "heads of 32 channels, but those of q in layers.0 have 16"),
        (Handmade, PLAIN | {"rope_stretch": 3}, "not used: rope_stretch"),
        (lambda: nn.Embedding(8, 8), PLAIN, "calls neither"),
        (lambda: nn.Linear(8, 8), PLAIN, "cannot be run on token ids: it raised RuntimeError"),
        (lambda: Handmade(late=lambda x: x * torch.arange(1, 17)), PLAIN, "by more than a rotation"),
        (lambda: Handmade(early=lambda x: x * 0), PLAIN, "all zeros"),
        (lambda: Handmade().to("meta"), PLAIN, "no weights"),
        (lambda: llama(DYNAMIC, max_position_embeddings=8), None, "starts at 8 tokens"),
        (
            lambda: Handmade(early=lambda x: x.unflatten(-1, (-1, 2)).mT.flatten(-2)),
            PLAIN | {"model_type": "new", "num_attention_heads": 2, "num_key_value_heads": 1},
            "state rope_interleave",
        ),
        (
            lambda: build("cohere", SIZES),
            SIZES | {"model_type": "new", "rope_theta": 5e5},
            "state rope_interleave",
        ),
    ],
)
def test_what_cannot_be_recorded_is_refused_with_the_reason(model, config, reason):
    with pytest.raises(UsageError, match=reason):
        record_model(model(), config)


def draw(module, args):
    torch.rand(1)


def snapshot(model):
    def frozen(value):
        if isinstance(value, torch.Tensor):
            return id(value), value.tolist()
        return {key: frozen(each) for key, each in value.items()} if isinstance(value, dict) else id(value)

    modules = [frozen(vars(module)) for module in model.modules()]
    return modules, copy.deepcopy(model.config.to_dict()), torch.get_rng_state().tolist()


@pytest.mark.parametrize("config", [None, PLAIN | {"head_dim": 32}])
@pytest.mark.parametrize("scaling", [DYNAMIC, LONGROPE])
def test_the_model_is_left_as_it_was_found(scaling, config):
    model = llama(scaling, attention_dropout=0.5)
    model.model.layers[0].eval()
    model.model.layers[1].self_attn.weight = nn.Parameter(torch.rand(16))
    model.model.register_forward_pre_hook(draw)
    model.model.layers[1].register_forward_hook(lambda *_: None)
    model(torch.ones(1, 2, dtype=torch.int64), position_ids=torch.tensor([[0, 9000]]))  # the scaling grows
    found = snapshot(model)
    if config:
        with pytest.raises(UsageError):
            record_model(model, config)
    else:
        assert faults(model) == set()
    assert snapshot(model) == found
