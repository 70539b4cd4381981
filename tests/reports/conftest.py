"""A builder of synthetic results files."""

import io
import itertools
import json

import msgspec
import pytest
from rich.console import Console

from rope_bench._cases.case import AXES, Case, all_axes, case_id
from rope_bench._reports.merged import Merged
from rope_bench._reports.terminal import print_summary
from rope_bench._results.reading import read_run
from rope_bench._results.records import METHOD


class Results:
    """Records are added in order; a backend is described when its first row is."""

    def __init__(self, path, command="verify", device="Test CPU", **header):
        self.path, self.device = path, device
        self.header = {
            "record": "run",
            "format": 1,
            "command": command,
            "started": f"2026-01-01T00:00:00 {path.name}",
            "version": "0.1.0",
            "suites": ["standard"],
            "plan": "plan",
            "environment": {"python": "3.11.7"},
        } | header
        self.backends, self.records = {}, []

    def backend(self, name="mine", **fields):
        described = {"device": self.device, "arithmetic": "wide", "angles": "float32", "supported": 1}
        self.backends[name] = {"record": "backend", "backend": name, "named": True} | described | fields
        return self

    def row(self, status="pass", backend="mine", **fields):
        if backend not in self.backends:
            self.backend(backend)
        case = Case(**{axis: value for axis, value in fields.items() if axis in AXES})
        row = {"record": "row", "backend": backend, "device": self.backends[backend]["device"]}
        row |= {"case": case_id(case), "grid": "grid", "ordinal": len(self.records), "status": status}
        row |= {"reason": "", "interpreted": False} | all_axes(case)
        if status in ("pass", "fail"):
            row |= {"bound_ratio": 0.5 if status == "pass" else 40.0, "max_abs_error": 1e-7}
        if self.header["command"] == "perf":
            row |= {"cache": "model", "method": METHOD}
        self.records.append(row | fields)
        return self

    def timing(self, time_us, backend="mine", copy_us=90.0, **fields):
        timing = {"time_us": time_us, "copy_us": copy_us, "copy_ratio": copy_us / time_us, "host_us": 12.5}
        timing |= {"bytes": 200_000_000, "gbps": 200_000 / time_us, "timer": "cuda-graph"}
        timing |= {"samples_us": [time_us] * 10, "copy_samples_us": [copy_us] * 10}
        return self.row("pass", backend, **timing | fields)

    def finding(self, backend="mine", **fields):
        finding = {"record": "finding", "backend": backend, "status": "fail", "cause": "pairing", "count": 1}
        finding |= {"summary": "it pairs neighbours", "case": "f32-small", "command": "rope-bench verify"}
        self.records.append(finding | fields)
        return self

    def note(self, text, backend="mine"):
        self.records.append({"record": "note", "backend": backend, "text": text})
        return self

    def write(self, ended=True):
        end = [{"record": "end", "seconds": 1.5}] * ended
        lines = (self.header, *self.backends.values(), *self.records, *end)
        self.path.write_bytes(b"".join(msgspec.json.encode(line) + b"\n" for line in lines))
        return self.path

    def read(self, ended=True):
        return read_run(self.write(ended))


@pytest.fixture(scope="session")
def results_in():
    def builder(folder):
        numbers = itertools.count(1)
        return lambda *args, **header: Results(folder / f"run{next(numbers)}.jsonl", *args, **header)

    return builder


@pytest.fixture
def results(results_in, tmp_path):
    return results_in(tmp_path)


@pytest.fixture
def printed():
    def capture(show, *args, width=100, terminal=False, **options):
        console = Console(file=io.StringIO(), width=width, force_terminal=terminal, color_system=None)
        show(console, *args, **options)
        return console.file.getvalue()

    return capture


@pytest.fixture
def summary(printed):
    return lambda *runs, whole=True, **options: printed(print_summary, Merged(runs, whole=whole), **options)


@pytest.fixture
def hostile():
    """Text that each medium would act on."""
    return json.loads(
        r'"=1+1 [red]x[/] :smile: \u001b[2J\u0000\uffff</script><img src=x onerror=a()> $\\q$ a|b `c`"'
    )


@pytest.fixture
def hostile_runs(results, hostile):
    """That text in every field that a user can fill."""
    verify = results(device=hostile, suites=[hostile], environment={hostile: hostile})
    verify.backend(hostile, untested=[hostile], library=hostile).backend("off", unavailable=hostile)
    for status in ("fail", "error", "unsupported", "xfail"):
        verify.row(status, hostile, reason=hostile, grid=hostile, sections=hostile)
    for position in (1, 1024):
        verify.row("pass", hostile, grid="precision", source="angles", max_position=position)
    verify.finding(hostile, summary=hostile, condition=hostile, command=hostile, declaration=hostile)
    timed = [results("perf", hostile + mark).timing(100, hostile, grid=hostile) for mark in "AB"]
    timed = [run.timing(9, hostile, seq=1, bytes=1000).read() for run in timed]
    return [verify.note(hostile, hostile).read(), *timed]
