"""A kernel and a suite as ordinary parametrised tests. With no plugin, other test runs never load us."""

import atexit
import math
import time
import warnings
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any

import pandas as pd
import pytest

from rope_bench._bindings.spec import loading_kernel
from rope_bench._cases.case import case_id, element_count
from rope_bench._cases.planning import Planned
from rope_bench._cases.spelling import spelled_axes
from rope_bench._reports.verdict import has_telling_pass
from rope_bench._results.records import EXCUSED, FAILING
from rope_bench._runs.request import DEFAULT_TIMEOUT, AnyPath, request_for
from rope_bench._runs.track import Task, Track
from rope_bench._workers.forkserver import ForkServer

_UNMEASURED: dict[str, Any] = {"max_abs_error": math.nan, EXCUSED: False}


@cache
def _server() -> ForkServer:
    atexit.register((server := ForkServer()).close)
    return server


def as_tests(
    backend: object,
    suite: AnyPath = "standard",
    *,
    axes: Mapping[str, object] | None = None,
    device: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    isolate: bool = True,
    known_failures: AnyPath | None = None,
) -> Callable[..., None]:
    """A test function with one test for each case. Assign it to a name that starts with `test_`."""
    if loading_kernel.get():
        return lambda: None  # a worker is importing the test file for the kernel that it holds
    options: dict[str, Any] = {"device": device, "timeout": timeout, "isolate": isolate}
    options |= {"settings": spelled_axes(axes or {}), "known_failures": known_failures}
    request = request_for("verify", [backend], [suite], **options)
    track = Track(request, request.specs[0], _server() if isolate else None, 1 if isolate else None)
    # It starts again with the first test, so that collecting many kernels holds no device memory.
    track.worker.close()
    tests = _Tests(track)
    steps: dict[str, Planned | str] = {case_id(planned.case): planned for planned in tests.plan}
    if not steps:
        steps["no-case"] = track.unavailable or "supports no case of this suite"
    elif lacking := [f"supports no case of {layer}" for layer in track.backend_record().uncovered]:
        steps["incomplete"] = "; ".join(lacking)
    if request.selection.unread:
        steps["unread"] = "; ".join(request.selection.unread)

    @pytest.mark.parametrize("planned", list(steps.values()), ids=list(steps))
    def test(planned: Planned | str) -> None:
        if isinstance(planned, str):
            pytest.fail(f"{track.label}: {planned}", pytrace=False)
        tests.run(planned)

    return test


class _Tests:
    def __init__(self, track: Track) -> None:
        self._track = track
        self.plan = [planned for planned in track.plan if not planned.unsupported]
        if not any(element_count(planned.case) for planned in self.plan):
            self.plan = []  # empty tensors alone test nothing
        self._waiting = set(self.plan)
        self._rows: dict[Planned, Mapping[str, Any]] = {}

    def run(self, planned: Planned) -> None:
        track = self._track
        if track.stopped and planned not in self._rows:
            pytest.fail(f"not run: {track.label} was given up on, as {track.stopped}", pytrace=False)
        row = self._row(planned)
        tests_nothing = row["status"] in ("unsupported", "xfail") and not self._tests_something
        self._waiting.discard(planned)
        if not self._waiting:
            self._finish()
        if tests_nothing:
            why = "no case of it is tested, as each is unsupported or covered by a known failure"
            pytest.fail(f"{track.label}: {why}. This one: {row['reason']}", pytrace=False)
        if row["status"] == "unsupported":
            pytest.skip(row["reason"])
        if row["status"] == "xfail":
            pytest.xfail(row["reason"])
        if row["status"] != "pass":
            message = f"{row['cause']}: {row['reason']}\nin {planned.grid!r}; reproduce with\n"
            pytest.fail(message + track.command(planned.case), pytrace=False)

    def _row(self, planned: Planned) -> Mapping[str, Any]:
        if planned not in self._rows:
            track, start = self._track, time.monotonic()
            result = track.checker.result(track.worker, planned.case)
            row = track.row(Task(0, planned), result, time.monotonic() - start)
            self._rows[planned] = {**_UNMEASURED, **row}
        return self._rows[planned]

    @cached_property
    def _tests_something(self) -> bool:
        """Runs cases ahead until one tells, as this process may be given only those that do not."""
        for planned in (*self._rows, *self.plan):
            if self._row(planned)["status"] not in ("unsupported", "xfail"):
                rows = pd.DataFrame(list(self._rows.values()))
                if rows["status"].isin(FAILING).any() or has_telling_pass(rows):
                    return True
        return False

    def _finish(self) -> None:
        """Only a process that ran every case can tell that an entry no longer fails."""
        self._track.worker.close()
        for entry in self._track.request.known_failures.entries:
            # An entry that matches nothing may be another kernel's.
            if entry.ran and (note := entry.stale()):
                warnings.warn(note, stacklevel=1)
