"""What `perf --model` times, and on which backends."""

import pytest

import rope_bench
from rope_bench._bindings import spec as lineup
from rope_bench._bindings.spec import parse_specs, registered
from rope_bench._cases.case import FEATURES
from rope_bench._cases.planning import Scope, plan
from rope_bench._cases.selection import select

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 512}
QWEN3 = LLAMA | {"model_type": "qwen3", "head_dim": 16, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
DEEPSEEK = LLAMA | {"model_type": "deepseek_v3", "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}


def timed(config, **axes):
    planned = plan(
        select("perf", model_sources=[config]).grids, Scope("cpu", axes, True, lambda _: None, FEATURES)
    )
    return [each.case for each in planned if not each.unsupported]


@pytest.mark.parametrize(
    ("config", "chains"),
    [
        (LLAMA, [("none", "none"), ("none", "kv")]),
        (QWEN3, [("none", "none"), ("head", "none"), ("head", "kv")]),
        (DEEPSEEK, [("none", "none")]),
    ],
)
def test_each_stage_of_the_models_chain_is_timed_as_an_engine_calls_it(config, chains):
    cases = timed(config)
    assert [(case.norm, case.store, case.batch, case.seq) for case in cases] == [
        (*chain, *size) for chain in chains for size in ((1, 1), (64, 1), (1, 512))
    ]
    assert {(case.source, case.inplace, case.fp8) for case in cases} == {("position-table", True, "none")}
    assert all(case.eps == 1e-5 for case in cases if case.norm != "none")


def test_a_kernel_that_always_norms_is_timed_only_on_a_chain_with_a_norm():
    assert {case.norm for case in timed(QWEN3, norm=("head",))} == {"head"}
    assert timed(LLAMA, norm=("head",)) == []


@pytest.mark.parametrize(
    ("call", "backends", "model", "added"),
    [
        (rope_bench.perf, (), LLAMA, ["liger"]),
        (rope_bench.perf, ("torch",), LLAMA, []),
        (rope_bench.perf, (), None, []),
        (rope_bench.verify, (), LLAMA, []),
    ],
)
def test_installed_libraries_join_only_a_timing_of_a_model_with_no_backend_named(
    monkeypatch, call, backends, model, added
):
    def stop(request, *_):
        raise InterruptedError([spec.label for spec in request.specs[len(parse_specs(backends)) :]])

    monkeypatch.setattr(lineup, "find_spec", lambda name: name == "liger_kernel")
    monkeypatch.setattr("rope_bench._api.execute", stop)
    with pytest.raises(InterruptedError) as stopped:
        call(*backends, model=model)
    assert stopped.value.args == (added,)


def test_the_lineup_names_real_backends_and_knows_a_baseline_under_any_label(monkeypatch):
    monkeypatch.setattr(lineup, "find_spec", lambda name: True)
    assert {spec.text for spec in lineup.installed_libraries()} <= set(registered().names)
    specs = parse_specs(["mine=torch", "torch-compile:static", "opencl", "cuda", "torch=liger"])
    assert [spec.is_baseline for spec in specs] == [True, True, True, False, False]
