"""A kernel that keeps what it takes, found before the harness is the one that runs out."""

import contextlib
import os
import resource
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

_FILES, _THREADS, _MAPPINGS = "open files", "threads", "memory mappings"
_MEMORY, _ADDRESSES = "memory", "address space"
_MOST_THREADS = max(1024, 16 * (os.cpu_count() or 1))
_MOST_MAPPINGS = Path("/proc/sys/vm/max_map_count")
_KEPT_BY_MALLOC = 2**31  # as the fork server sets it
_FEWEST_RISES = 4


class Shortage(NamedTuple):
    reason: str
    leaked: bool  # if not, it may be only what an allocator keeps after a large case


class Gauge:
    """Watches one process from the time when its backend is open."""

    def __init__(self, pid: int) -> None:
        self._pid, self._limits = pid, _fixed_limits()
        self._first = self._held()
        self._highest, self._rises, self._readings = dict(self._first), Counter[str](), 0

    def shortage(self) -> Shortage | None:
        """Whether the process has by now taken more of something than is left of it."""
        held, self._readings = self._held(), self._readings + 1
        for what in held.keys() & self._first.keys():
            self._rises[what] += held[what] > self._highest[what]
            self._highest[what] = max(held[what], self._highest[what])
        for what, left in self._left(held).items():
            if (taken := held[what] - self._first.get(what, held[what])) > left:
                in_bytes = what in (_MEMORY, _ADDRESSES)
                amount = f"{taken / 2**30:.1f} GiB of {what}" if in_bytes else f"{taken:,} {what}"
                steady = self._rises[what] >= max(_FEWEST_RISES, self._readings / 2)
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


def _fixed_limits() -> dict[str, int]:
    limits = {_FILES: resource.getrlimit(resource.RLIMIT_NOFILE)[0], _THREADS: 2 * _MOST_THREADS}
    with contextlib.suppress(OSError):
        limits[_MAPPINGS] = int(_MOST_MAPPINGS.read_text())
    limits[_ADDRESSES] = resource.getrlimit(resource.RLIMIT_AS)[0]
    return {what: limit for what, limit in limits.items() if limit != resource.RLIM_INFINITY}
