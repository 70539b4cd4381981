"""What the README shows, and what earlier releases stored, must keep holding."""

import math
import re
import shlex
from pathlib import Path

import rope_bench
from rope_bench._cases.suite import load_suite
from rope_bench._results.reading import read_run

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"


def test_the_readme_example_prints_what_the_readme_shows(command, tmp_path):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (tmp_path / "my_kernel.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    typed, shown = re.search(r"\$ rope-bench ([^\n]*)\n(.*?)```", readme, re.DOTALL).groups()
    done = command(*shlex.split(typed))
    # Lines wrap with the terminal's width, and "..." stands for what is left out.
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in shown.split("...\n"))
    assert done.returncode == 1 and re.fullmatch(pattern, " ".join(done.stdout.split()))
    assert "never writes" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_manuals_finding_is_what_verify_prints(command):
    page = (ROOT / "docs" / "verify.md").read_text(encoding="utf-8")
    typed, shown = re.search(r"\$ rope-bench ([^\n]*)\n\.\.\.\n(.*?)\.\.\.\n", page, re.DOTALL).groups()
    assert " ".join(shown.split()) in " ".join(command(*shlex.split(typed)).stdout.split())


def test_a_verify_run_of_format_1_opens_whole():
    run = read_run(FIXTURES / "format-1-verify.jsonl")
    assert run.rows.status.value_counts().to_dict() == {"fail": 3}
    assert (
        run.rows.case[0] == "bf16-b1s3h4d128r64-half-table-266513e607"
        and run.rows.bound_ratio.max() == math.inf
    )
    assert [bool(backend.unavailable) for backend in run.backends] == [False, True]
    assert [(finding.cause, finding.count) for finding in run.findings] == [("unwritten", 3)]
    assert len(run.notes) == 1 and run.end is not None


def test_a_perf_run_of_format_1_opens_whole():
    rows = rope_bench.load_results(FIXTURES / "format-1-perf.jsonl")
    assert rows.status.tolist() == ["pass", "unsupported"]
    assert (rows.bytes[0], rows.time_us[0]) == (139264, 289.54955)
    assert len(read_run(FIXTURES / "format-1-perf.jsonl").rows.samples_us[0]) >= 12


def test_a_suite_of_format_1_opens_whole(tmp_path):
    options = "sample = 2\ndistinct_axes = true\ncompiled = true\neach = 'seq'\nprefer = { inplace = true }"
    (path := tmp_path / "suite.toml").write_text(f"[[grid]]\nseq = [1, 2]\nk_heads = 1.0\n{options}")
    [grid] = load_suite(str(path)).grids
    assert (grid.axes, grid.size, grid.prefer) == ({"seq": (1, 2), "k_heads": (1,)}, 2, {"inplace": True})
    assert type(grid.axes["k_heads"][0]) is int
