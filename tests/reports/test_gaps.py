"""What was not tested, in plain words."""

from rope_bench._cases.case import Case
from rope_bench._cases.coverage import not_among
from rope_bench._cases.suite import load_suite
from rope_bench._reports.gaps import gaps_of
from rope_bench._reports.merged import Merged
from rope_bench._reports.overview import not_tested_table

STANDARD = "the corner cases and vast sizes of `-s standard`"


def phrases(*runs):
    (kernel,) = Merged([run.read() for run in runs]).kernels
    return [str(gap) for gap in gaps_of(kernel.records)]


def test_the_gravest_gaps_come_first(results):
    stored = {
        "not declared": ["cache store", "norm", "slots past 2^16", "autocast and TF32", "boundary positions"],
        "needs a GPU": ["dependent launch", "graph replay", "busy stream", "stream order"],
        "left out of this run": ["yarn scaling", "float16", "bfloat16"],
        "as it declares": ["assumes dense-tables", "assumes news"],
    }
    assert phrases(results().backend(not_tested=stored, file="a.py", never_ran=[4, 9, 10, 11])) == [
        "lines 4 and 9 to 11 of a.py: no case reached this code",
        "cos and sin tables that are not contiguous (`assumes dense-tables`): "
        "the kernel declares no support for",
        "`assumes news`: the kernel declares no support for",
        "bfloat16 and float16 inputs: not in this run",
        "YaRN scaling: not in this run",
        "CUDA graphs, streams and overlapping launches: needs a GPU",
        "fusing with a norm and a KV-cache write: not offered by the kernel",
        "corner cases that need other parameters: not offered by the kernel",
    ]


def test_a_corner_of_a_feature_is_not_called_the_whole(results):
    run = results().backend(not_tested={"declined by the backend": ["slots past 2^16", "my grid"]})
    assert phrases(run) == [
        "some corner cases of the KV cache: turned down by the kernel",
        'the cases named "my grid": turned down by the kernel',
    ]


def test_every_feature_and_hazard_has_plain_words(results):
    names = {grid.name for grid in load_suite("full").grids} - {"general", "wider cross"}
    for case in (Case(), Case(dtype="float16", pairing="adjacent", inplace=True)):
        names.update(not_among([case], ["standard"])["left out of this run"])
    (record,) = results().backend().read().backends
    for name in names:
        record.not_tested = {"needs a GPU": [name]}
        (gap,) = gaps_of([record])
        assert '"' not in gap.what


def test_a_file_that_does_not_say_is_judged_by_its_rows(results):
    run = results(suites=["smoke"]).row(dtype="float32").row(dtype="bfloat16")
    assert phrases(run.row("unsupported", dtype="float16"))[:2] == [
        "corner cases and very large sizes: only in `verify -s standard`",
        "float16 and float64 inputs: not in this run",
    ]


def test_what_another_run_on_the_device_had_is_no_gap(results):
    stored = {"in another suite": ["the vast sizes of `-s limits`"], "needs a GPU": ["graph replay"]}
    verify = results().backend(not_tested=stored, file="a.py", never_ran=[7])
    perf = results("perf").backend(
        not_tested={
            "in another suite": [STANDARD],
            "left out of this run": ["float16"],
            "not declared": ["backward"],
        }
    )
    assert phrases(verify.row(), perf.timing(100)) == [
        "very large sizes: only in `verify -s standard`",
        "line 7 of a.py: no case reached this code",
        "CUDA graphs: needs a GPU",
    ]


def test_gaps_that_all_kernels_share_are_said_once(results):
    run = results().backend("a", not_tested={"needs a GPU": ["graph replay"]})
    for name in "bc":
        run.backend(name, not_tested={"needs a GPU": ["graph replay"], "not declared": ["in place", "fp8"]})
    groups = not_tested_table(Merged([run.read()])).groups
    assert [(heading, [cell.text for row in rows for cell in row]) for heading, rows in groups] == [
        ("every kernel", ["needs a GPU", "CUDA graphs"]),
        ("b, c", ["not offered by the kernel", "working in place; fusing with an fp8 cast"]),
    ]
