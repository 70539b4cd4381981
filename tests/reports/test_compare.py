import numpy as np
import pytest

from rope_bench._errors import UsageError
from rope_bench._reports.compare import Comparison
from rope_bench._reports.compare_terminal import print_comparison
from rope_bench._reports.significance import _critical_t

WORKLOADS = 20


def add_timing(run, samples, copies, **fields):
    medians = {"time_us": float(np.median(samples)), "copy_us": float(np.median(copies))}
    return run.timing(**medians, samples_us=samples.tolist(), copy_samples_us=copies.tolist(), **fields)


@pytest.fixture
def gpu_run(results):
    random = np.random.default_rng(1)

    def run(factor=1.0, copy_factor=1.0, workloads=WORKLOADS, **fields):
        made = results("perf", "GPU")
        for seq in range(workloads):
            kernel, copy = 1 + random.normal(0, 0.003, (2, 10)) + random.normal(0, 0.002, (2, 1))
            add_timing(made, 100 * factor * kernel, 90 * copy_factor * copy, seq=seq, **fields)
        return made.read()

    return run


@pytest.fixture
def cpu_run(results):
    """Whole runs drift, the copy follows that only in part, and samples are correlated and have outliers."""
    random = np.random.default_rng(2)

    def run(factor=1.0, timer="host-clock", moved=WORKLOADS):
        made, drift = results("perf"), random.uniform(0, 0.3)
        for seq in range(WORKLOADS):
            shared = np.convolve(random.normal(0, 0.03, 49), np.ones(10), "valid")
            own = random.exponential(0.06, (2, 40)) + random.normal(0, 0.05, (2, 1))
            kernel, copy = np.exp(drift + shared + own[0]), np.exp((drift + shared) / 2 + own[1])
            add_timing(made, 100 * (factor if seq < moved else 1) * kernel, 30 * copy, seq=seq, timer=timer)
        return made.read()

    return run


def outcomes(comparison):
    return {change.outcome for _, change in comparison.timings}


@pytest.mark.parametrize(
    ("factor", "outcome", "exit_status"),
    [(1.0, "same", 0), (1.01, "same", 0), (1.06, "slower", 1), (0.9, "faster", 0)],
)
def test_a_steady_gpu(gpu_run, factor, outcome, exit_status):
    comparison = Comparison(gpu_run(), gpu_run(factor))
    assert (outcomes(comparison), comparison.exit_status) == ({outcome}, exit_status)


@pytest.mark.parametrize("workloads", [1, WORKLOADS])
def test_five_percent_on_a_gpu_is_caught(gpu_run, workloads):
    for _ in range(5):
        assert Comparison(gpu_run(workloads=workloads), gpu_run(1.05, workloads=workloads)).exit_status == 1


def test_the_threshold(gpu_run):
    assert outcomes(Comparison(gpu_run(), gpu_run(1.05), threshold=0.1)) == {"same"}
    for threshold in (-0.1, float("nan"), float("inf")):
        with pytest.raises(UsageError, match="threshold"):
            Comparison(gpu_run(), gpu_run(), threshold=threshold)


@pytest.mark.parametrize(
    "new",
    [
        {"factor": 1.2, "copy_factor": 1.2},
        {"copy_factor": 0.8},
        {"factor": 1.2, "throttled": True},
        {"factor": 1.2, "timer": "cuda-events"},
    ],
    ids=["the copy slowed too", "only the copy moved", "throttled", "another timer"],
)
def test_what_is_not_the_kernels_doing_is_no_regression(gpu_run, new):
    comparison = Comparison(gpu_run(), gpu_run(**new))
    assert (outcomes(comparison), comparison.exit_status) == ({"too noisy"}, 0)
    assert comparison.headline == "NO REGRESSION SHOWN: 20 cases compared; 20 too noisy"


@pytest.mark.parametrize("samples", [[], [200.0], [0.0] * 10, [200.0] * 9 + ["nan"]])
def test_unusable_samples_give_no_verdict(results, printed, samples):
    old, new = results("perf").timing(100).read(), results("perf").timing(200, samples_us=samples).read()
    assert outcomes(Comparison(old, new)) == {"too noisy"}
    assert "too few samples" in printed(print_comparison, Comparison(old, new))


@pytest.mark.parametrize("timer", ["host-clock", "opencl-events"])
def test_noisy_cores_raise_no_false_alarm_and_show_double_work(cpu_run, timer):
    assert sum(Comparison(cpu_run(1, timer), cpu_run(1, timer)).exit_status for _ in range(10)) <= 1
    assert [Comparison(cpu_run(1, timer), cpu_run(2, timer)).exit_status for _ in range(5)] == [1] * 5


@pytest.mark.parametrize(("factor", "moved", "exit_status"), [(4, 2, 0), (3, 8, 1), (20, 1, 1)])
def test_on_a_cpu_a_change_needs_enough_workloads_or_enough_size(
    cpu_run, printed, factor, moved, exit_status
):
    comparison = Comparison(cpu_run(), cpu_run(factor, moved=moved))
    assert comparison.exit_status == exit_status
    assert ("too few workloads agree" in printed(print_comparison, comparison, width=120)) == (
        not exit_status
    )


def test_a_cpu_run_whose_copy_stalled_is_not_called_slower(results):
    def run(time_us, last_copy_us):
        made = results("perf")
        for seq, copy_us in enumerate((10, 10, 10, 10, last_copy_us)):
            made.timing(time_us, copy_us=copy_us, seq=seq, timer="host-clock")
        return made.read()

    stalled = Comparison(run(100, 10), run(300, 6000))
    assert (stalled.exit_status, stalled.timings[0][1].remark) == (0, "the slower run was short of cores")
    assert Comparison(run(100, 6000), run(300, 10)).exit_status == 1


@pytest.mark.parametrize("timer", ["cuda-graph", "opencl-events"])
def test_on_a_gpu_one_slower_workload_is_enough(results, timer):
    old, new = results("perf"), results("perf")
    for seq in range(WORKLOADS):
        old.timing(100, seq=seq, timer=timer)
        new.timing(100 if seq else 105, seq=seq, timer=timer)
    assert Comparison(old.read(), new.read()).headline == "REGRESSION: 20 cases compared; 1 slower, 19 same"


@pytest.mark.parametrize("command", ["verify", "perf"])
@pytest.mark.parametrize(
    ("old", "new", "exit_status"),
    [
        *(("pass", status, 1) for status in ("fail", "error", "crash", "timeout")),
        ("unsupported", "fail", 1),
        ("fail", "fail", 0),
        ("fail", "crash", 0),
        ("xfail", "fail", 1),
        ("pass", "xfail", 1),
        ("unsupported", "xfail", 1),
        ("fail", "xfail", 0),
        ("fail", "pass", 0),
        ("pass", "unsupported", 1),
    ],
)
def test_changes_of_status(results, printed, command, old, new, exit_status):
    comparison = Comparison(*(results(command).row(seq=1).row(status).read() for status in (old, new)))
    assert comparison.exit_status == exit_status
    assert (f"{old} → {new}" in printed(print_comparison, comparison)) == (old != new)


def test_grown_errors_and_cases_that_follow_the_source_are_listed_but_pass(results, printed):
    old, new = (results().backend(supported=2 + count, steered={"own": count}) for count in (9, 1))
    old.row(max_abs_error=1e-7).row(seq=1, grid="own").row(seq=2)
    new.row(seq=3, grid="own").row(seq=2).row(max_abs_error=3e-7)
    comparison = Comparison(old.read(), new.read())
    assert comparison.headline == "NO REGRESSION: 2 cases compared; 1 grown error, 1 no longer run"
    assert (list(comparison.only_old["seq"]), list(comparison.only_new["seq"])) == ([1], [3])
    text = printed(print_comparison, comparison)
    assert all(part in text for part in ("1e-07 → 3e-07", "f32-b2s1h4d32", "f32-b2s3h4d32"))


@pytest.mark.parametrize("status", ["fail", "error", "crash", "timeout", "xfail"])
@pytest.mark.parametrize("backend", ["mine", "added"])
def test_a_failure_that_only_the_new_run_has_is_a_regression(results, printed, status, backend):
    comparison = Comparison(results().row().read(), results().row().row(status, backend, seq=1).read())
    assert comparison.headline == "REGRESSION: 1 case compared; 1 new failure"
    assert "only the new run has (1)" in printed(print_comparison, comparison)


@pytest.mark.parametrize(
    ("header", "cause", "exit_status"),
    [({}, "layout", 0), ({}, "pairing", 1), ({"known_failures": "wider"}, "layout", 1)],
)
def test_an_old_known_failure_may_show_on_other_cases(results, header, cause, exit_status):
    old = results().row().row("xfail", seq=1, cause="layout")
    new = results(**header).row().row("xfail", seq=2, cause=cause)
    assert Comparison(old.read(), new.read()).exit_status == exit_status


def test_what_the_new_run_leaves_out_is_not_taken_for_fine(results):
    old = results().row().row(seq=1).row("pass", "other").read()
    for new in (
        results().row().row(seq=1),
        results().row().row(seq=1).backend("other", named=False, unavailable="no GPU"),
        results(plan="smaller").row().row("pass", "other"),
        results(shard=[1, 2]).row().row("pass", "other"),
    ):
        assert Comparison(old, new.read()).exit_status == 3
    larger = results(plan="larger").row().row(seq=1).row(seq=2).row("pass", "other")
    assert Comparison(old, larger.read()).exit_status == 0


@pytest.mark.parametrize(
    ("contract", "exit_status"),
    [({"arithmetic": "native"}, 1), ({"angles": "fast"}, 1), ({"angles": "exact"}, 0)],
)
def test_a_wider_bound_is_a_regression(results, contract, exit_status):
    new = results().backend(**contract).row()
    assert Comparison(results().row().read(), new.read()).exit_status == exit_status


def test_a_repeated_case_is_matched_once(results):
    old, new = results().row().row().read(), results().row().row().row().read()
    assert Comparison(old, new).headline == "NO REGRESSION: 2 cases compared"


def test_runs_with_nothing_in_common(results, printed):
    old = results("perf").timing(100).read()
    for new in (
        results("perf").timing(100, cache="cold"),
        results("perf").timing(100, "other"),
        results("perf"),
    ):
        comparison = Comparison(old, new.read())
        assert comparison.exit_status == 3
        assert "NOTHING COMPARED" in printed(print_comparison, comparison)
    with pytest.raises(UsageError, match=r"is a perf run and .* is a verify run"):
        Comparison(old, results().row().read())


def test_different_devices_compare_hardware(results, printed):
    old = results("perf", "Large").timing(100).row("fail", seq=1).read()
    new = results("perf", "Small").timing(400, copy_us=200).row("fail", seq=1).read()
    comparison = Comparison(old, new)
    text = " ".join(printed(print_comparison, comparison).split())
    assert (comparison.exit_status, comparison.timings) == (0, [])
    assert "Large mine 100 baseline 2,000 90% Small mine 400 0.250× 500 50%" in text
    assert "NO VERDICT" in text
    assert "1 case failed in the new run" in text


def test_a_wrong_result_is_a_regression_on_any_device(results):
    comparison = Comparison(results(device="A").row().read(), results(device="B").row("fail").read())
    assert comparison.exit_status == 1
    assert "different devices" in comparison.remarks[-1]


def test_an_interrupted_run_is_said_to_be(results, printed):
    comparison = Comparison(results().row().row(seq=1).read(), results().row().read(ended=False))
    assert "new run: run2.jsonl was interrupted" in printed(print_comparison, comparison)


def test_users_text_stays_text(hostile_runs, printed):
    verify, here, there = hostile_runs
    for old, new in ((verify, verify), (here, here), (here, there)):
        text = printed(print_comparison, Comparison(old, new), width=400)
        assert text.replace("\n", "").isprintable()
        assert "[red]x[/] :smile:" in text


@pytest.mark.parametrize("status", ["fail", "unsupported"])
def test_a_timed_case_that_stops_passing_is_a_regression_on_any_device(results, status):
    old, new = results("perf", "A").timing(100.0).read(), results("perf", "B").row(status).read()
    assert Comparison(old, new).exit_status == 1


@pytest.mark.parametrize(("supported", "exit_status"), [(1, 1), (2, 1), (3, 0)])
def test_a_sampled_grid_that_shrinks_is_a_regression(results, supported, exit_status):
    old = results().backend(supported=2).row().row(seq=1).read()
    new = results().backend(supported=supported).row().read()
    assert Comparison(old, new).exit_status == exit_status


def test_runs_by_two_methods_of_timing_are_refused_and_two_earlier_ones_are_not(results):
    earlier, again = (results("perf").timing(time, cache="cold", method=1).read() for time in (100, 200))
    today = results("perf").timing(200, cache="cold").read()
    assert Comparison(earlier, again).exit_status == 1
    for pair in ((earlier, today), (today, earlier)):
        with pytest.raises(UsageError, match=f"{earlier.name} was timed by an earlier method"):
            Comparison(*pair)


@pytest.mark.parametrize(
    ("freedom", "alpha", "printed"),
    [(4, 0.01, 3.747), (4, 0.0005, 8.610), (9, 0.001, 4.297), (18, 0.005, 2.878)],
)
def test_students_t_is_that_of_the_tables(freedom, alpha, printed):
    assert _critical_t(freedom, alpha) == pytest.approx(printed, abs=5e-4)
