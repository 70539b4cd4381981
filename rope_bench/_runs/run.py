"""A whole `verify` or `perf` run, from a request to a results file."""

import contextlib
import platform
import time
import warnings
from collections import deque
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from rope_bench._cases.case import case_id
from rope_bench._diagnosis.in_parent.checking import is_large
from rope_bench._diagnosis.in_parent.findings import findings
from rope_bench._errors import Unavailable, UnknownDevice, UsageError
from rope_bench._results.records import BackendRecord, EndRecord, NoteRecord, RunRecord
from rope_bench._results.writing import ResultsFile
from rope_bench._runs.request import Request
from rope_bench._runs.timing import time_tracks
from rope_bench._runs.track import Progress, Task, Track
from rope_bench._version import __version__
from rope_bench._workers.forkserver import ForkServer, fork_server
from rope_bench._workers.messages import Result
from rope_bench._workers.worker import Worker, waiting_threads

_CASES_PER_WORKER = 24


def execute(
    request: Request,
    path: Path,
    resume: bool = False,
    progress: Progress | None = None,
    server: ForkServer | None = None,
) -> None:
    """Whatever ends the run, the file keeps every finished row."""
    if path == Path("-"):
        raise UsageError(
            "--out takes a file, as results are read back; they cannot go to the standard output"
        )
    start, file = time.monotonic(), ResultsFile(path, _header(request), resume)
    tracks: list[Track] = []
    try:
        with fork_server(request.isolate, server) as server:
            try:
                _open(request, server, tracks)
                _refuse_unknown_names(request, tracks)
            except UsageError:
                if not file.earlier:
                    file.discard()
                raise
            if file.earlier:
                _refuse_other_kernels(path, file.earlier.backends, tracks)
                if file.earlier.end:
                    warnings.warn(f"{path} is already finished, so nothing ran now", stacklevel=1)
                    return
            _run(request, tracks, file, progress)
        stale = request.known_failures.stale(sharded=request.shard[1] > 1)
        file.write(*(NoteRecord(text=text) for text in stale))
        file.write(EndRecord(seconds=round(time.monotonic() - start, 1)))
    finally:
        for track in tracks:
            track.worker.close()
        file.close()


def _open(request: Request, server: ForkServer | None, tracks: list[Track]) -> None:
    """Side by side, as each imports and plans for a second or more. `tracks` gets all that must be closed."""
    # The oracle takes one thread a worker, so that no figure of `verify` depends on the machine's size.
    threads = 1 if request.command == "verify" and request.isolate else None
    if server is None:
        tracks += (Track(request, spec, server, threads) for spec in request.specs)
        return
    with waiting_threads(request.worker_count) as pool:
        opening = [pool.submit(Track, request, spec, server, threads) for spec in request.specs]
        tracks += (track.result() for track in opening if not track.exception())
        for track in opening:
            track.result()


def _run(request: Request, tracks: Sequence[Track], file: ResultsFile, progress: Progress | None) -> None:
    for track in tracks:
        track.begin(file, progress)
    if request.command == "perf":
        time_tracks(request, tracks)
    explained = {finding.backend for finding in file.earlier.findings} if file.earlier else set()
    for track in tracks:
        if request.command == "verify":
            _verify(track)
        track.conclude()
        if track.label not in explained:
            file.write(*findings(track))
        track.worker.close()


def _verify(track: Track) -> None:
    """One backend's cases, shared among several workers."""
    shared = deque(task for task in track.tasks if not is_large(task.planned.case))
    count = min(track.request.worker_count, 1 + len(shared) // _CASES_PER_WORKER)

    def help_out(worker: Worker) -> None:
        _drain(track, worker, shared)
        worker.close()

    with waiting_threads(count) as pool:
        try:
            helping = [pool.submit(help_out, track.worker.fresh()) for _ in range(count - 1)]
            _drain(track, track.worker, shared)
            for future in helping:
                future.result()
            # Large cases run alone, so that each has the device's whole memory.
            shared.extend(task for task in track.tasks if is_large(task.planned.case))
            if error := _drain(track, track.worker, shared):
                track.give_up_for(error)
        finally:
            shared.clear()


def _drain(track: Track, worker: Worker, tasks: deque[Task]) -> Unavailable | None:
    """Run tasks until none is left. If this worker cannot run, as on a full device, put the task back."""
    while not track.stopped:
        try:
            task = tasks.popleft()
        except IndexError:
            break
        start, (case, _, unsupported, _) = time.monotonic(), task.planned
        try:
            result = Result("unsupported", unsupported) if unsupported else track.checker.result(worker, case)
        except Unavailable as error:
            tasks.appendleft(task)
            return error
        track.record(task, result, time.monotonic() - start)
    return None


def _header(request: Request) -> RunRecord:
    return RunRecord(
        command=request.command,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        version=__version__,
        suites=request.selection.names,
        plan=request.plan_hash,
        shard=request.shard,
        environment=environment(),
        known_failures=request.known_failures.digest,
        unread=request.selection.unread,
    )


def environment() -> dict[str, str]:
    facts = {"system": f"{platform.system()} {platform.machine()}", "python": platform.python_version()}
    for library in ("torch", "triton", "pyopencl", "numpy"):
        with contextlib.suppress(PackageNotFoundError):
            facts[library] = version(library)
    return facts


def _refuse_other_kernels(path: Path, earlier: Sequence[BackendRecord], tracks: Sequence[Track]) -> None:
    records = {track.label: track.backend_record() for track in tracks}
    for old in earlier:
        name, new = old.backend, records.get(old.backend)
        if new and new.unavailable and not old.unavailable:
            raise UsageError(f"{path} cannot be resumed here, as {name} cannot run: {new.unavailable}")
        if not new or old.device != new.device:
            raise UsageError(f"{path}: {name} ran on another device, or on none, when this run was started")
        if old.source != new.source:
            raise UsageError(f"{name} has changed since {path} was started; begin a new run")
        if old.cases != new.cases:
            raise UsageError(f"{path}: {name} had other cases when this run was started; begin a new run")


def _refuse_unknown_names(request: Request, tracks: Sequence[Track]) -> None:
    """Of the device, or of a case."""
    if all(track.unavailable for track in tracks):
        if any(track.unknown_device for track in tracks):
            raise UnknownDevice(". ".join(dict.fromkeys(track.unavailable for track in tracks)))
    elif request.selection.ids:
        found = {case_id(planned.case) for track in tracks for planned in track.plan}
        if missing := sorted(request.selection.ids - found):
            raise UsageError(
                f"no case {missing[0]} in {', '.join(request.selection.names)}: give the -b, -s and --set "
                "that made it, or spell the case out, as a finding's command does"
            )
