import io
import re

import pytest
from rich.console import Console

from rope_bench._reports.merged import Merged
from rope_bench._reports.terminal import print_summary


def words(text):
    return " ".join(text.split())


def test_backends_and_the_verdict_last(results, summary):
    run = results().backend(interpreted=True, untested=["offsets"]).row()
    text = summary(run.backend("cuda", named=False, unavailable="no GPU").note("given up on").read())
    assert "mine Test CPU, interpreted arithmetic=wide angles=float32; untested parameters: offsets" in words(
        text
    )
    assert "cuda unavailable: no GPU" in words(text)
    assert "mine: given up on" in text
    assert text.endswith("PASSED: 1 of 1 case passed\n")
    assert not re.search(r"\x1b| $", text, re.MULTILINE)


def test_the_error_table(results, summary):
    run = results().row(bound_ratio=0.9, max_abs_error=2e-7).row("unsupported")
    run.row(data="huge", max_abs_error=1e31)
    run.row(dtype="float16").row("fail", dtype="float16", bound_ratio=1.001, max_abs_error=0.25)
    run.row(dtype="bfloat16").row("fail", dtype="bfloat16", bound_ratio="nan")
    assert (
        "dtype cases passed largest error error ÷ bound notes mine float32 2 of 2 2e-07 0.90 "
        "bfloat16 1 of 2 nan or inf nan or inf an output is not finite "
        "float16 1 of 2 0.25 1.01 largest error:"
    ) in words(summary(run.read()))


@pytest.mark.parametrize(
    ("contract", "case", "ending"),
    [
        ({}, {"source": "angles"}, "7.8 0.50 allowed by angles=float32"),
        ({}, {"source": "angles", "max_abs_error": 0.015}, "0.015 0.50"),
        ({}, {"source": "table"}, "7.8 0.50"),
        ({"arithmetic": "native"}, {}, "7.8 0.50 allowed by arithmetic=native"),
        ({}, {"fp8": "kv"}, "7.8 0.50 from rounding to fp8"),
        ({}, {"data": "huge"}, "7.8 0.50 on huge inputs"),
    ],
)
def test_a_large_error_that_passes_says_what_allows_it(results, summary, contract, case, ending):
    run = results().backend(**contract).row(**{"dtype": "bfloat16", "max_abs_error": 7.8} | case)
    assert f"1 of 1 {ending} largest error:" in words(summary(run.read()))


def test_an_allowed_error_does_not_stand_beside_a_broken_bound(results, summary):
    text = words(summary(results().row(source="angles", max_abs_error=7.8).row("fail").read()))
    assert "1 of 2 1e-07 40.0 largest error:" in text


def test_unsupported_reasons_are_counted_by_kind(results, summary):
    run = results().row()
    for reason in ("no float16", "needs 12.5 GiB", "needs 40 GiB", "no float64", "other"):
        run.row("unsupported", reason=reason)
    expected = "mine 2 needs 12.5 GiB (and the like) mine 1 no float16 mine 1 no float64 mine 1 other reasons"
    assert expected in words(summary(run.read()))


@pytest.mark.parametrize(
    ("ratios", "line"),
    [
        ((0.1, 0.2, 1.0), "as good as the dtype allows up to position 2,147,483,647, the largest tested"),
        (
            (0.1, 1.0, 9.0),
            "as good as the dtype allows up to position 4,096; at 2,147,483,647 the error is 0.25, "
            "which angles=float32 allows",
        ),
        ((0.1, 9.0, 0.1), "as good as the dtype allows up to position 1;"),
        ((0.1, None, 0.1), "as good as the dtype allows up to position 1;"),
        ((2.0, 0.1, 0.1), "not as good as the dtype allows even at position 1;"),
    ],
)
def test_precision_holds_up_to_the_first_miss(results, summary, ratios, line):
    run = results()
    for position, ratio in zip((1, 4096, 2**31 - 1), ratios, strict=True):
        run.row(grid="precision", max_position=position, precision_ratio=ratio, max_abs_error=0.25)
        run.row(grid="precision", max_position=position, precision_ratio=0.1, pairing="adjacent")
    assert f"mine, float32: {line}" in words(summary(run.read()))


def test_a_finding_is_whole_and_its_command_is_never_wrapped(results, summary):
    command = "rope-bench verify -b k.py:f --case '" + "heads=3 " * 30 + "'"
    worst = {"tensor": "q", "index": [0, 1, 2, 3], "got": "nan", "expected": "0.5", "bound": "1e-07"}
    run = results().row("fail")
    run.finding(count=400, command=command, worst=worst, condition="only when odd", declaration="@kernel()")
    lines = [line.strip() for line in summary(run.read(), width=40).splitlines()]
    assert {command, "@kernel()", "mine: pairing (400 cases)", "seen: only when odd"} <= set(lines)
    assert "worst in it: q[0, 1, 2, 3] is nan, expected 0.5 ± 1e-07" in lines


def test_findings_of_shards_merge_when_they_have_one_explanation(results, summary):
    one = (
        results(shard=[1, 2])
        .row("fail")
        .finding(count=3, key="fast", summary="4.0 times too fast", condition="only A")
    )
    two = results(shard=[2, 2]).row("fail").finding(count=2, cause="span")
    two.finding(count=4, key="fast", summary="4.1 times too fast", condition="only B", case="other")
    text = summary(one.read(), two.read())
    assert re.findall(r"mine: \w+ \(.*", text) == ["mine: pairing (7 cases)", "mine: span (2 cases)"]
    assert "seen: only A; or only B" in text


def test_failures_without_a_finding_still_show_their_reason(results, summary):
    assert "mine 1 SIGSEGV" in words(summary(results().row("crash", reason="SIGSEGV").read(ended=False)))


def test_one_backend_in_two_runs_is_not_added_up(results, summary):
    text = words(summary(results().row().read(), results().row("fail").read()))
    assert "mine (run1.jsonl) float32 1 of 1" in text
    assert "mine (run2.jsonl) float32 0 of 1" in text


def test_only_right_and_plausible_timings_are_ranked(results, summary):
    run = (
        results("perf")
        .timing(200, "slow", noisy=True, throttled=True, timer="cuda-events")
        .timing(100, "quick")
    )
    run.timing(10, "suspect", above_ceiling=True).row("fail", "wrong", cause="pairing")
    text = words(summary(run.read(), width=120)).partition("Speed on")[2]
    assert "slow 200 reference 1,000 45% 12.5 noisy, throttled, launch gaps" in text
    assert "quick 100 2.00× 2,000 90% 12.5 fastest" in text
    assert "suspect 10.0 – 20,000 900% 12.5 above ceiling wrong – – – – – wrong: pairing" in text
    assert text.count("fastest") == 1


def test_overlapping_intervals_share_the_first_place(results, summary):
    run = results("perf")
    for name, time in (("a", 100), ("b", 103), ("c", 110)):
        run.timing(time, name, time_low_us=time - 2, time_high_us=time + 2)
    assert re.findall(r"(\w)  .*joint fastest", summary(run.read())) == ["a", "b"]


def test_a_lead_within_the_drift_between_processes_is_shared(results, summary):
    run = results("perf")
    for name, time in (("a", 100), ("b", 100.3), ("c", 101)):
        run.timing(time, name, time_low_us=time, time_high_us=time)
    assert re.findall(r"(\w)  .*joint fastest", summary(run.read())) == ["a", "b"]


def test_forms_of_one_workload_share_a_line(results, summary):
    run = results("perf").timing(100, "a").timing(110, "b").timing(120, "c", inplace=True)
    text = words(summary(run.read()))
    assert text.count("grid: f32, batch 2, seq 7, 4 heads of 32") == 1
    assert "c 120 0.833× 1,667 75% 12.5 works in place" in text


def test_rows_of_one_backend_are_told_apart(results, summary):
    text = words(summary(results("perf").timing(100).timing(150, layout="padded").read()))
    assert "32 layout=contiguous mine 100" in text
    assert "32 layout=padded mine 150" in text
    assert "fastest" not in text


@pytest.mark.parametrize("width", [80, 120])
def test_eight_backends_fit(results, summary, width):
    run = results("perf", "NVIDIA H100 80GB HBM3")
    for number in range(8):
        run.timing(123456 + number, f"a_kernel_with_a_long_name_{number}", noisy=True, inplace=number == 3)
    text = summary(run.read(), width=width)
    assert max(map(len, text.splitlines())) <= width
    assert all(f"123,{456 + number}" in text for number in range(8))


@pytest.mark.parametrize("width", [68, 80, 120])
def test_no_word_is_broken_on_a_terminal(results, summary, width):
    name, note = "kernels/rotary-embedding-v2.py:fused_rope_forward", "it assumes-dense tables " * 9
    run = results("perf").timing(100, name, noisy=True, throttled=True, positions="left-padded")
    run = run.timing(200, "other").note(note, name).read()
    text = summary(run, width=width, terminal=True)
    assert max(map(len, text.splitlines())) <= width
    assert set(text.split()) - {"In", "short"} == set(summary(run, width=1000).split())


def test_hardware_comparison_takes_each_devices_best(results, summary):
    small = results("perf", "Small").timing(400, "a", copy_us=200).timing(1, "b", above_ceiling=True)
    large = results("perf", "Large").timing(300, "a").timing(100, "b").timing(5, "a", seq=1)
    table = words(summary(small.read(), large.read())).partition("Hardware comparison")[2]
    assert "Small a 400 baseline 500 50% Large b 100 4.00× 2,000 90% The" in table
    assert "The baseline is the fastest kernel on Small:" in table
    assert "Hardware" not in summary(large.read(), results("perf", "Large").timing(90).read())


def test_users_text_is_neither_markup_nor_escapes(hostile_runs):
    console = Console(file=io.StringIO(), width=400, force_terminal=True)
    print_summary(console, Merged(hostile_runs))
    text = re.sub(r"\x1b\[[\d;]*m", "", console.file.getvalue())
    assert text.replace("\n", "").isprintable()
    assert text.count("=1+1") == words(text).count(r"=1+1 [red]x[/] :smile: \x1b[2J") > 10


def test_colour_codes_in_stored_text_are_dropped(results, summary):
    run = results().row().note("\x1b[01;31m\x1b[Kerror:\x1b[m no\0")
    assert "mine: error: no\\x00\n" in summary(run.read())
