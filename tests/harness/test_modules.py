"""Subjects as their authors wrote them: other names, `--declare`, modules, fixed RoPEs and tables alone."""

import dataclasses
import json
import shlex

import pytest
import torch

import rope_bench
from rope_backends._faults import modules as planted
from rope_bench._bindings.declaration import as_flag, parse_options
from rope_bench._bindings.loading import load_with_origin
from rope_bench._bindings.spec import parse_specs
from rope_bench._cases.case import BY_A_MODEL
from rope_bench._cases.planning import plan
from rope_bench._cases.resolve import resolve
from rope_bench._cases.selection import select
from rope_bench._checks.discovery import as_discovered, discovered
from rope_bench._checks.subject import open_subject
from rope_bench._checks.trial import run_trial
from rope_bench._diagnosis.in_worker.investigator import Investigator
from rope_bench._results.reading import read_run
from rope_reference import Rope

MODEL = {
    "model_type": "llama",
    "hidden_size": 32,
    "num_attention_heads": 2,
    "max_position_embeddings": 600,
    "rope_theta": 500000.0,
}


def angles_of(positions, dim, base):
    return positions[..., None] * base ** (-torch.arange(0, dim, 2) / dim)


def turned(x, angles):
    (u, v), cos, sin = x.float().chunk(2, -1), angles.cos()[..., None, :], angles.sin()[..., None, :]
    return torch.cat([u * cos - v * sin, u * sin + v * cos], -1).to(x.dtype)


def subject_of(target, model=None):
    stated = select("verify", model_sources=[model]).stated if model else ()
    backend, _ = load_with_origin(*parse_specs([target], isolate=False), stated)
    subject = open_subject(backend, "cpu", None, None)
    return as_discovered(subject, discovered(subject))


def case_of(**axes):
    return resolve({"source": "angles"} | axes)


def passes(subject, **axes):
    case = case_of(**axes)
    assert subject.scope.why_unsupported(case) is None
    return not run_trial(subject, case).symptoms


class Tabulated(torch.nn.Module):
    def __init__(self, dim, max_seq_len=8, rope_theta=10000.0, learned=False):
        super().__init__()
        angles = angles_of(torch.arange(max_seq_len), dim, rope_theta)
        self.register_buffer("table", torch.cat([angles.cos(), angles.sin()], -1))

    def forward(self, x, input_pos=None):
        rows = self.table[: x.shape[1]] if input_pos is None else self.table[input_pos]
        (cos, sin), width = rows[..., None, :].chunk(2, -1), rows.shape[-1]
        u, v = x[..., :width].chunk(2, -1)
        return torch.cat(
            [(u * cos - v * sin).to(x.dtype), (u * sin + v * cos).to(x.dtype), x[..., width:]], -1
        )


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("order=flat inplace=true", {"order": "flat", "inplace": True}),
        ("dtypes=bf16,fp16 inplace=may", {"dtypes": ("bfloat16", "float16"), "inplace": "may"}),
        ('assumes=["never-cast"], order="bhsd"', {"assumes": ("never-cast",), "order": "bhsd"}),
        ("scale_floor=1e-4 scale_rounding=none", {"scale_floor": 1e-4, "scale_rounding": "none"}),
        ("output_pairing=none assumes=[]", {"output_pairing": None, "assumes": ()}),
    ],
)
def test_declared_options_are_read_and_printed_back(text, options):
    assert parse_options(text) == options == parse_options(shlex.split(as_flag(options))[1])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("flat", "OPTION=VALUE"),
        ("ordre=flat", "did you mean 'order'"),
        ("when=1", "--set"),
        ("inplace=2", "cannot be"),
    ],
)
def test_bad_options_are_refused(text, words):
    with pytest.raises(rope_bench.UsageError, match=words):
        parse_options(text)


def test_a_findings_flag_mends_it_and_its_command_shows_it(cli, kernels, tmp_path):
    source = "def rope(t, cos_cached, sin_cached): return t.copy_(right(t, cos_cached, sin_cached))"
    run = ["verify", "-b", f"{kernels(source)}:rope", "--case", "seq=3"]
    ran = cli(*run, "--declare", "dtypes=float32", "--out", tmp_path / "run.jsonl")
    [finding] = read_run(tmp_path / "run.jsonl").findings
    assert finding.flag == "--declare 'dtypes=float32 inplace=true'" and finding.flag in ran.out
    assert (
        "--declare dtypes=float32 " in finding.command and cli(*shlex.split(finding.command)[1:]).status == 1
    )
    assert cli(*run[:-1], "seq=3 inplace=true", *shlex.split(finding.flag)).status == 0
    assert "is a Backend" in cli("verify", "-b", "torch", "--declare", "order=flat").err


def test_is_neox_is_the_opposite_of_interleaved():
    def rope(x, position_ids, theta, is_neox):
        order = torch.arange(x.shape[-1]).view(-1, 1 if is_neox else 2).T.flatten()
        return turned(x[..., order], angles_of(position_ids, x.shape[-1], theta))[..., order.argsort()]

    assert all(passes(subject_of(rope), pairing=pairing) for pairing in ("half", "adjacent"))


def test_an_offset_is_one_int_that_advances_while_decoding():
    seen = []

    def rope(x, base, start_pos=0):
        seen.append(start_pos)
        return turned(x, angles_of(start_pos + torch.arange(x.shape[1]), x.shape[-1], base))

    subject = subject_of(rope)
    assert passes(subject, batch=1, seq=1, positions="offset", max_position=90, calls="decoding")
    assert set(seen) >= set(range(60, 91)) and set(map(type, seen)) == {int}
    assert not subject.scope.supports(case_of(batch=2, positions="offset"))


def test_optional_parameters_that_mean_something_else_are_left_alone():
    def rope(x, positions, base, dim=-1, dtype=None, key=None, cache=None, K=4): ...

    assert list(subject_of(rope).profile.untested) == ["dim", "dtype", "key", "cache", "K"]


def test_a_class_is_built_as_long_as_its_positions_and_may_round_its_table_in_a_cast():
    subject = subject_of(Tabulated)
    assert passes(subject, positions="scattered", max_position=5000, base=5e5, calls="longer")
    assert passes(subject, dtype="bfloat16", arguments="cast", seq=300, omitted="positions")
    assert list(subject.profile.untested) == ["learned"]
    assert not subject.scope.supports(case_of(positions="negative"))


def test_dim_is_the_whole_head_unless_partial_is_declared():
    assert "partial=true" in subject_of(Tabulated).scope.why_unsupported(case_of(rotary_dim=16))
    declared = rope_bench.kernel(partial=True)(type("Part", (Tabulated,), {}))
    assert passes(subject_of(declared), rotary_dim=16)


@pytest.mark.parametrize(
    ("fault", "axes", "cause", "words"),
    [
        (
            "FrequenciesInABuffer",
            {"arguments": "cast", "dtype": "bfloat16", "seq": 300},
            "angle-precision",
            "rounded",
        ),
        ("GrowthStartsAgain", {"calls": "shorter"}, "state", "after a shorter call"),
        ("FrequenciesOfTheClass", {"calls": "other-base"}, "state", "a second instance"),
        (
            "BaseOnlyFromTheBlock",
            {"arguments": "mixed-config", "base": 5e5},
            "frequency",
            "rope_theta at the top",
        ),
        ("TableForAdjacentPairs", {}, "pairing", "adjacent"),
    ],
)
def test_what_a_model_does_to_a_module_shows_its_fault(fault, axes, cause, words):
    kind = getattr(planted, fault)
    found = Investigator(subject_of(kind)).about(case_of(**axes))
    assert found.cause == cause and words in found.sentence
    assert passes(subject_of(kind.__base__), **axes)


def test_never_cast_declines_the_cast(cli, tmp_path):
    run = ["verify", "-b", f"{planted.__name__}:FrequenciesInABuffer", "--no-isolate", "--case"]
    run += ["dtype=bfloat16 seq=300 arguments=plain,cast"]
    assert cli(*run, "--out", tmp_path / "run.jsonl").status == 1
    [finding] = read_run(tmp_path / "run.jsonl").findings
    assert (finding.cause, finding.flag) == ("angle-precision", "--declare assumes=never-cast")
    assert cli(*run, *finding.flag.split()).status == 0


@dataclasses.dataclass
class Arguments:
    dim: int = 4096
    n_heads: int = 32
    rope_theta: float = 10000.0


class ByRows(torch.nn.Module):
    """Its caller looks the positions up."""

    def __init__(self, config: "Arguments | None"):
        super().__init__()
        assert isinstance(config, Arguments)
        self.rope = config.dim // config.n_heads, config.rope_theta

    def forward(self, x, seq_len=None):
        return torch.polar(torch.ones(1), angles_of(torch.arange(seq_len), *self.rope))


def test_a_config_class_gets_what_it_can_hold_and_tables_may_be_rows():
    subject = subject_of(ByRows)
    assert passes(subject, base=5e5, positions="scattered", max_position=3000)
    assert not subject.scope.supports(case_of(scaling="linear"))


@pytest.mark.parametrize(
    "packed",
    [
        lambda angles: angles,
        lambda angles: angles.repeat(1, 2)[:, None, None],
        lambda angles: torch.cat([angles.cos(), angles.sin()], -1),
        lambda angles: torch.stack([angles.cos(), angles.sin()], -1),
    ],
)
def test_one_real_table_holds_angles_or_cos_and_sin(packed):
    subject = subject_of(lambda seq_len, dim, base: packed(angles_of(torch.arange(seq_len), dim, base)))
    assert passes(subject, head_dim=16, positions="scattered") and passes(subject, head_dim=4, seq=1)
    late = subject_of(lambda seq_len, dim, base: packed(angles_of(torch.arange(seq_len) + 1, dim, base)))
    assert not passes(late, head_dim=16)


def test_a_table_in_a_narrower_dtype_than_the_input_fails():
    def tables(position_ids, head_dim, base):
        angles = angles_of(position_ids, head_dim, base)
        return angles.cos().bfloat16(), angles.sin().bfloat16()

    assert passes(subject_of(tables), dtype="bfloat16") and not passes(subject_of(tables), dtype="float32")


def test_a_yarn_ramp_that_is_the_wrong_way_round_is_named():
    def tables(position_ids, config):
        right = Rope.from_transformers(config)
        plain = angles_of(torch.ones(()), config["head_dim"], 10000.0)
        angles = position_ids[..., None] * (1.25 * plain - torch.tensor(right.inv_freq))
        return angles.cos() * right.magnitude, angles.sin() * right.magnitude

    found = Investigator(subject_of(tables), keeps_frequencies=True).about(case_of(scaling="yarn", seq=40))
    assert (found.cause, found.key) == ("frequency", "ramp-reversed")


def test_a_spelling_that_it_raises_on_is_left_out():
    def rope(x, positions, config):
        return turned(x, angles_of(positions, x.shape[-1], config["rope_parameters"]["rope_theta"]))

    assert not set(BY_A_MODEL) & set(subject_of(rope).scope.axes["arguments"])


def test_a_module_of_transformers_is_right_until_it_is_cast():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    subject, far = subject_of(llama.LlamaRotaryEmbedding), {"positions": "scattered", "max_position": 9000}
    for arguments in ("plain", "old-config", "mixed-config"):
        assert passes(subject, dtype="bfloat16", base=5e5, scaling="yarn", arguments=arguments, **far)
    assert not passes(subject, dtype="bfloat16", arguments="cast", **far)


@pytest.mark.parametrize(("family", "name"), [("qwen2_vl", "Qwen2VL"), ("gemma4", "Gemma4Text")])
def test_a_familys_default_sizes_give_way_to_the_cases(family, name):
    code = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    assert passes(subject_of(getattr(code, f"{name}RotaryEmbedding")), head_dim=16, positions="scattered")


def test_a_module_that_is_told_no_positions_cannot_pass_for_a_model(cli, kernels, tmp_path):
    source = """
    class Rope(torch.nn.Module):
        def forward(self, x):
            angles = torch.arange(x.shape[1])[:, None, None] * 5e5 ** (-torch.arange(8) / 8)
            z = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones(1), angles)
            return torch.cat([z.real, z.imag], -1).to(x.dtype)
    """
    (config := tmp_path / "config.json").write_text(json.dumps(MODEL))
    run = cli("verify", "-b", f"{kernels(source)}:Rope", "--model", config, "--set", "dtype=float32")
    assert run.status == 3 and "decoding (does not take positions" in " ".join(run.out.split())


def test_a_plain_function_and_a_backend_get_no_case_of_a_module():
    grids = select("verify", ["modules"], [MODEL]).grids
    backend = open_subject(load_with_origin(*parse_specs(["torch"]))[0], "cpu", None, None)
    for scope in (subject_of(lambda x, cos, sin: x).scope, backend.scope):
        assert not plan([grid for grid in grids if grid.only], scope)
        assert not scope.supports(resolve({"arguments": "cast"}))


def test_a_fixed_function_never_leaves_its_models_rope(cli, kernels, tmp_path):
    source = """
    def rope(x, position_ids):
        if x.shape[-1] != 16 or position_ids.max() >= 600:
            os._exit(1)
        angles = position_ids[..., None, None] * 1e4 ** (-torch.arange(8) / 8)
        z = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones(1), angles)
        return torch.cat([z.real, z.imag], -1).to(x.dtype)
    """
    (config := tmp_path / "config.json").write_text(json.dumps(MODEL))
    run = ["verify", "-b", f"{kernels(source)}:rope", "--max-failures", 2]
    assert "state that with --model" in cli(*run).err
    cli(*run, "--model", config, "--out", tmp_path / "run.jsonl")
    [finding] = read_run(tmp_path / "run.jsonl").findings
    assert finding.cause == "frequency" and "taken to be 10,000" in finding.summary
    assert cli(*shlex.split(finding.command)[1:]).status == 1


def test_an_instance_is_copied_before_a_cast_and_keeps_its_rope():
    instance = Tabulated(16, 600, 5e5)
    subject = subject_of(instance, MODEL)
    cases = [planned.case for planned in plan(select("verify", ["modules"]).grids, subject.scope)]
    assert {(case.head_dim, case.base) for case in cases} == {(16, 5e5)}
    cast = [case for case in cases if case.arguments == "cast"]
    assert cast and not any(run_trial(subject, case).symptoms for case in cast)
    assert instance.table.dtype == torch.float32
    with pytest.raises(rope_bench.UsageError, match="this run states 2"):
        subject_of(instance, MODEL | {"model_type": "gemma3_text", "head_dim": 16})


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (lambda x, cos, sin, qk_head_dim: x, "unknown parameter 'qk_head_dim'; ours are"),
        (lambda x, base, pos, position_ids: x, "'position_ids' and 'pos' would both be our positions"),
        (
            type("M", (Tabulated,), {"__init__": lambda self, dim, stretch: None}),
            "constructor: unknown parameter",
        ),
        (
            type("M", (), {"__init__": lambda self, dim: None, "turn": lambda self, x: x}),
            "M.METHOD; it has turn",
        ),
    ],
)
def test_a_subject_that_cannot_be_bound_is_told_what_is_lacking(target, words):
    with pytest.raises(rope_bench.UsageError, match=words):
        rope_bench.as_backend(target)
