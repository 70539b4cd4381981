"""A results file as it grows, one flushed line at a time."""

import contextlib
import fcntl
import json
import math
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from rope_bench._errors import UsageError
from rope_bench._results.reading import StoredRun, read_run
from rope_bench._results.records import XZ_MAGIC, Record, RunRecord

_HEADER_START = b'{"record":"run",'


class ResultsFile:
    """Never overwrites. `earlier` is what a resumed file already held."""

    def __init__(self, path: Path, header: RunRecord, resume: bool) -> None:
        self.path, self._lock = path, threading.Lock()
        self.earlier: StoredRun | None = None
        try:
            self._existed = path.exists()
            if self._existed and not path.is_file():
                raise UsageError(f"{path}: cannot be written (results need an ordinary file)")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab")
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            self._claim()
            if resume and _ends_in_its_header(path):
                self._file.truncate(0)
            if path.stat().st_size:
                self.earlier = _resumable(path, header, resume)
            else:
                self.write(header)
        except UsageError:
            self.close()
            raise

    def _claim(self) -> None:
        # Some network file systems have no locks.
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"{self.path} is being written by another run") from None

    def _unwritable(self, error: OSError) -> UsageError:
        return UsageError(f"{self.path}: cannot be written ({error.strerror})")

    def write(self, *records: Record | Mapping[str, Any]) -> None:
        lines = b"".join(_encoded(record) + b"\n" for record in records)
        with self._lock:
            try:
                self._file.write(lines)
                self._file.flush()
            except OSError as error:
                raise self._unwritable(error) from None

    def write_row(self, columns: Mapping[str, Any]) -> None:
        stored = {name: _stored(value) for name, value in columns.items() if value is not None}
        self.write({"record": "row"} | stored)

    def discard(self) -> None:
        """Leave the path as it was found, for a run that could not start."""
        self.path.write_bytes(b"") if self._existed else self.path.unlink()

    def close(self) -> None:
        # Every write was flushed, so an error here has been raised before.
        with self._lock, contextlib.suppress(OSError):
            self._file.close()


def _encoded(record: object) -> bytes:
    try:
        return msgspec.json.encode(record)
    except UnicodeEncodeError:  # a file name that is not UTF-8, in a label or a kernel's message
        return json.dumps(msgspec.to_builtins(record), ensure_ascii=False, separators=(",", ":")).encode(
            errors="replace"
        )


def _stored(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _ends_in_its_header(path: Path) -> bool:
    """Whether the file is the start of a run record and no more, so that nothing is lost with it."""
    with path.open("rb") as file:
        line = file.readline()
    alone = not line.endswith(b"\n") and line.count(b'"record"') < 2
    return alone and _HEADER_START.startswith(line[: len(_HEADER_START)])


def _resumable(path: Path, header: RunRecord, resume: bool) -> StoredRun:
    if not resume:
        raise UsageError(
            f"{path} already exists; choose another --out, remove it, or pass --resume to finish it"
        )
    with warnings.catch_warnings(action="ignore"):
        earlier = read_run(path)
    if (earlier.header.plan, earlier.header.shard) != (header.plan, header.shard):
        raise UsageError(
            f"{path} was started with other backends, suites or options; resume it with the same ones"
        )
    for label, digest in earlier.header.kernels.items():
        if header.kernels.get(label) != digest:
            raise UsageError(f"the file of {label} has changed since {path} was started; begin a new run")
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
