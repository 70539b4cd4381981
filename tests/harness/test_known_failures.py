from pathlib import Path

import pytest

import rope_bench
from rope_bench._cases.case import all_axes
from rope_bench._cases.resolve import resolve
from rope_bench._runs import track
from rope_bench._runs.known_failures import KnownFailures


@pytest.fixture
def verify(cli, kernels, lengths):
    def run(source, name, known):
        Path("known.toml").write_text(known)
        flags = ["--known-failures", "known.toml", "--out", "run"]
        ran = cli("verify", "-b", f"{kernels(source)}:{name}", "-s", lengths(4), *flags)
        return ran, rope_bench.load_results("run")

    return run


def test_a_known_failure_is_xfail_and_stale_entries_are_named(verify):
    known = "failure = [{seq = 3, cause = 'Direction', reason = 'sign'}, {seq = [1, 2]}, {seq = 99}]"
    ran, rows = verify("", "backwards_at_3", known)
    assert ran.status == 0 and list(rows.status) == ["pass", "pass", "xfail", "pass"]
    assert rows.reason[2].startswith("known (sign): ")
    assert "entry 1" not in ran.out
    assert "entry 2) no longer fails" in ran.out and "entry 3) matches no case" in ran.out


def test_a_failure_with_another_cause_still_fails(verify):
    ran, rows = verify("", "backwards_at_3", "[[failure]]\nseq = 3\ncause = 'layout'")
    assert ran.status == 1 and rows.status[2] == "fail"


@pytest.mark.parametrize(
    "known", ["{seq = [1, 2]}, {seq = [3, 4]}", "{backend = 'kernels.py:backwards_at_3'}"]
)
def test_entries_that_cover_every_case_leave_the_run_incomplete(verify, known):
    ran, rows = verify("", "backwards_at_3", f"failure = [{known}]")
    assert ran.status == 3 and list(rows.status) == ["pass", "pass", "xfail", "pass"]


def test_known_crashes_do_not_stop_the_run(verify, monkeypatch):
    monkeypatch.setitem(track._MOST_IN_A_ROW, "crash", 2)
    source = "def rope(x, cos, sin): return right(x, cos, sin) if x.shape[1] > 3 else os._exit(1)"
    ran, rows = verify(source, "rope", "[[failure]]\nseq = [1, 2, 3]")
    assert ran.status == 0 and list(rows.status) == ["xfail"] * 3 + ["pass"]


@pytest.mark.parametrize(
    ("line", "inside", "outside"),
    [
        ("dtype = 'BF16'", {"dtype": "bfloat16"}, {}),
        ("rotary_dim = 'all'", {}, {"rotary_dim": 16}),
        ("rotary_dim = 0.5", {"rotary_dim": 16}, {}),
        ("rotary_start = 'end'", {"rotary_dim": 8, "rotary_start": 24}, {"rotary_dim": 8}),
        ("output_pairing = 'same'", {"pairing": "adjacent"}, {"output_pairing": "adjacent"}),
        ("sections = 'blocked'", {"sections": "blocked"}, {"sections": "alternating"}),
        ("scaling = 'yarn'", {"scaling": 'yarn{"factor":2.0}'}, {"scaling": "linear"}),
        (
            "scaling = {rope_type = 'yarn', factor = 2}",
            {"scaling": 'yarn{"factor":2.0}'},
            {"scaling": "yarn"},
        ),
    ],
)
def test_values_are_spelled_as_in_a_suite(tmp_path, line, inside, outside):
    (path := tmp_path / "known.toml").write_text(f"[[failure]]\n{line}")
    failure = {"status": "fail", "cause": "unknown", "reason": ""}
    rows = (all_axes(resolve({"source": "angles"} | axes)) | failure for axes in (inside, outside))
    assert [KnownFailures.load(path).applied(row)["status"] for row in rows] == ["xfail", "fail"]
