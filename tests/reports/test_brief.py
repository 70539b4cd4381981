import json
from pathlib import Path

import pytest

from rope_bench._reports.brief_terminal import print_brief
from rope_bench._reports.briefing import brief_of
from rope_bench._reports.compare import Comparison
from rope_bench._reports.compare_brief import brief_of_comparison, print_changes
from rope_bench._reports.merged import Merged
from rope_bench._results.reading import read_run

PUBLISHED = Path(__file__).parents[2] / "results"


@pytest.fixture
def said(printed):
    return lambda *runs, whole=True, **how: printed(print_brief, brief_of(Merged(runs, whole=whole)), **how)


def words(text):
    return " ".join(text.split())


def strictly(brief):
    return json.loads(brief.to_json(), parse_constant=pytest.fail)


@pytest.mark.parametrize("name", ["h200-verify-cuda", "conformance/cpu-ggml-1.0", "conformance/cpu-liger"])
def test_a_real_kernel_fits_on_a_screen_with_its_verdict_first(said, name):
    run = read_run(PUBLISHED / f"{name}.jsonl.xz")
    lines = said(run).splitlines()
    assert lines[0] == Merged([run]).verdict.headline and len(lines) <= 24


def test_what_narrows_a_pass_is_never_cut(said, results):
    gaps = {f"reason {number}": [f"grid {number}"] for number in range(9)}
    gaps["as it declares"] = [f"assumes {what}" for what in ("dense-tables", "constant-tables", "never-cast")]
    run = results().backend(not_tested=gaps, file="k.py", never_ran=[4, 5], untested=["scale"], planned=9)
    run.row(interpreted=True).row("xfail", seq=1, reason="known (no strides): wrong")
    text = words(said(run.note("held to their bound up to position 1,000").read()))
    assert text.startswith("INCOMPLETE: 1 of 2 cases passed, 1 known failure")
    for part in ("7 of its 9 cases did not run", "no strides", "up to position 1,000", "an interpreter"):
        assert part in text
    for part in ("lines 4 to 5 of k.py", "dense-tables", "constant-tables", "never-cast", "defaults: scale"):
        assert part in text.partition("Not tested (the main gaps)")[2]
    assert "reason 8" not in text


def test_doubts_about_times_take_one_line_however_many_kernels_have_them(said, results):
    run = results("perf").timing(100, "steady").timing(200, "a", noisy=True).timing(200, "a", seq=3)
    assert "a: 1 of 2 times did not settle" in said(run.read())
    for name in "bcd":
        run.timing(300, name, noisy=True)
    assert (text := said(run.read())).count("did not settle") == 1 and "4 kernels: 4 of 5 times" in text


def test_every_finding_is_named_and_the_first_can_be_reproduced(said, results):
    run, command = results().row("fail"), "rope-bench verify --case '" + "heads=3 " * 30 + "'"
    for number in range(7):
        run.finding(cause=f"cause-{number}", summary=f"mistake {number}", command=command)
    text = said(run.read())
    assert all(f"cause-{number} (1 case)" in text for number in range(7))
    assert [line.strip() for line in text.splitlines()].count(command) == 2
    assert len(brief_of(Merged([run.read()])).kernels[0].findings) == 7


def test_failures_that_were_never_diagnosed_show_their_reason(said, results):
    text = said(results().row("crash", reason="SIGSEGV").read(ended=False))
    assert "interrupted after 1 case" in text and "mine: crashed (1 case)\n  SIGSEGV" in text


def test_several_kernels_get_a_line_each_and_then_their_findings(said, results):
    run = results().row("fail", "bad").row("pass", "bad", seq=1).finding("bad").row("pass", "good")
    run.backend("off", unavailable="it failed to open:\n" + "frame\n" * 60 + "SyntaxError: here")
    text = said(run.backend("cuda", named=False, unavailable="no GPU").read())
    parts = [
        "bad FAILED 1 of 2 cases.\n  good passed",
        "SyntaxError: here",
        "bad: pairing",
        "cuda cannot run",
    ]
    assert (places := [text.index(part) for part in parts]) == sorted(places)
    statuses = {kernel.name: kernel.status for kernel in brief_of(Merged([run.read()])).kernels}
    assert statuses == {"bad": "failed", "good": "passed", "off": "not run"}


def test_the_faster_device_is_named_before_any_kernel(said, printed, results):
    runs = results("perf", "Small").timing(400).read(), results("perf", "Large").timing(100).read()
    for text in (said(*runs), printed(print_changes, brief_of_comparison(Comparison(*runs)))):
        assert "Large is 4.00 times as fast as Small" in text.splitlines()[1]
    assert "On Small\n  mine passed its one case. It runs at 22%" in said(*runs)


def test_a_lone_shard_says_so(said, results):
    assert "shard 2/4 alone" in said(results(shard=[2, 4]).row().read(), whole=False)


def test_many_times_show_the_worst_and_the_best_and_every_doubt(said, results):
    run = results("perf")
    for seq in range(1, 21):
        run.timing(100 + seq, seq=seq, above_ceiling=seq == 7)
    text = words(said(run.read()))
    assert "5 of its 20 workloads" in text and " 120 75% " in text and " 101 89% " in text
    assert "1 of 20 times beat a plain copy by too much" in text


def test_the_object_is_strict_json_and_a_wrong_result_has_no_time(results):
    run = results("perf").timing(100, copy_ratio="inf", floor_us="nan").row("fail", seq=1, time_us=1.0)
    (kernel,) = strictly(brief_of(Merged([run.read()])))["kernels"]
    assert kernel["counts"] == {"passed": 1, "failed": 1, "known_failures": 0, "unsupported": 0}
    assert [(t["time_us"], t["copy_ratio"], t["floor_us"]) for t in kernel["times"]] == [(100, None, None)]


def test_users_text_stays_text(said, printed, hostile_runs, hostile):
    for runs in (hostile_runs, hostile_runs[:1], hostile_runs[1:2]):
        text = said(*runs, width=400)
        assert text.replace("\n", "").isprintable() and "[red]x[/] :smile:" in text
    assert strictly(brief_of(Merged(hostile_runs[:1])))["kernels"][0]["name"] == hostile
    changes = brief_of_comparison(Comparison(*hostile_runs[1:]))
    assert printed(print_changes, changes).replace("\n", "").isprintable()


def test_a_comparison_groups_new_failures_and_gives_their_command(printed, results):
    old, new = results(), results()
    for seq in range(300):
        old.row(seq=seq)
        new.row("fail", seq=seq, cause="pairing")
    new.row("error", seq=300).finding(command="rope-bench verify --case seq=1")
    brief = brief_of_comparison(Comparison(old.read(), new.read()))
    assert [(c.kind, c.regression, c.count) for c in brief.changes] == [
        ("new failure", True, n) for n in (300, 1)
    ]
    text = printed(print_changes, brief)
    assert text.startswith("REGRESSION") and "passed → wrong (pairing)" in text and "--case seq=1" in text
    assert len(text.splitlines()) <= 20


def test_a_comparison_puts_the_largest_slowdown_first(printed, results):
    old, new = results("perf"), results("perf")
    for seq, time in enumerate((100, 50, 110, 130), 1):
        old.timing(100, seq=seq)
        new.timing(time, seq=seq)
    brief = brief_of_comparison(Comparison(old.read(), new.read()))
    changes = [(change["kind"], change["new_us"]) for change in strictly(brief)["changes"]]
    assert changes == [("slower", 130), ("slower", 110), ("faster", 50), ("same", 100)]
    assert "Regressions\n  mine, slower: 100 → 130 µs (+30%)" in printed(print_changes, brief)


def test_a_finding_stays_with_the_device_on_which_it_was_made(said, results):
    runs = results(device="A").row("fail").finding().read(), results("perf", "B").timing(100).read()
    assert [len(kernel.findings) for kernel in brief_of(Merged(runs)).kernels] == [1, 0]
    assert "FAILED 0 of" not in said(*runs)
