"""Output paths, checked before a run spends its time."""

import contextlib
import os.path
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import count
from pathlib import Path

from rope_bench._errors import UsageError
from rope_bench._results.records import XZ_MAGIC


@contextlib.contextmanager
def new_results_path(command: str, shard: tuple[int, int]) -> Iterator[Path]:
    """The name is held by an empty file, as another run may start in the same second."""
    part = f"-{shard[0]}of{shard[1]}" if shard[1] > 1 else ""
    stem = f"run-{datetime.now():%Y%m%d-%H%M%S}-{command}{part}"
    paths = (Path("results", f"{stem}{f'-{n}' if n > 1 else ''}.jsonl") for n in count(1))
    path = next(filter(_created, paths))
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            if not path.stat().st_size:
                path.unlink()


def _created(path: Path) -> bool:
    try:
        path.parent.mkdir(exist_ok=True)
        path.touch(exist_ok=False)
    except OSError as error:
        if os.path.lexists(path):
            return False
        raise UsageError(f"{path}: cannot be written ({error.strerror})") from None
    return True


def refuse_bad_exports(kept: Sequence[Path], exports: Sequence[Path | None]) -> None:
    """An export may replace an older export, but never stored results, nor a file in `kept`."""
    # Unlike Path.resolve, realpath leaves a loop of links for the write to report.
    taken = set(map(os.path.realpath, kept))
    for path in filter(None, exports):
        if (real := os.path.realpath(path)) in taken:
            raise UsageError(f"{path} is named twice; each output needs a file of its own")
        taken.add(real)
        try:
            _refuse_unwritable(path)
        except OSError as error:
            raise UsageError(f"{path}: cannot be written ({error.strerror})") from None


def _refuse_unwritable(path: Path) -> None:
    if path.is_file():
        with path.open("r+b") as file:
            if b'{"record"' in (start := file.read(16)) or start.startswith(XZ_MAGIC):
                raise UsageError(f"{path} holds stored results, which an export would overwrite")
    elif path.is_dir() or not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
        path.unlink()
