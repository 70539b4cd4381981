"""One backend's cases, shared among several workers."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from rope_bench._diagnosis.in_parent.checking import Checker, is_large
from rope_bench._errors import Unavailable
from rope_bench._runs.track import Task, Track
from rope_bench._workers.messages import Result
from rope_bench._workers.worker import Worker

_CASES_PER_WORKER = 24


def verify_track(track: Track) -> None:
    checker = Checker()
    shared = deque(task for task in track.tasks if not is_large(task.planned.case))
    count = min(track.request.worker_count, 1 + len(shared) // _CASES_PER_WORKER)
    helpers = [track.worker.fresh() for _ in range(count - 1)]
    pool = ThreadPoolExecutor(max(1, len(helpers)))
    try:
        helping = [pool.submit(_help, track, checker, helper, shared) for helper in helpers]
        _drain(track, checker, track.worker, shared)
        for future in helping:
            future.result()
        # Large cases run alone, so that each has the device's whole memory.
        shared.extend(task for task in track.tasks if is_large(task.planned.case))
        if error := _drain(track, checker, track.worker, shared):
            track.give_up_for(error)
    finally:
        shared.clear()
        # On Ctrl-C the helpers end when their workers are killed, which waiting here would put off.
        pool.shutdown(wait=False)


def _help(track: Track, checker: Checker, worker: Worker, tasks: deque[Task]) -> None:
    _drain(track, checker, worker, tasks)
    worker.close()


def _drain(track: Track, checker: Checker, worker: Worker, tasks: deque[Task]) -> Unavailable | None:
    """Run tasks until none is left. If this worker cannot run, as on a full device, put the task back."""
    while not track.stopped:
        try:
            task = tasks.popleft()
        except IndexError:
            break
        start, (case, _, unsupported, _) = time.monotonic(), task.planned
        try:
            result = Result("unsupported", unsupported) if unsupported else checker.result(worker, case)
        except Unavailable as error:
            tasks.appendleft(task)
            return error
        track.record(task, result, time.monotonic() - start)
    return None
