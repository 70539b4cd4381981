import pytest

from rope_bench._reports.verdict import verdict_of


@pytest.mark.parametrize(
    ("statuses", "exit_status", "headline"),
    [
        (["pass", "pass"], 0, "PASSED: 2 of 2 cases passed"),
        (["pass", "unsupported"], 0, "PASSED: 1 of 1 case passed; 1 more skipped as unsupported"),
        (["pass", "xfail"], 0, "PASSED: 1 of 2 cases passed, 1 known failure"),
        (["pass", "fail"], 1, "FAILED: 1 of 2 cases failed"),
        (["error"], 1, "FAILED: 1 of 1 case failed (1 raised)"),
        (["crash", "fail"], 1, "FAILED: 2 of 2 cases failed (1 wrong, 1 crashed)"),
        (["timeout"], 1, "FAILED: 1 of 1 case failed (1 timed out)"),
        (["unsupported"], 3, "NOTHING RAN (1 case unsupported)"),
        ([], 3, "NOTHING RAN"),
    ],
)
def test_statuses(results, statuses, exit_status, headline):
    run = results().backend(named=False)
    for status in statuses:
        run.row(status)
    verdict = verdict_of([run.read()])
    assert (verdict.exit_status, verdict.headline) == (exit_status, headline)


@pytest.mark.parametrize(("named", "exit_status"), [(True, 3), (False, 0)])
def test_only_a_named_backend_must_run(results, named, exit_status):
    unavailable = results().row().backend("cuda", named=named, unavailable="no GPU")
    idle = results().row().backend("cuda", named=named, supported=0)
    out_of_memory = results().row().backend("cuda", named=named).row("unsupported", "cuda")
    for run in (unavailable, idle, out_of_memory):
        verdict = verdict_of([run.read()])
        assert verdict.exit_status == exit_status
        assert [problem.split()[0] for problem in verdict.problems] == ["cuda"] * named


def test_one_shard_may_hold_no_row(results):
    shard = results(shard=[2, 8]).backend(supported=3).read()
    assert verdict_of([shard], whole=False).exit_status == 0
    assert verdict_of([shard]).exit_status == 2
    assert verdict_of([results(shard=[2, 8]).backend(supported=0).read()], whole=False).exit_status == 3
    assert verdict_of([results(shard=[2, 8]).row().backend("other").read()], whole=False).exit_status == 0


def test_missing_and_repeated_shards(results):
    one, two, three = (results(shard=[index, 3]).row().read() for index in (1, 2, 3))
    assert verdict_of([three, one, two]).exit_status == 0
    missing, repeated = verdict_of([one, three]), verdict_of([one, two, two, three])
    assert (missing.exit_status, repeated.exit_status) == (2, 2)
    assert missing.problems == ["shard 2/3 is missing from the run of run1.jsonl"]
    assert repeated.problems[0].startswith("shard 2/3 is repeated")


def test_shards_of_different_plans_do_not_complete_each_other(results):
    shards = [results(shard=[index, 2], plan=f"plan {index}").row().read() for index in (1, 2)]
    assert "are shards of different runs" in verdict_of(shards).problems[-1]


def test_a_file_given_twice_is_not_two_runs(results):
    run = results().row().read()
    assert verdict_of([run, run]).exit_status == 2
    assert verdict_of([run, results().row().read()]).exit_status == 0


def test_shards_may_span_devices_and_a_plan_may_be_run_on_each(results):
    a1, a2, b1, b2 = (results(device=device, shard=[i, 2]).row().read() for device in "AB" for i in (1, 2))
    assert verdict_of([a1, b2]).exit_status == 0
    assert verdict_of([a1, b2, a2, b1]).exit_status == 0
    assert verdict_of([a1, b2, a2]).exit_status == 2


def test_a_backend_that_one_shard_lacked(results):
    with_it = results(shard=[1, 2]).row().backend("cuda", named=False).row("pass", "cuda")
    without = results(shard=[2, 2]).row().backend("cuda", named=False, unavailable="no GPU")
    verdict = verdict_of([with_it.read(), without.read()])
    assert verdict.exit_status == 3
    assert "cuda could not run in run2.jsonl" in verdict.problems[0]


@pytest.mark.parametrize(("status", "exit_status"), [("pass", 3), ("fail", 1)])
def test_an_unfinished_run_is_never_success(results, status, exit_status):
    interrupted = verdict_of([results().row(status).read(ended=False)])
    given_up = verdict_of([results().backend(planned=5).row(status).read()])
    assert (interrupted.exit_status, given_up.exit_status) == (exit_status, exit_status)
    assert "interrupted after 1 case" in interrupted.problems[0]
    assert given_up.problems == ["mine stopped early: 4 of its 5 cases did not run"]


@pytest.mark.parametrize("field", ["source", "library"])
def test_shards_of_two_versions_of_a_kernel_are_not_one_run(results, field):
    shards = [results(shard=[n, 2]).backend(**{field: f"version {n}"}).row(seq=n).read() for n in (1, 2)]
    verdict = verdict_of(shards)
    assert verdict.exit_status == 2 and "different versions of mine" in verdict.problems[0]


def test_shards_that_planned_other_cases_are_not_one_run(results):
    shards = [results(shard=[n, 2]).backend(cases=f"plan {n}").row(seq=n).read() for n in (1, 2)]
    assert "planned different cases" in verdict_of(shards).problems[0]
    excusing = [results(shard=[n, 2], known_failures=f"list {n}").row(seq=n).read() for n in (1, 2)]
    assert verdict_of(shards).exit_status == verdict_of(excusing).exit_status == 2


@pytest.mark.parametrize(
    ("passing", "exit_status"), [({}, 0), ({"seq": 0}, 3), ({"max_abs_error": 0}, 3), ({"excused": True}, 3)]
)
def test_known_failures_must_leave_a_pass_that_tells(results, passing, exit_status):
    run = results().row("xfail").row(**passing).row("pass", "other").read()
    assert verdict_of([run]).exit_status == exit_status


def test_a_kernel_with_known_failures_is_not_said_to_be_within_its_bound(results, summary):
    text = " ".join(summary(results().row("xfail").row(seq=1).read()).split())
    assert "Outside its known failures, its largest error is 1e-07 (float32)." in text
