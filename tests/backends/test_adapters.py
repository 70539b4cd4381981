"""Adapters on the real libraries where a CPU can run them, and otherwise on stand-ins."""

import sys
import types

import pytest
import torch

import rope_bench
from rope_backends._adapters import flashinfer as flashinfer_adapter
from rope_backends._adapters.liger import LigerBackend
from rope_backends._adapters.torch_compile import TorchCompileBackend
from rope_backends._adapters.transformers import TransformersBackend
from rope_bench._bindings.loading import load_backend
from rope_bench._bindings.spec import parse_specs
from rope_bench._cases.planning import plan
from rope_bench._cases.resolve import resolve
from rope_bench._cases.selection import select
from rope_bench._checks.subject import open_subject
from rope_bench._checks.trial import run_trial
from rope_reference import Rope, rotate

OLD_KERNEL = """
def apply_rotary(x1, x2, cos, sin, out1, out2, conj):
    u, v, cos, sin = x1.float(), x2.float(), cos.float(), -sin.float() if conj else sin.float()
    first, second = u * cos - v * sin, u * sin + v * cos
    out1.copy_(first)
    out2.copy_(second)
"""
OFFSET_KERNEL = """
import torch
from rope_reference import rotate

def apply_rotary(x, cos, sin, seqlen_offsets=0, cu_seqlens=None, max_seqlen=None, interleaved=False,
                 inplace=False, conjugate=False):
    if cu_seqlens is None:
        rows = torch.arange(x.shape[1]) + torch.as_tensor(seqlen_offsets).reshape(-1, 1)
    else:
        assert max_seqlen == cu_seqlens.diff().max() <= len(cos)
        rows = torch.cat([torch.arange(n) for n in cu_seqlens.diff()])[None]
    tables = (table[rows][:, :, None].double().numpy() for table in (cos, sin))
    y = rotate(x.reshape(-1, *x.shape[-3:]).double().numpy(), *tables, conjugate=conjugate,
               pairing="adjacent" if interleaved else "half")
    return (x if inplace else torch.empty_like(x)).copy_(torch.from_numpy(y).reshape(x.shape))
"""
needs_symbolic_graphs = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="torch-compile needs torch 2.11"
)


def opened(text):
    return open_subject(load_backend(parse_specs([text])[0]), "cpu", None, None)


def passing_cases(subject, **axes):
    """The smoke suite's cases for this backend, all of which must pass."""
    cases = [
        planned.case for planned in plan(select("verify", ["smoke"], settings=axes).grids, subject.scope)
    ]
    assert {case: found for case in cases if (found := run_trial(subject, case, False).symptoms)} == {}
    return cases


def values(cases, axis):
    return {getattr(case, axis) for case in cases}


@pytest.mark.parametrize(
    ("text", "sources"),
    [
        ("transformers", {"table", "batch-table", "angles"}),
        ("torch-complex", {"table", "batch-table", "one-row", "head-table"}),
        ("onnxruntime", {"table", "batch-table", "position-table"}),
        ("onnxruntime:microsoft", {"table", "position-table"}),
    ],
)
def test_a_library_passes_in_each_of_its_forms(text, sources):
    subject = opened(text)
    assert values(passing_cases(subject), "source") == sources
    assert any(character.isdigit() for character in subject.profile.library)


@pytest.mark.parametrize("scaling", ["dynamic", "longrope", "proportional", "axial"])
def test_transformers_runs_the_scalings_that_smoke_leaves_out(scaling):
    subject = opened("transformers")
    case = resolve({"source": "angles", "scaling": scaling, "positions": "scattered", "max_position": 5000})
    assert subject.scope.supports(case) and not run_trial(subject, case).symptoms


def test_a_fault_in_transformers_own_scaling_code_is_found(monkeypatch):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    monkeypatch.setitem(ROPE_INIT_FUNCTIONS, "llama3", ROPE_INIT_FUNCTIONS["linear"])
    case = resolve({"source": "angles", "scaling": "llama3"})
    assert "values" in run_trial(opened("transformers"), case).symptoms


def test_com_microsoft_is_told_when_tokens_outnumber_the_tables_rows():
    axes = {"batch": 1, "seq": 42, "source": "position-table", "positions": "scattered", "max_position": 40}
    assert not run_trial(opened("onnxruntime:microsoft"), resolve(axes)).symptoms


def test_liger_passes_in_the_interpreter(quick_start):
    rows = rope_bench.verify("liger", suite="smoke", axes={"seq": 2}, device="cpu", shard="1/2")
    assert set(rows.status) == {"pass"} and rows.interpreted.all()
    assert set(rows.inplace) == set(rows.backward) == {False, True}


def test_liger_is_timed_in_place_where_a_workload_only_prefers_otherwise():
    subject = open_subject(LigerBackend(), "cpu", None, None)
    planned = plan(select("perf", ["train"]).grids, subject.scope)
    assert {(p.case.norm, p.case.backward, p.case.inplace, p.unsupported) for p in planned} == {
        ("none", False, True, None),
        ("none", True, False, None),
        ("head", False, False, None),
        ("head", True, False, None),
    }


def test_ligers_norm_and_rotation_pass_forward_and_backward(quick_start):
    axes = {"batch": 1, "seq": 2, "heads": 2, "k_heads": 1, "norm": "token", "inplace": False}
    rows = rope_bench.verify("liger", suite="train", axes=axes, device="cpu")
    assert set(zip(rows.backward, rows.status, strict=True)) == {(False, "pass"), (True, "pass")}


def test_flash_attn_is_given_offsets_and_packed_sequences(tmp_path):
    (path := tmp_path / "rotary.py").write_text(OFFSET_KERNEL)
    cases = passing_cases(opened(f"flash-attn:{path}"), positions=("offset", "packed"))
    assert {(case.positions, case.batch) for case in cases} >= {("offset", 1), ("offset", 2), ("packed", 2)}


def test_rotary_emb_passes_in_16_and_32_bits_and_shows_float32_arithmetic_in_64(quick_start, tmp_path):
    (path := tmp_path / "old.py").write_text(OLD_KERNEL)
    rows = rope_bench.verify(f"rotary-emb:{path}", suite="smoke", device="cpu", shard="1/2")
    double = rows.dtype == "float64"
    assert set(rows.status[~double]) == {"pass"}
    assert set(zip(rows.status[double], rows.cause[double], strict=True)) == {
        ("fail", "arithmetic-precision")
    }


def flashinfer_stand_in():
    def rotated(rope, x, positions):
        assert x.dim() == 3 and x.stride(-1) == 1 and positions.shape == x.shape[:1]
        return torch.from_numpy(rope.apply(x[None].double().numpy(), positions[None].numpy())[0]).to(x.dtype)

    def by_angles(q, k, pos_ids, rotary_dim=None, interleave=False, rope_scale=1, rope_theta=1e4, **llama3):
        block = {"rope_type": "linear", "factor": rope_scale, "rope_theta": rope_theta}
        if llama3:
            block |= {
                "rope_type": "llama3",
                "original_max_position_embeddings": llama3.pop("old_context_len"),
            }
        config = {"model_type": "glm4" if interleave else "phi", "head_dim": q.shape[-1]}
        share = {"partial_rotary_factor": (rotary_dim or q.shape[-1]) / q.shape[-1]}
        rope = Rope.from_transformers(config | {"rope_parameters": block | llama3 | share})
        return rotated(rope, q, pos_ids), rotated(rope, k, pos_ids)

    def by_table(positions, query, key, head_size, cos_sin_cache, is_neox=True):
        assert cos_sin_cache.dtype == torch.float32 and query.dim() == 2
        tables = [half.numpy() for half in cos_sin_cache[positions][None, :, None].chunk(2, dim=-1)]
        pairing = "half" if is_neox else "adjacent"
        heads = (x.view(1, len(x), -1, head_size).double().numpy() for x in (query, key))
        return [
            torch.from_numpy(rotate(x, *tables, pairing=pairing))[0].flatten(1).to(key.dtype) for x in heads
        ]

    def in_place(function, first):
        def overwrite(*arguments, **options):
            for x, result in zip(arguments[first:], function(*arguments, **options), strict=False):
                x.copy_(result)

        return overwrite

    module = types.SimpleNamespace(__version__="0.6.3")
    for name in ("apply_rope_pos_ids", "apply_llama31_rope_pos_ids", "apply_rope_with_cos_sin_cache"):
        function, first = (by_table, 1) if "cache" in name else (by_angles, 0)
        vars(module).update({name: function, f"{name}_inplace": in_place(function, first)})
    return module


@pytest.mark.parametrize(
    ("text", "scalings"), [("flashinfer", {"yarn"}), ("flashinfer-angles", {"none", "linear", "llama3"})]
)
def test_flashinfer_is_called_as_it_documents(text, scalings, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer_stand_in())
    monkeypatch.setattr(flashinfer_adapter, "nvidia_gpu", lambda _: torch.device("cpu"))
    backend = load_backend(parse_specs([text])[0])
    monkeypatch.setattr(backend, "_load", lambda device, load=backend._load: str(load(device)))
    subject = open_subject(backend, None, None, None)
    cases = passing_cases(subject)
    assert values(cases, "inplace") == {False, True} and values(cases, "scaling") >= scalings
    first, *_ = plan(select("perf", ["prefill"]).grids, subject.scope)
    assert first.case.inplace and not first.unsupported


@needs_symbolic_graphs
def test_torch_compile_refuses_to_run_eagerly():
    with torch.compiler.set_stance("force_eager"), pytest.raises(rope_bench.Unavailable, match="eagerly"):
        TorchCompileBackend().open("cpu")


@needs_symbolic_graphs
def test_torch_compile_shares_graphs_in_verify_and_specialises_for_timing(monkeypatch):
    symbolic, compile_ = [], torch.compile

    def record(graph, inputs):
        symbolic.append(any(isinstance(value, torch.SymInt) for value in inputs))
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_(function, backend=record, **options)
    )
    torch._dynamo.reset()
    subject = opened("torch-compile")
    symbolic.clear()
    cases = passing_cases(subject, dtype=("float16",), pairing=("half",), rotary_dim=(1.0,))
    assert len(values(cases, "layout")) == 6 and symbolic == [True] * 2
    timed = open_subject(subject.profile.for_timing, "cpu", None, None)
    symbolic.clear()
    # More shapes than the recompile limit allows for one function.
    for seq in range(1, 11):
        assert not run_trial(timed, resolve({"seq": seq, "k_heads": 1}), False).symptoms
    assert symbolic == [False] * 10


def test_a_missing_library_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(rope_bench.Unavailable, match="pip install transformers"):
        TransformersBackend().open("cpu")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("onnxruntime:microsof", "did you mean 'microsoft'"),
        ("torch-compile:statik", "did you mean 'static'"),
        ("flash-attn:absent.py", "absent.py: no such file"),
        ("rotary-emb:absent.so", "absent.so: no such file"),
        ("rotary-emb:json", "json has no apply_rotary"),
        ("rotary-emb", "rotary-emb:MODULE"),
    ],
)
def test_a_bad_argument_is_named(text, message):
    with pytest.raises(rope_bench.UsageError, match=message):
        opened(text)
