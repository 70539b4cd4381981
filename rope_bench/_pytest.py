"""A kernel and a suite as ordinary parametrised tests. With no plugin, other test runs never load us."""

import atexit
from collections.abc import Callable, Mapping
from functools import cache
from os import PathLike
from pathlib import Path

import pytest

from rope_bench._cases.case import all_axes, case_id
from rope_bench._cases.planning import Planned
from rope_bench._cases.spelling import spelled_axes
from rope_bench._plugin.spec import parse_specs
from rope_bench._runs.checking import Checker
from rope_bench._runs.findings import command
from rope_bench._runs.known_failures import KnownFailures
from rope_bench._runs.request import DEFAULT_TIMEOUT, Request, select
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
) -> Callable[..., None]:
    """A test function with one test for each case. Assign it to a name that starts with `test_`."""
    request = Request(
        command="verify",
        specs=parse_specs([backend], isolate),
        selection=select("verify", [suite], settings=spelled_axes(axes or {})),
        device=device,
        timeout=timeout,
        isolate=isolate,
        known_failures=KnownFailures.load(Path(known_failures) if known_failures else None),
    )
    track, checker = (
        Track(request, request.specs[0], _server() if isolate else None, 1 if isolate else None),
        Checker(),
    )
    # It starts again with the first test, so that collecting many kernels holds no device memory.
    track.worker.close()
    plan = [planned for planned in track.plan if not planned.unsupported]

    @pytest.mark.parametrize("planned", plan or [None], ids=[case_id(p.case) for p in plan] or ["no-case"])
    def test(planned: Planned | None) -> None:
        if planned is None:
            pytest.fail(
                f"{track.spec.label}: {track.unavailable or 'supports no case of this suite'}", pytrace=False
            )
        result = checker.result(track.worker, planned.case)
        row = {"backend": track.spec.label, "case": case_id(planned.case), "grid": planned.grid}
        judged = request.known_failures.applied(row | all_axes(planned.case) | vars(result))
        if result.status == "unsupported":
            pytest.skip(result.reason)
        if judged["status"] == "xfail":
            pytest.xfail(judged["reason"])
        if result.status != "pass":
            message = f"{result.cause}: {result.reason}\nin {planned.grid!r}; reproduce with\n"
            pytest.fail(message + command(track, planned.case), pytrace=False)

    return test
