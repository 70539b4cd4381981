"""Output paths, checked before a run spends its time."""

from collections.abc import Sequence
from datetime import datetime
from itertools import count
from pathlib import Path

from rope_bench._errors import UsageError


def new_results_path(command: str, shard: tuple[int, int]) -> Path:
    part = f"-{shard[0]}of{shard[1]}" if shard[1] > 1 else ""
    stem = f"run-{datetime.now():%Y%m%d-%H%M%S}-{command}{part}"
    paths = (Path("results", f"{stem}{f'-{n}' if n > 1 else ''}.jsonl") for n in count(1))
    return next(path for path in paths if not path.exists())


def refuse_bad_exports(results: Sequence[Path], exports: Sequence[Path | None]) -> None:
    """An export may replace an older export, but never stored results."""
    taken = {path.resolve() for path in results}
    for path in filter(None, exports):
        if path.resolve() in taken:
            raise UsageError(f"{path} is named twice; each output needs a file of its own")
        taken.add(path.resolve())
        try:
            _refuse_unwritable(path)
        except OSError as error:
            raise UsageError(f"{path}: cannot be written ({error.strerror})") from None


def _refuse_unwritable(path: Path) -> None:
    if path.is_file():
        with path.open("r+b") as file:
            if b'{"record"' in file.read(16):
                raise UsageError(f"{path} holds stored results, which an export would overwrite")
    elif path.is_dir() or not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
        path.unlink()
