"""A kernel that keeps what it takes, found before the harness is the one that runs out."""

import contextlib
import gc
import itertools
import os
import resource
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

_FILES, _THREADS, _MAPPINGS = "open files", "threads", "memory mappings"
_MEMORY, _ADDRESSES = "memory", "address space"
_MOST_THREADS = max(1024, 16 * (os.cpu_count() or 1))
_MOST_MAPPINGS = Path("/proc/sys/vm/max_map_count")
_KEPT_BY_MALLOC = 2**31  # as the fork server sets it
_MOST_CACHES = 3  # so many leaps in memory may each be something that a right kernel builds once
_CACHES_SHARE = 0.8  # of all that is kept; with a fourth leap like them, they come to less
_SMALLEST_LEAK = 2**22  # bytes for each call


class Shortage(NamedTuple):
    reason: str
    leaked: bool  # if not, it came in a few leaps: a cache, what an allocator keeps, or a fast leak


class Gauge:
    """Watches one process from the time when its backend is open."""

    def __init__(self, pid: int) -> None:
        self._pid, self._limits = pid, _fixed_limits()
        self._first = self._held()
        self._highest = dict(self._first)
        self._leaps: dict[str, list[int]] = {what: [] for what in self._first}  # the largest rises

    def shortage(self) -> Shortage | None:
        """Whether the process has by now taken more of something than is left of it."""
        held = self._held()
        for what in held.keys() & self._first.keys():
            if (rise := held[what] - self._highest[what]) > 0:
                self._highest[what] = held[what]
                self._leaps[what] = sorted([*self._leaps[what], rise])[-_MOST_CACHES:]
        for what, left in self._left(held).items():
            if (taken := held[what] - self._first.get(what, held[what])) > left:
                in_bytes = what in (_MEMORY, _ADDRESSES)
                amount = f"{taken / 2**30:.1f} GiB of {what}" if in_bytes else f"{taken:,} {what}"
                steady = sum(self._leaps[what]) < _CACHES_SHARE * taken
                reason = f"it leaks: its calls so far have kept {amount}, and its process would soon run out"
                return Shortage(reason, steady or not in_bytes)
        return None

    def _left(self, held: dict[str, int]) -> dict[str, int]:
        left = {what: limit - held[what] for what, limit in self._limits.items() if what in held}
        if held.get(_MEMORY, 0) - self._first.get(_MEMORY, 0) > _KEPT_BY_MALLOC:
            left[_MEMORY] = psutil.virtual_memory().available
        return left

    def _held(self) -> dict[str, int]:
        held: dict[str, int] = {}
        with contextlib.suppress(psutil.Error, OSError):  # it has ended, or this system has no /proc
            memory = (process := psutil.Process(self._pid)).memory_info()
            held |= {_FILES: process.num_fds(), _THREADS: process.num_threads()}
            held |= {_MEMORY: memory.rss, _ADDRESSES: memory.vms}
            held[_MAPPINGS] = Path(f"/proc/{self._pid}/maps").read_bytes().count(b"\n")
        return held


def keeps_more_each_time(call: Callable[[], object]) -> bool:
    """In the kernel's process. A cache grows in the first of three equal calls, and a leak in each."""
    readings = []
    for _ in range(3):
        call()
        gc.collect()
        psutil.heap_trim()
        heap = psutil.heap_info()  # it counts what was never written to, which takes only address space
        readings.append(psutil.Process().memory_info().rss + heap.heap_used + heap.mmap_used)
    return all(later - earlier >= _SMALLEST_LEAK for earlier, later in itertools.pairwise(readings))


def _fixed_limits() -> dict[str, int]:
    limits = {_FILES: resource.getrlimit(resource.RLIMIT_NOFILE)[0], _THREADS: 2 * _MOST_THREADS}
    with contextlib.suppress(OSError):
        limits[_MAPPINGS] = int(_MOST_MAPPINGS.read_text())
    limits[_ADDRESSES] = resource.getrlimit(resource.RLIMIT_AS)[0]
    return {what: limit for what, limit in limits.items() if limit != resource.RLIM_INFINITY}
