"""A results file as it grows, one line at a time."""

import contextlib
import json
import math
import os.path
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from rope_bench._errors import UsageError, writing_to
from rope_bench._results.reading import StoredRun, read_run
from rope_bench._results.records import XZ_MAGIC, Record, RunRecord


class ResultsFile:
    """Never overwrites. `earlier` is what a resumed file already held."""

    def __init__(self, path: Path, header: RunRecord, resume: bool) -> None:
        self.path, self._lock = path, threading.Lock()
        self.earlier: StoredRun | None = None
        with contextlib.ExitStack() as held, writing_to(path):
            self._existed = path.exists()
            if self._existed and not path.is_file():
                raise UsageError(f"{path}: cannot be written (results need an ordinary file)")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._claim(held)
            self._file = held.enter_context(path.open("ab", buffering=0))
            if path.stat().st_size:
                self.earlier = _resumable(path, header, resume)
            else:
                self.write(header)
            self._held = held.pop_all()

    def _claim(self, held: contextlib.ExitStack) -> None:
        lock = Path(f"{os.path.realpath(self.path)}.lock")
        if lock.exists() and lock.stat().st_size:
            raise UsageError(f"{lock} is in the way of the lock on {self.path}; choose another --out")
        try:
            held.enter_context(FileLock(lock, timeout=0))
        except Timeout:
            raise UsageError(f"{self.path} is being written by another run") from None
        held.callback(lock.unlink, missing_ok=True)

    def write(self, *records: Record | Mapping[str, Any]) -> None:
        lines = b"".join(_encoded(record) + b"\n" for record in records)
        with self._lock, writing_to(self.path):
            while lines:
                lines = lines[self._file.write(lines) :]

    def write_row(self, columns: Mapping[str, Any]) -> None:
        stored = {name: _stored(value) for name, value in columns.items() if value is not None}
        self.write({"record": "row"} | stored)

    def discard(self) -> None:
        """Leave the path as it was found, for a run that could not start."""
        if self._existed:
            self.path.write_bytes(b"")
        else:
            self.path.unlink()

    def close(self) -> None:
        with self._lock:
            self._held.close()


def _encoded(record: object) -> bytes:
    text = json.dumps(msgspec.to_builtins(record), ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="replace")  # a label or a kernel's message may quote a name that is not UTF-8


def _stored(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_stored, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _resumable(path: Path, header: RunRecord, resume: bool) -> StoredRun:
    if not resume:
        raise UsageError(
            f"{path} already exists; choose another --out, remove it, or pass --resume to finish it"
        )
    with warnings.catch_warnings(action="ignore"):
        earlier = read_run(path)
    was, now = ({"rope-bench": run.version} | run.environment for run in (earlier.header, header))
    for name in was:
        if was[name] != now.get(name):
            raise UsageError(
                f"{path} was started with {name} {was[name]}, and this is {now.get(name)}; begin a new run"
            )
    if (earlier.header.plan, earlier.header.shard) != (header.plan, header.shard):
        raise UsageError(
            f"{path} was started with other backends, suites or options; resume it with the same ones"
        )
    if earlier.header.known_failures != header.known_failures:
        raise UsageError(f"{path} was started with other known failures; resume it with the same ones")
    content = path.read_bytes()
    if content.startswith(XZ_MAGIC):
        raise UsageError(f"{path} is compressed; unpack it to resume it")
    whole = content.rfind(b"\n") + 1
    with path.open("r+b") as file:
        try:
            msgspec.json.decode(content[whole:])
        except msgspec.DecodeError:
            file.truncate(whole)  # a line that was cut off; its case runs again
        else:
            file.seek(0, 2)
            file.write(b"\n")
    return earlier
