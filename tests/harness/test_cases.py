import hashlib
from functools import cache

import pytest
import torch

from rope_bench import Case, UsageError, kernel
from rope_bench._bindings.function import FunctionBackend
from rope_bench._cases.case import BY_A_MODEL, FEATURES, case_id, case_text
from rope_bench._cases.coverage import not_tested
from rope_bench._cases.grid import Grid
from rope_bench._cases.planning import plan, refuse_impossible
from rope_bench._cases.scope import Scope
from rope_bench._cases.selection import select
from rope_bench._cases.spelling import CHOICES, parse_setting, spelled_axes
from rope_bench._cases.suite import builtin_suites, load_suite


def scope_of(function=None, kind="cpu"):
    if function is None:
        return Scope(kind, {}, True, lambda _: None)
    backend = FunctionBackend(function)
    profile = backend.open("cpu")
    return Scope(kind, profile.axes, profile.takes_k, backend.why_unsupported)


@cache
def standard(function=None, kind="cpu"):
    return [planned.case for planned in plan(load_suite("standard").grids, scope_of(function, kind))]


@kernel(dtypes="bf16", pairing="adjacent", partial=False, table_dtype="float32", inplace=True, backward=True)
def narrow(x, cos, sin): ...


def test_ids_never_change():
    assert case_id(Case()) == "f32-b2s7h4d32-half-table-44136fa355"
    case = Case(dtype="bfloat16", k_heads=2, rotary_dim=16, source="angles", base=5e5, conjugate=True)
    hashed = b'{"base": 500000.0, "conjugate": true, "dtype": "bfloat16", "k_heads": 2, "rotary_dim": 16, '
    digest = hashlib.sha256(hashed + b'"source": "angles"}').hexdigest()[:10]
    assert case_id(case) == f"bf16-b2s7h4k2d32r16-half-angles-{digest}"


def test_a_sampled_grid_draws_the_same_cases_everywhere():
    axes = {"seq": tuple(range(1, 100)), "heads": tuple(range(1, 100))}
    drawn = plan([Grid("pinned", axes, sample=3)], scope_of())
    assert [(planned.case.seq, planned.case.heads) for planned in drawn] == [(59, 36), (18, 70), (31, 17)]


@pytest.mark.parametrize("function", [None, narrow])
def test_a_printed_case_reads_back_as_itself(function):
    scope = scope_of(function)
    for case in standard(function):
        grids = select("verify", cases=[case_text(case)]).grids
        assert [planned.case for planned in plan(grids, scope)] == [case]


@pytest.mark.parametrize("name", builtin_suites())
def test_a_built_in_suite_lists_no_impossible_value(name):
    suite = load_suite(name)
    assert suite.description and suite.grids
    for grid in suite.grids if name not in ("full", "workloads") else suite.grids[-4:]:
        if grid.origin:  # a model's grids are the same for all models, whatever fits this one
            refuse_impossible([grid])


def test_standard_has_a_thousand_cases_and_every_choice():
    everything = Scope("gpu", {}, True, lambda _: None, FEATURES, kinds={"functions"})
    cases = [planned.case for planned in plan(load_suite("standard").grids, everything)]
    assert len(set(map(case_id, cases))) == len(cases) >= 1000
    missing = {
        v for axis, values in CHOICES.items() for v in values if all(getattr(c, axis) != v for c in cases)
    }
    missing -= {"angles", True}  # a function's own form chooses `table_of` and `packed_v`
    missing -= {"ones", "even", "sparse"}  # for the diagnosis, and for `limits`
    # `same` is only a spelling; the rest belong to a CPU and to `precision`.
    assert missing == {"same", "sparse-batch", "sparse-seq", "upper", "same-config", *BY_A_MODEL}


def test_coverage_holds_inside_a_narrow_backend():
    cases = standard(narrow)
    assert all(map(scope_of(narrow).supports, cases))
    layouts = ("contiguous", "heads-first", "packed-qkv", "padded", "strided", "misaligned")
    assert {(c.layout, c.backward) for c in cases} >= {(a, b) for a in layouts for b in (False, True)}
    assert {c.data for c in cases} == set(CHOICES["data"])
    assert {c.calls for c in cases} == set(CHOICES["calls"]) - {
        "decoding",
        "same-config",
    }  # no positions, no config
    assert {c.heads for c in cases} >= {1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 28, 32, 33, 40, 65, 129}


def test_a_sample_larger_than_its_grid_is_the_whole_grid():
    axes = {"seq": tuple(range(1, 61)), "heads": tuple(range(1, 61))}
    assert len(plan([Grid("all", axes, sample=10**12)], scope_of())) == 3600


@pytest.mark.parametrize(
    ("text", "axis", "values"),
    [
        ("dtype=bf16, BFloat16,torch.bfloat16,FP16", "dtype", ("bfloat16",) * 3 + ("float16",)),
        ("Head-Dim=64", "head_dim", (64,)),
        ("rotary_dim=All,0.5,16", "rotary_dim", (1.0, 0.5, 16)),
        ("rotary_start=End,2", "rotary_start", ("end", 2)),
        ("inplace=True,false,1", "inplace", (True, False, True)),
        ("layout=Packed_QKV", "layout", ("packed-qkv",)),
        ("pairing=interleaved,neox", "pairing", ("adjacent", "half")),
        ("base=1e6", "base", (1e6,)),
        ("sections=blocked:2,3,3,none", "sections", ("blocked:2,3,3", "none")),
    ],
)
def test_ordinary_spellings(text, axis, values):
    assert parse_setting(text) == (axis, values)


def test_axes_from_python():
    given = {"dtype": torch.bfloat16, "seq": torch.arange(1, 3).numpy(), "heads": range(2, 4)}
    assert spelled_axes(given) == {"dtype": ("bfloat16",), "seq": (1, 2), "heads": (2, 3)}
    for values in ([], range(10**12)):
        with pytest.raises(UsageError, match="give it 1 to 1,000,000"):
            spelled_axes({"seq": values})


def test_a_suite_saved_on_windows(tmp_path):
    (path := tmp_path / "mine.toml").write_bytes(
        b'\xef\xbb\xbf[[grid]]\r\ndtype = "BF16"\r\nseq = [1, "2"]\r\nsample = "2"\r\n'
    )
    assert load_suite(str(path)).grids[0].axes == {"dtype": ("bfloat16",), "seq": (1, 2)}


def test_a_suite_draws_the_same_sample_under_any_file_name(tmp_path):
    def drawn(name):
        (path := tmp_path / name).write_text("[[grid]]\nseq = [1, 2, 3, 4]\nheads = [1, 2, 3, 4]\nsample = 4")
        return [planned.case for planned in plan(load_suite(str(path)).grids, scope_of())]

    assert drawn("mine.toml") == drawn("mine (copy).toml")


def test_a_setting_may_make_a_grid_possible(tmp_path):
    (path := tmp_path / "mine.toml").write_text("[[grid]]\nrotary_dim = [16, 64]")
    grids = select("verify", [path], settings={"head_dim": (128,)}).grids
    assert [planned.case.rotary_dim for planned in plan(grids, scope_of())] == [16, 64]


def test_what_a_backend_takes_in_other_company_is_not_called_declined():
    def refusal(case):
        if case.layout != "contiguous" and case.out_layout != "contiguous":
            return "writes a contiguous result"
        return "has no channel stride" if case.layout == "strided" else None

    scope, grids = Scope("cpu", {}, True, refusal), [Grid("plain", {"inplace": (False,)})]
    gaps = list(not_tested(grids, plan(grids, scope), scope))
    assert [what for why, what in gaps if why == "declined by the backend"] == ["a channel stride"]


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        *((f"seq={number}", "seq=8192") for number in ("8192.0", "8_192", "8.192e3", "+8192")),
        ("rotary_dim=.5", "rotary_dim=0.5"),
        (
            'scaling_parameters={"max_position_embeddings":8192.0}',
            'scaling_parameters={"max_position_embeddings":8192}',
        ),
    ],
)
def test_a_number_may_be_written_in_any_usual_way(written, plain):
    assert repr(parse_setting(written)) == repr(parse_setting(plain))


def test_a_vast_case_is_planned_without_its_positions():
    axes = {"seq": (2**40,), "source": ("angles",), "sections": ("blocked",)}
    (planned,) = plan([Grid("vast", axes, 1)], Scope("cpu", {}, True, lambda _: None))
    assert planned.case.seq == 2**40


def test_a_preference_that_breaks_an_assumption_gives_way_alone():
    planned = plan(
        load_suite("decode").grids, Scope("gpu", {}, True, lambda _: None, assumes=["dense-tables"])
    )
    forms = {(p.case.arguments, p.case.inplace, p.case.table_dtype) for p in planned if "float32" in p.grid}
    assert forms == {("plain", True, "float32")}
