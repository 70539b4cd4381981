"""Which device is faster, and the tables of speeds."""

from pathlib import Path

import pytest

from rope_bench._reports.hardware import hardware_sentences
from rope_bench._reports.markdown import markdown_summary
from rope_bench._reports.merged import Merged
from rope_bench._reports.overview import not_tested_table
from rope_bench._reports.speed_tables import hardware_table, throughput_tables
from rope_bench._results.reading import read_run

RESULTS = Path(__file__).parents[2] / "results"


def merged(*runs):
    return Merged([run.read() for run in runs])


def sentences(*runs):
    return hardware_sentences(merged(*runs).rows)


def columns(table, *names):
    """For each group, those columns of each row."""
    places = [table.columns.index(name) for name in names]
    return [[tuple(row[n].text or row[n].detail for n in places) for row in rows] for _, rows in table.groups]


def test_each_phase_has_its_own_answer_from_each_devices_fastest_kernel(results):
    a = results("perf", "A").timing(100, seq=8).timing(800, seq=9).timing(2, seq=1).timing(1, "other", seq=1)
    b = results("perf", "B").timing(50, seq=8).timing(100, seq=9, noisy=True).timing(3, seq=1)
    b.timing(4, "other", seq=1).timing(1, "other", seq=8, above_ceiling=True).row("fail", "other", seq=9)
    assert sentences(a.timing(10, backward=True, seq=5), b.timing(10.2, backward=True, seq=5)) == [
        "For decoding, A is 3.00 times as fast as B. That is on 1 workload.",
        "For prefill, B is 4.00 times as fast as A. That is the geometric mean of 2 workloads; "
        "they range from 2.00 to 8.00 times. Times are noisy or throttled in 1 workload.",
        "For the backward pass, A and B are level, within 3%. That is on 1 workload.",
    ]
    assert all(line in markdown_summary(merged(a, b)).replace("\\", "")[:600] for line in sentences(a, b))
    assert sentences(a, results("perf", "A").timing(5)) == []


def test_a_lead_that_may_be_a_kernels_is_called_so(results):
    said = sentences(results("perf", "A").timing(90), results("perf", "B").timing(90).timing(30, "tuned"))
    assert said[1:] == [
        "For decoding, A and B cannot be compared. They share no such workload.",
        "Take care: the kernels differ too, not only the devices. Of the fastest, tuned ran only on B.",
    ]
    versions = (results("perf", device).backend(source=device).timing(90) for device in "AB")
    assert sentences(*versions)[-1].endswith(
        "Of the fastest, mine had other source code or libraries on each."
    )


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({"seq": 9}, "their suites or sizes differ"),
        ({"cache": "cold"}, "different `--cache` modes"),
        ({"method": 1}, "B was timed by an earlier method"),
        ({"above_ceiling": True}, "B has no time that can be ranked"),
    ],
)
def test_without_a_shared_workload_it_says_why(results, other, why):
    (line,) = sentences(results("perf", "A").timing(100), results("perf", "B").timing(50, **other))
    assert line.startswith("A and B cannot be compared.") and why in line


def test_one_baseline_holds_for_every_workload_and_decoding_comes_first(results):
    cpu = results("perf", "CPU").timing(50, seq=1).timing(900, seq=3)
    a = results("perf", "A").timing(100, seq=8).timing(5, seq=1).timing(100, seq=9)
    b = results("perf", "B").timing(50, seq=8).timing(4, seq=1).timing(25, seq=9).timing(9, seq=3)
    b.timing(1, seq=1, batch=9)
    a.timing(2, seq=1, batch=9).timing(7, seq=4)
    cpu.timing(70, seq=4)
    assert columns(hardware_table(merged(cpu, a, b).rows), "device", "speed ÷ baseline") == [
        [("A", "baseline"), ("CPU", "0.100×"), ("B", "1.25×")],
        [("A", "baseline"), ("B", "2.00×")],
        [("CPU", "–"), ("B", "–")],
        [("A", "baseline"), ("CPU", "0.100×")],
        [("A", "baseline"), ("B", "2.00×")],
        [("A", "baseline"), ("B", "4.00×")],
    ]


def test_workloads_that_one_device_lacks_are_not_tested_there(results):
    a = (
        results("perf", "A")
        .timing(100)
        .timing(2, seq=1, grid="short")
        .timing(3, seq=1, batch=5, grid="short")
    )
    b = results("perf", "B").timing(50).row("fail", seq=1, grid="short")
    heading, [[why, what]] = not_tested_table(merged(a, b)).groups[0]
    assert (heading, why.text) == ("B", "timed only on A")
    assert (what.text, what.detail) == ("1 workload of decoding", "short")


def test_speeds_and_work_are_set_against_one_reference(results):
    run = results("perf").timing(50, "narrow", norm="head", weights="none", source="angles")
    run.timing(100, "broad", norm="head").timing(100, "broad", seq=8).timing(100, "broad", seq=9)
    run.timing(9, "narrow", seq=10, inplace=True, threads=2).timing(9, "third", seq=10, noisy=True)
    (table,) = throughput_tables(merged(run).rows)
    lines = [[(row[0].text, row[2].text, row[-1].detail) for row in rows] for _, rows in table.groups]
    assert lines[0] == [
        ("narrow", "2.00×", "applies no norm weights; computes cos and sin itself"),
        ("broad", "reference", ""),
    ]
    assert lines[-1] == [
        ("narrow", "–", "works in place; runs with threads=2"),
        ("third", "–", "writes to new tensors; runs with threads=0"),
    ]


def test_an_engines_second_launch_shows_where_it_stores():
    (table,) = throughput_tables(Merged([read_run(RESULTS / "h100-perf-fused.jsonl.xz")]).rows)
    notes = {
        ("store" in heading, "takes a second launch" in row[-1].detail)
        for heading, rows in table.groups
        for row in rows
        if row[0].text == "vllm-norm"
    }
    assert notes == {(True, True), (False, False)}


@pytest.mark.parametrize(
    ("times", "wins", "average"),
    [
        ((80, 80, 100, 110), "2 workloads", "B is 1.09 times as fast as A."),
        ((25, 25, 25, 110), "3 workloads", "B is 2.76 times as fast as A."),
        ((90, 100, 100, 110), "1 workload", "B and A are level, within 3%."),
    ],
)
def test_a_device_that_loses_many_workloads_is_not_called_faster(results, times, wins, average):
    a, b = results("perf", "A"), results("perf", "B")
    for batch, time in enumerate(times, 1):
        a.timing(100, seq=1, batch=batch), b.timing(time, seq=1, batch=batch)
    assert sentences(a, b)[0].startswith(
        f"For decoding, the faster device depends on the workload. B leads in {wins}, and A in 1. "
        f"On average, {average}"
    )
