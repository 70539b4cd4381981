import json
import subprocess
import sys
from importlib import resources

import msgspec
import pytest
from typer.testing import CliRunner

import rope_bench
from rope_bench._audit.running import planted_faults
from rope_bench._bindings.spec import parse_specs
from rope_bench._cases.selection import select
from rope_bench._cli.app import app
from rope_bench._results.reading import flat_rows, read_run
from rope_bench._results.records import CAUSES
from rope_bench._runs.request import Request
from rope_bench._runs.run import execute
from rope_bench._workers.messages import Result

KINDS = {
    *("32-bit offsets", "launch limits", "layout", "in-place hazards", "tile edges", "special paths"),
    *("pairing", "angle precision", "fast sine", "YaRN", "other scaling", "multi-axis", "positions"),
    *("backward", "stale state", "no validation"),
    *("alignment", "default stream", "pass-through", "grouped-query keys"),
}
pytestmark = pytest.mark.usefixtures("quick_start")


def test_the_catalogue_covers_every_kind_and_cause():
    faults = planted_faults()
    assert len(faults) >= 50
    assert {fault.kind for fault in faults} >= KINDS
    assert {fault.cause for fault in faults} == set(CAUSES) - {"unknown"}


def test_the_catalogue_loads_without_torch():
    code = (
        "import sys, rope_bench._audit.running as c; assert c.planted_faults() and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("base", ["tables", "angles", "scaling", "autograd", "triton", "opencl"])
def test_a_base_without_its_fault_passes(base, tmp_path):
    selection = select("verify", ["smoke"])
    request = Request(command="verify", specs=parse_specs([f"fault:{base}"]), selection=selection, jobs=1)
    execute(request, tmp_path / "run.jsonl")
    run = read_run(tmp_path / "run.jsonl")
    if base in ("triton", "opencl") and run.backends[0].unavailable:
        pytest.skip(run.backends[0].unavailable)
    assert set(flat_rows([run]).status) == {"pass"}


def test_each_opencl_fault_changes_one_place():
    pytest.importorskip("rope_backends.opencl")
    from rope_backends._faults.opencl import _EDITS

    source = (resources.files("rope_backends._faults") / "rope.cl").read_text()
    assert [source.count(right) for right, _ in _EDITS.values()] == [1] * len(_EDITS)


def test_an_audit_of_a_users_suite(tmp_path, monkeypatch):
    suite = tmp_path / "mine.toml"
    suite.write_text('[[grid]]\ndtype = ["float32", "bfloat16"]\nconjugate = true\n')
    faults = ["sine-flipped", "store-truncated", "sine-negated-in-place", "start-ignored", "triton-grid-axis"]
    arguments = ["audit", "-s", str(suite), "--device", "cpu", "--details", "--json", "audit.json", *faults]
    result = CliRunner().invoke(app, arguments, env={"COLUMNS": "160"})
    rows = {words[0]: words[1:] for line in result.stdout.splitlines() if (words := line.split())}
    assert rows["sine-flipped"] == ["caught", "direction", "direction", "caught"]
    assert rows["store-truncated"] == ["caught", "arithmetic-precision", "arithmetic-precision", "missed"]
    assert rows["sine-negated-in-place"] == ["caught", "input-modified", "input-modified", "missed"]
    assert rows["start-ignored"] == ["MISSED", "span", "missed"]
    assert rows["triton-grid-axis"] == ["not", "run", "unwritten"]
    assert "caught 3 of 4, 3 with the right cause; allclose would catch 1; 1 not run" in result.stdout
    answer = json.loads((tmp_path / "audit.json").read_text())
    assert [fault["status"] for fault in answer["faults"]] == [*["caught"] * 3, "missed", "not run"]
    assert result.exit_code == answer["exit_status"] == 1


def test_a_wrong_cause_fails_the_audit(monkeypatch):
    mislabelled = msgspec.structs.replace(planted_faults(["sine-flipped"])[0], cause="span")
    monkeypatch.setattr("rope_bench._audit.running.planted_faults", lambda _: [mislabelled])
    result = CliRunner().invoke(app, ["audit", "-s", "smoke", "--device", "cpu"])
    assert result.exit_code == 1 and "caught 1 of 1, 0 with the right cause" in result.stdout
    assert "wrong cause: sine-flipped: it was called direction, but is span" in result.stdout


def test_a_device_that_cannot_be_opened_again_leaves_a_fault_not_run(monkeypatch):
    def refuse(*_):
        raise rope_bench.Unavailable("the device is full")

    monkeypatch.setattr("rope_bench._audit.running._allclose_rejects", refuse)
    result = CliRunner().invoke(app, ["audit", "-s", "smoke", "--device", "cpu", "sine-flipped"])
    assert result.exit_code == 3 and "not run: sine-flipped: the device is full" in result.stdout


def test_without_allclose_nothing_is_said_of_it(monkeypatch):
    monkeypatch.delattr("rope_bench._audit.running._allclose_rejects")
    arguments = ["audit", "-s", "smoke", "--device", "cpu", "--no-allclose", "sine-flipped"]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0 and "caught 1 of 1" in result.stdout and "allclose" not in result.stdout


def test_a_fault_that_finds_no_memory_is_not_run_rather_than_missed(monkeypatch):
    monkeypatch.setattr("rope_bench._audit.running._timed", lambda *_: Result("unsupported", "no memory"))
    result = CliRunner().invoke(app, ["audit", "--no-allclose", "--device", "cpu", "tires-while-timed"])
    assert result.exit_code == 3 and "not run: tires-while-timed: no memory" in result.stdout


def test_a_mistyped_fault_is_refused():
    with pytest.raises(rope_bench.UsageError, match="did you mean 'sine-flipped'"):
        planted_faults(["sine-fliped"])
