"""The line for each kernel, and the one on which to take."""

import pytest

from rope_bench._reports.merged import merge
from rope_bench._reports.standings import summary_of


def lines(*runs):
    standings = summary_of(merge(runs)).standings
    return [f"{name} {outcome} {text}" for name, outcome, _, text in standings]


def advice(*runs):
    return summary_of(merge(runs)).advice


def test_the_summary_comes_first_and_again_where_a_terminal_has_scrolled(results, summary):
    run = results().row().read()
    line = "  mine passed its one case. Its largest error is 1e-07 (float32), within its bound.\n"
    assert summary(run).startswith(f"\nSummary\n{line}  A case passes if every output is within its bound")
    assert summary(run).count(line) == 1
    assert summary(run, terminal=True).endswith(f"{line}\nPASSED: 1 of 1 case passed\n")


def test_a_line_says_how_exact_and_how_fast_or_why_not(results):
    verify = results().row("pass", "right", dtype="float16", max_abs_error=0.002).row("unsupported", "right")
    verify.row("fail", "wrong").row("pass", "wrong").finding("wrong", condition="only when heads is odd")
    verify.backend("off", unavailable="no GPU").backend("unasked", named=False, unavailable="no GPU")
    perf = results("perf").timing(100, "right").timing(900, "right", seq=1).timing(180, "right", seq=2)
    assert lines(verify.read(), perf.timing(1, "right", seq=3, above_ceiling=True).read()) == [
        "right passed all 5 cases that it takes (1 more unsupported). Its largest error is 0.002 (float16), "
        "within its bound. It runs at 50% of a copy's speed (the median of 3 workloads).",
        "wrong FAILED 1 of 2 cases, only when heads is odd. For example: it pairs neighbours.",
        "off did not run: no GPU.",
    ]


def test_a_loose_pass_says_what_allows_it(results):
    (line,) = lines(results().row(source="angles", max_abs_error=7.8).read())
    assert "7.8 (float32), allowed by angles=float32, which it declares" in line


def test_only_the_kernels_that_were_cut_short_are_called_incomplete(results):
    run = results().backend("short", planned=5).row("pass", "short").row("pass", "whole")
    assert ["incomplete" in line for line in lines(run.read())] == [True, False]
    assert advice(run.read()) == ["Which to take: whole, the only one that passed in full."]
    assert all("incomplete" in line for line in lines(run.read(ended=False)))
    assert advice(run.read(ended=False)) == []


def test_a_kernel_that_failed_anywhere_is_not_recommended(results):
    perf = results("perf").timing(100, "wrong").timing(200, "good").timing(300, "slow")
    perf.timing(50, "slow", seq=1)
    assert advice(results().row("fail", "wrong").row("pass", "good").read(), perf.read()) == [
        "Which to take: good. Among those that passed, "
        "it is fastest or joint fastest in 1 of 1 shared workload."
    ]


def test_advice_from_timings_alone_says_what_it_rests_on(results):
    [line] = advice(results("perf").timing(100, "a").timing(200, "b", source="angles").read())
    assert line.endswith(
        "Their tasks differ a little, as the notes beside the times say. "
        "Only the timed cases were checked, so run `rope-bench verify` first."
    )


@pytest.mark.parametrize(
    ("times", "start"),
    [((100,), None), ((100, 100), "Which to take: 0 or 1."), ((0, 0), "Which to take: any")],
)
def test_no_winner_is_made_up(results, times, start):
    run = results("perf")
    for name, time in enumerate(times):
        run.timing(time, str(name), time_low_us=time, time_high_us=time) if time else run.row(
            "pass", str(name)
        )
    assert [line.startswith(start) for line in advice(run.read())] == [True] * bool(start)


def test_cache_modes_and_devices_are_kept_apart(results, summary):
    cold = results("perf", "A").timing(100, "a").timing(180, "b").read()
    between = results("perf", "A").timing(900, "a", cache="between").timing(300, "b", cache="between").read()
    other = results("perf", "B").timing(90, "a").read()
    assert lines(cold, between)[0].endswith(
        "90% of a copy's speed. It runs at 10% of a copy's speed with --cache between."
    )
    assert [line.partition(" passed")[0] for line in lines(cold, other)] == ["a on A", "b on A", "a on B"]
    first, second = advice(cold, between)
    assert first.startswith("Which to take: a.") and second.startswith("Which to take: b.")
    assert "workload with --cache between." in second
    text = " ".join(summary(cold, between).split())
    assert "cold a 100" in text and "between a 900" in text
