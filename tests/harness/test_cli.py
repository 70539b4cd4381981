import contextlib
import os
import shlex
import subprocess
import sys
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path

import pytest

import rope_bench
from rope_bench._bindings import loading
from rope_bench._bindings.spec import Spec
from rope_bench._reports.saving import new_results_path


def test_help_imports_neither_torch_nor_pandas():
    words = [sys.executable, "-X", "importtime", "-m", "rope_bench", "verify", "--help"]
    ran = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "pandas"}


def test_the_parent_process_never_imports_torch(tmp_path):
    """It must outlive what a kernel does to its device, through a diagnosis, a timing and every export."""
    script = """
import sys
from rope_bench._cli.app import app

case = "-b torch -b fault:sine-flipped --case seq=2"
exports = "--csv a.csv --html a.html --markdown a.md --junit a.xml"
commands = f"verify {case} --out v", f"perf {case} --seconds 0.01 --out p {exports}", "compare p p"
statuses = [app(words.split(), standalone_mode=False) for words in commands]
print(statuses, "torch" in sys.modules)
"""
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert said.splitlines()[-1] == "[1, 1, 0] False"


def test_exit_statuses(cli, kernels, lengths):
    path, suite = kernels("none = rope_bench.kernel(when=lambda case: False)(right)"), lengths(3)
    assert cli("verify", "-b", f"{path}:right", "-s", suite).status == 0
    assert cli("verify", "-b", f"{path}:backwards_at_3", "-s", suite).status == 1
    assert cli("verify", "--no-such-flag").status == 2
    assert cli("verify", "-b", f"{path}:none", "-s", suite).status == 3
    assert cli("verify", "-b", "torch", "-b", f"{path}:none", "-s", suite).status == 3
    assert cli("verify", "-b", "torch", "-b", "cuda", "--device", "cpu", "-s", suite).status == 3


@pytest.mark.parametrize("label", ["", "[red]it's $x[/red]="])
def test_a_finding_with_an_awkward_path_can_be_pasted(cli, kernels, label):
    path = kernels(name='a=b [bold] it\'s "$HOME"/my kernel.PY')
    first = cli("verify", "-b", f"{label}{path}:backwards_at_3", "--case", "seq=3", "--out", "first.jsonl")
    name = label[:-1] or "my kernel.PY:backwards_at_3"
    assert name in first.out and list(rope_bench.load_results("first.jsonl").backend) == [name]
    (line,) = (line for line in first.out.splitlines() if "rope-bench verify" in line)
    assert cli(*shlex.split(line)[1:], "--out", "again.jsonl").status == 1
    assert list(rope_bench.load_results("again.jsonl").cause) == ["direction"]


def test_runs_that_start_together_get_a_file_each_and_leave_no_empty_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with new_results_path("verify", (1, 1)) as first, new_results_path("verify", (1, 1)) as second:
        assert first != second
        first.write_text("rows")
    assert list(Path("results").iterdir()) == [first]


def test_backends_proves_each_by_running_it(cli, kernels):
    ran = cli("backends", "-b", "torch", "-b", f"{kernels('def rope(x, cos, sin): return x')}:rope")
    assert ran.status == 3 and "runs on" in ran.out and "a first case ends in fail" in ran.out


def test_suites_shows_the_grids_of_a_file(cli, lengths):
    ran = cli("suites", lengths(3))
    assert ran.status == 0 and "3 cases" in ran.out and "seq = 1, 2, 3" in ran.out


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("import absent_library", "absent_library is not installed: pip install absent_library"),
        ("import their_plugin.absent", "installed without its module their_plugin.absent: reinstall it"),
    ],
)
def test_a_missing_package_says_what_to_install(tmp_path, monkeypatch, source, advice):
    (tmp_path / "their_plugin.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    entry = EntryPoint("theirs", "their_plugin:rope", "rope_bench.backends")
    monkeypatch.setattr(loading, "registered", lambda: EntryPoints([entry]))
    with pytest.raises(rope_bench.Unavailable, match=advice):
        loading.load_backend(Spec("theirs", "theirs"))


def test_another_package_registers_a_backend(command, kernels, tmp_path):
    kernels("def loud(x, cos, sin):\n    print('called')\n    return right(x, cos, sin)", "theirs.py")
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[rope_bench.backends]\ntheirs = theirs:loud\n")
    ran = command("verify", "-b", "theirs", "--case", "seq=2", "--no-isolate")
    assert ran.returncode == 0 and "PASSED: 1 of 1" in ran.stdout
    assert "called" in ran.stdout, "without isolation a kernel's prints show"


@pytest.mark.parametrize(("name", "status"), [("right", 0), ("backwards_at_3", 1), ("absent", 2)])
def test_a_closed_pipe_costs_neither_the_exit_status_nor_the_exports(cli, kernels, name, status):
    reading, writing = os.pipe()
    os.close(reading)
    with (
        os.fdopen(writing, "w") as out,
        os.fdopen(os.dup(writing), "w") as err,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        ran = cli("verify", "-b", f"{kernels()}:{name}", "--case", "seq=3", "--junit", "rope.xml")
    assert ran.status == status and Path("rope.xml").exists() == (status < 2)


def test_listings_spell_out_control_characters(cli, tmp_path):
    (tmp_path / "s.toml").write_text('description = "\\u001b[31mred\\u0000\\u001b[2J"\n[[grid]]\nseq = 1')
    assert r"  red\x00\x1b[2J 1 case" in cli("suites", "s.toml").out
