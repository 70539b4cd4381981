"""The line for each kernel, and the table of which to take."""

import pytest

from rope_bench._reports.merged import Merged
from rope_bench._reports.standings import summary_of


def lines(*runs):
    standings = summary_of(Merged(runs)).standings
    return [f"{name} {outcome} {text}" for name, outcome, _, text in standings]


def advice(*runs):
    return [line for line in summary_of(Merged(runs)).advice if not line.startswith("Only the timed")]


def choices(*runs):
    found = summary_of(Merged(runs)).choices
    return [(c.task, " or ".join(c.take), c.next_best, c.lead and round(c.lead, 2)) for c in found]


def winners(run):
    return {task: winner for task, winner, *_ in choices(run.read())}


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
    assert "7.8 (float32), allowed by angles=float32, under which" in line


def test_only_the_kernels_that_were_cut_short_are_called_incomplete(results):
    run = results().backend("short", planned=5).row("pass", "short").row("pass", "whole")
    assert ["incomplete" in line for line in lines(run.read())] == [True, False]
    assert advice(run.read()) == ["Which to take: whole, the only one that passed in full."]
    assert all("incomplete" in line for line in lines(run.read(ended=False)))
    assert advice(run.read(ended=False)) == []


def test_a_kernel_that_failed_anywhere_is_not_recommended(results):
    perf = results("perf").timing(100, "wrong").timing(200, "good").timing(300, "slow")
    verified = results().row("fail", "wrong").row("pass", "good")
    assert choices(verified.read(), perf.read()) == [("prefill: rope", "good", "slow", 1.5)]


def test_advice_says_whose_work_differed(results, summary):
    text = " ".join(
        summary(results("perf").timing(100, "a").timing(200, "b", source="angles").read()).split()
    )
    assert "prefill: rope * a b 2.00×" in text
    assert "* The work is not the same: b computes cos and sin itself." in text


def test_a_large_lead_on_one_task_does_not_hide_a_small_one_on_another(results):
    run = results("perf").timing(100, "a").timing(110, "close")
    for name, time in {"a": 100, "close": 900, "far": 200}.items():
        run.timing(time, name, grid="normed", norm="head")
    assert choices(run.read()) == [
        ("prefill: rope", "a", "close", 1.1),
        ("prefill: norm + rope", "a", "far", 2),
    ]


def test_advice_says_once_what_it_rests_on_and_which_winners_are_ours(results):
    a = results("perf", "A").backend("a", library="rope-bench 1.0").timing(100, "a").timing(200, "b")
    b = results("perf", "B").backend("a", library="rope-bench 1.0").timing(200, "a").timing(100, "b")
    assert summary_of(Merged([a.read(), b.read()])).advice == [
        "Only the timed cases of a and b were checked. Run `rope-bench verify` first.",
        "a is rope-bench's own. The package `rope_backends` has the functions to call.",
    ]


def test_one_large_lead_outweighs_many_small_ones(results):
    run = results("perf").timing(300, "often", seq=2).timing(100, "much", seq=2)
    for seq in (3, 4, 5):
        run.timing(97, "often", seq=seq).timing(100, "much", seq=seq)
    assert winners(run) == {"prefill: rope": "much"}


def test_a_kernel_gains_nothing_from_workloads_that_its_rival_does_not_take(results):
    run = results("perf").timing(100, "narrow", seq=2)
    for seq in (2, 3, 4):
        run.timing(150, "broad", seq=seq).timing(900, "slow", seq=seq)
    assert winners(run) == {
        "prefill: rope, in 1 of 3 workloads": "narrow",
        "prefill: rope, in 2 of 3 workloads": "broad",
    }


def test_each_phase_and_chain_has_its_own_winner(results):
    run = results("perf").timing(1, "a", seq=1).timing(2, "b", seq=1).timing(9, "a").timing(8, "b")
    run.timing(20, "a", grid="normed", norm="head").timing(5, "b", grid="normed")
    assert winners(run) == {"decoding: rope": "a", "prefill: norm + rope": "a", "prefill: rope": "b"}


def test_a_kernel_that_no_user_can_call_is_never_named(results):
    run = results("perf").backend("inside", baseline=True).timing(10, "inside").timing(100, "a")
    assert advice(run.read()) == choices(run.read()) == []
    assert winners(run.timing(200, "b")) == {"prefill: rope": "a"}


def test_few_tokens_are_set_against_the_floor_and_not_against_the_copy(results, summary):
    run = results("perf").timing(100).timing(1.4, seq=1, copy_us=1.0, floor_us=0.7).read()
    assert lines(run)[0].endswith(
        "It runs at 90% of a copy's speed. "
        "On few tokens it takes 1.40 µs; an almost empty kernel takes 0.700 µs."
    )
    assert "floor 0.700 – – – an almost empty kernel" in " ".join(summary(run).split())


def test_times_by_the_earlier_method_are_never_ranked_with_todays(results, summary):
    old = results("perf").timing(10, "a", cache="cold", method=1).read()
    new = results("perf").timing(100, "b", cache="cold").read()
    assert advice(old, new)[0].startswith("Which to take: any") and "fastest" not in summary(old, new)
    assert "by the earlier method" in lines(old, new)[0] and "earlier method: an" in summary(old, new)


@pytest.mark.parametrize(
    ("times", "taken", "any_will_do"),
    [((100,), [], False), ((100, 100), ["0 or 1"], False), ((0, 0), [], True)],
)
def test_no_winner_is_made_up(results, times, taken, any_will_do):
    run = results("perf")
    for name, time in enumerate(times):
        run.timing(time, str(name), time_low_us=time, time_high_us=time) if time else run.row(
            "pass", str(name)
        )
    assert list(winners(run).values()) == taken
    assert any(line.startswith("Which to take: any") for line in advice(run.read())) == any_will_do


def test_cache_modes_and_devices_are_kept_apart(results, summary):
    model = results("perf", "A").timing(100, "a").timing(180, "b").read()
    cold = results("perf", "A").timing(900, "a", cache="cold").timing(300, "b", cache="cold").read()
    other = results("perf", "B").timing(90, "a").read()
    assert lines(model, cold)[0].endswith(
        "90% of a copy's speed. It runs at 10% of a copy's speed with --cache cold."
    )
    assert [line.partition(" passed")[0] for line in lines(model, other)] == ["a on A", "b on A", "a on B"]
    assert choices(model, cold) == [
        ("prefill: rope", "a", "b", 1.8),
        ("prefill: rope with --cache cold", "b", "a", 3),
    ]
    text = " ".join(summary(model, cold).split())
    assert "of 32 a 100" in text and "cold a 900" in text


@pytest.mark.parametrize(("status", "why"), [("xfail", "has known failures"), ("fail", "failed in another")])
def test_a_kernel_that_is_wrong_somewhere_is_not_recommended(results, status, why):
    def run(*arguments, source="one version"):
        return results(*arguments).backend("fast", source=source).row("pass", "fast")

    perf = run("perf").timing(100, "fast", seq=1).timing(200, "slow", seq=1).read()
    said = advice(run().row(status, "fast", seq=1).read(), run(source="another").read(), perf)
    assert said[0].startswith("Which to take: any that passed")
    assert said[-1].startswith(f"fast is not recommended, as it {why}")


def test_a_kernel_is_not_blamed_for_another_in_its_file(results):
    run = results("perf").backend("a", source="one file").backend("b", source="one file")
    assert winners(run.timing(100, "a").row("fail", "b").timing(200, "c")) == {"prefill: rope": "a"}


def test_runs_on_one_device_make_one_kernel_unless_two_versions_meet(results):
    def run(source, seq, time=100):
        return (
            results("perf")
            .backend("a", source=source)
            .timing(time, "a", seq=seq)
            .timing(200, "b", seq=seq + 9)
        )

    def names(*runs):
        return [kernel.name for kernel in Merged([run.read() for run in runs]).kernels]

    assert names(run("v1", 2), run("v1", 3)) == ["a", "b"]
    assert names(run("v1", 2), run("v2", 2))[::2] == ["a (run3.jsonl)", "a (run4.jsonl)"]
    mixed = Merged([run("v1", 2).read(), run("v2", 3).read()])
    assert [note.text for note in mixed.notes] == ["its results here come from 2 versions of its source"]


def test_a_lead_counts_the_workloads_of_every_run_and_a_repeat_once(results):
    def run(seq, time):
        both = results("perf").backend("a", source="a").backend("b", source="b")
        return both.timing(time, "a", seq=seq).timing(200, "b", seq=seq).read()

    assert choices(run(2, 100), run(3, 10), run(3, 100), run(3, 150)) == [("prefill: rope", "a", "b", 2)]
