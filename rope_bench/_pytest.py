"""A kernel and a suite as ordinary parametrised tests. With no plugin, other test runs never load us."""

import atexit
import time
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import pytest

from rope_bench._bindings.spec import loading_kernel, parse_specs
from rope_bench._cases.case import all_axes, case_id, element_count
from rope_bench._cases.planning import Planned
from rope_bench._cases.selection import select
from rope_bench._cases.spelling import spelled_axes
from rope_bench._runs.checking import Checker
from rope_bench._runs.findings import command
from rope_bench._runs.known_failures import KnownFailures
from rope_bench._runs.losses import Losses
from rope_bench._runs.request import DEFAULT_TIMEOUT, Request
from rope_bench._runs.track import Track
from rope_bench._workers.forkserver import ForkServer


@cache
def _server() -> ForkServer:
    atexit.register((server := ForkServer()).close)
    return server


def as_tests(
    backend: object,
    suite: str | PathLike[str] = "standard",
    *,
    axes: Mapping[str, object] | None = None,
    device: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    isolate: bool = True,
    known_failures: str | PathLike[str] | None = None,
    strict: bool = False,
) -> Callable[..., None]:
    """A test function with one test for each case. Assign it to a name that starts with `test_`."""
    if loading_kernel.get():
        return lambda: None  # a worker is importing the test file for the kernel that it holds
    request = Request(
        command="verify",
        specs=parse_specs([backend], isolate),
        selection=select("verify", [suite], settings=spelled_axes(axes or {})),
        device=device,
        timeout=timeout,
        isolate=isolate,
        strict=strict,
        known_failures=KnownFailures.load(Path(known_failures) if known_failures else None),
    )
    for sentence in request.selection.unread:
        warnings.warn(sentence, stacklevel=2)
    track = Track(request, request.specs[0], _server() if isolate else None, 1 if isolate else None)
    # It starts again with the first test, so that collecting many kernels holds no device memory.
    track.worker.close()
    tests = _Tests(track)
    ids = [case_id(planned.case) for planned in tests.plan]

    @pytest.mark.parametrize("planned", tests.plan or [None], ids=ids or ["no-case"])
    def test(planned: Planned | None) -> None:
        if planned is None:
            why = track.unavailable or "supports no case of this suite"
            pytest.fail(f"{track.spec.label}: {why}", pytrace=False)
        tests.run(planned)

    return test


class _Tests:
    def __init__(self, track: Track) -> None:
        self._track, self._checker, self._losses = track, Checker(track.request.strict), Losses()
        self.plan = [planned for planned in track.plan if not planned.unsupported]
        if not any(element_count(planned.case) for planned in self.plan):
            self.plan = []  # empty tensors alone test nothing
        self._waiting = set(self.plan)

    def run(self, planned: Planned) -> None:
        track = self._track
        if track.stopped:
            pytest.fail(f"not run: {track.spec.label} was given up on, as {track.stopped}", pytrace=False)
        start = time.monotonic()
        result = self._checker.result(track.worker, planned.case)
        row = track.request.known_failures.applied(self._row(planned) | vars(result))
        track.stopped = self._losses.add(row["status"], time.monotonic() - start)
        self._waiting.discard(planned)
        if not self._waiting:
            self._finish()
        if result.status == "unsupported":
            pytest.skip(result.reason)
        if row["status"] == "xfail":
            pytest.xfail(row["reason"])
        if result.status != "pass":
            message = f"{result.cause}: {result.reason}\nin {planned.grid!r}; reproduce with\n"
            pytest.fail(message + command(track, planned.case), pytrace=False)

    def _row(self, planned: Planned) -> dict[str, Any]:
        names = {"backend": self._track.spec.label, "case": case_id(planned.case), "grid": planned.grid}
        return names | all_axes(planned.case)

    def _finish(self) -> None:
        """Only a process that ran every case can tell that an entry no longer fails."""
        self._track.worker.close()
        for entry in self._track.request.known_failures.entries:
            # An entry that matches nothing may be another kernel's.
            if entry.ran and (note := entry.stale()):
                warnings.warn(note, stacklevel=1)
