"""From a config.json to cases."""

import json

import numpy as np
import pytest

import rope_bench
from rope_bench._cases import model_source, models, scaling
from rope_bench._cases.case import case_id, element_count
from rope_bench._cases.planning import plan
from rope_bench._cases.scope import Scope
from rope_bench._cases.selection import select
from rope_reference import Rope

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 512}
PHI = LLAMA | {
    "model_type": "phi3",
    "max_position_embeddings": 131072,
    "original_max_position_embeddings": 4096,
    "rope_scaling": {"type": "su", "short_factor": [1.5] * 8, "long_factor": [9.0] * 8},
}
YARN = LLAMA | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}}
GEMMA = LLAMA | {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8}}
DEEPSEEK = YARN | {"model_type": "deepseek_v3", "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
QWEN_VL = LLAMA | {"model_type": "qwen2_vl", "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}


def cases(config, command="verify", kind="cpu", **axes):
    grids = select(command, model_sources=[config]).grids
    return [planned.case for planned in plan(grids, Scope(kind, axes, True, lambda _: None))]


@pytest.mark.parametrize("config", [LLAMA, PHI, YARN, DEEPSEEK, QWEN_VL])
def test_every_case_has_the_models_rotation(config):
    found = cases(config)
    assert len(found) > 50
    for case in found:
        rope = Rope.from_transformers(config, seq_len=scaling.context_length(case))
        inv_freq, magnitude = scaling.frequencies(case)
        np.testing.assert_array_equal(inv_freq, rope.inv_freq)
        assert magnitude == rope.magnitude
        for name in ("head_dim", "rotary_start", "rotary_dim", "pairing", "output_pairing"):
            assert getattr(case, name) == getattr(rope, name)


@pytest.mark.parametrize("source", ["angles", "position-table"])
def test_positions_lie_on_both_sides_of_a_threshold_and_reach_the_context(source):
    reached = {case.max_position for case in cases(PHI, source=(source,))}
    assert reached >= {4094, 4095, 4096, 131071}


def test_a_config_gives_the_same_cases_wherever_it_lies(tmp_path):
    (path := tmp_path / "checkpoint-500.json").write_text(json.dumps(PHI, sort_keys=True))
    assert cases(path) == cases(PHI)


def test_yarn_is_checked_to_its_stretched_context():
    assert max(case.max_position for case in cases(YARN)) == 4 * 512 - 1


def test_each_layer_type_has_cases():
    assert {(case.base, case.scaling) for case in cases(GEMMA)} == {(1e6, "linear"), (1e4, "none")}


def test_a_multi_axis_model_has_text_cases_too():
    assert {case.sections for case in cases(QWEN_VL)} == {"blocked:2,3,3", "none"}


def test_a_gpu_runs_the_whole_context_as_one_sequence_and_a_cpu_stays_small():
    assert max(case.seq for case in cases(PHI, kind="gpu")) == 131072
    assert max(map(element_count, cases(PHI))) <= 3 * 2**20  # two heads of q, and one of k


def test_a_folder_a_file_and_a_hub_id_give_the_same_config(tmp_path, monkeypatch):
    (folder := tmp_path / "tiny").mkdir()
    (path := folder / "config.json").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *names: asked.append(names) or path)
    model = model_source.understood("tiny", LLAMA)
    assert model_source.fetch_model(str(folder)) == model_source.fetch_model(str(path)) == ("tiny", model)
    assert model_source.fetch_model("owner/tiny") == ("owner/tiny", model)
    assert asked == [("owner/tiny", "config.json")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "gpt2", "n_embd": 64}', "'gpt2' has no rotary"),
        (json.dumps(LLAMA | {"rope_scaling": {"rope_type": "spiral"}}), "unknown rope_type 'spiral'"),
        ("{", "not valid JSON"),
        ("[]", "must be a mapping"),
        *(pytest.param("[" * n + "]" * n, "nested more than 64 deep", id=f"{n} deep") for n in (65, 5000)),
        (json.dumps(LLAMA | {"head_dim": 2**40}), "head_dim must be at most 1,048,576"),
        (json.dumps(LLAMA | {"max_position_embeddings": 512.5}), "must be a whole number"),
    ],
)
def test_a_config_that_cannot_be_used_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(rope_bench.UsageError, match=message):
        select("verify", model_sources=[tmp_path])


def test_an_unknown_family_says_what_was_assumed_and_how_to_override_it():
    config = LLAMA | {"model_type": "novel", "rope_theta": 5000}
    remarks = " ".join(select("verify", model_sources=[config]).remarks)
    assert (
        "base 5000" in remarks and "assumed half pairing" in remarks and "--set pairing=adjacent" in remarks
    )


def test_the_models_suite_has_fourteen_families():
    grids = select("verify", ["models"]).grids
    assert len({grid.name.partition(",")[0].split()[0] for grid in grids}) == 14


def test_a_beta_of_zero_means_what_it_does_in_transformers():
    block = YARN["rope_scaling"] | {"beta_fast": 0}
    assert cases(YARN | {"rope_scaling": block}) == cases(YARN)


@pytest.mark.parametrize("config", [PHI, YARN, GEMMA, DEEPSEEK, QWEN_VL])
def test_counts_written_as_floats_make_the_same_case_ids(config):
    floats = json.loads(json.dumps(config), parse_int=float)
    assert list(map(case_id, cases(floats))) == list(map(case_id, cases(config)))


@pytest.mark.parametrize("config", [PHI, YARN, GEMMA, DEEPSEEK, QWEN_VL])
def test_a_value_of_the_wrong_type_is_refused_or_harmless(config):
    keys = [*config, "layer_types", "per_layer_config", "rope_parameters", "rope_theta", "text_config"]
    refused = 0
    for wrong in (5, "text", [1], [[]], {"0": 1}, {"a": {}}, -1.5, True, 2**40, 10**400, 1e308, 5e-324):
        inner = [
            config | {"rope_scaling": config["rope_scaling"] | {key: wrong}} for key in config["rope_scaling"]
        ]
        for broken in [*inner, *(config | {key: wrong} for key in keys)]:
            try:
                models.model_grids("model", model_source.understood("model", broken), "verify")
            except rope_bench.UsageError:
                refused += 1
    assert refused > 4 * len(keys)
