"""Where an output may go, and how it gets there whole. This loads before a run, so it needs no pandas."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TextIO

from rope_bench._errors import UsageError, writing_to

# How each kind of export starts.
_STARTS = {
    "csv": rb"backend,device,case,grid,ordinal,status,",
    "html": rb"(?s)\s*<!doctype html>.*<title>rope-bench ",
    "json": rb'\{\s*"rope_bench": ?"[^"]*",\s*"exit_status":',
    "markdown": rb"## rope-bench [A-Z]{2}",
    "junit": rb'<\?xml [^>]*>\s*<testsuites name="rope-bench"',
}
STANDARD_OUTPUT = Path("-")


class NamedTwice(UsageError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is named twice; each output needs a file of its own")
        self.path = path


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
    with writing_to(path):
        path.parent.mkdir(exist_ok=True)
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
    return True


def refuse_bad_exports(kept: Sequence[Path], exports: Mapping[str, Path | None]) -> None:
    """An export may replace an older one of its kind, but no file in `kept`, not even an empty one."""
    # Unlike Path.resolve, realpath leaves a loop of links for the write to report.
    taken = set(map(os.path.realpath, kept))
    for kind, path in exports.items():
        if path is None or (kind, path) == ("json", STANDARD_OUTPUT):
            continue
        if path == STANDARD_OUTPUT:
            raise UsageError(f"--{kind} takes a file; for the standard output, give /dev/stdout")
        if (real := os.path.realpath(path)) in taken:
            raise NamedTwice(path)
        taken.add(real)
        refuse_bad_place(kind, path)


def refuse_bad_place(kind: str, path: Path) -> None:
    """Raise what `saved` would, before a run spends its time."""
    with writing_to(path):
        if not _is_stream(kind, path):
            _refuse_another_kind(kind, path)
            with _draft(path) as draft:
                draft.touch()


@contextlib.contextmanager
def saved(kind: str, path: Path) -> Iterator[TextIO]:
    """A file that takes the place of `path` once it is whole."""
    with writing_to(path):
        if _is_stream(kind, path):
            # Opened anew, a file that holds our output would be overwritten by what we print next.
            place = os.dup(descriptor) if (descriptor := _own_output(path)) else path
            with open(place, "a", encoding="utf-8", newline="") as file:  # noqa: PTH123
                if kind == "markdown" and path.is_file():
                    file.write("\n\n")
                yield file
            return
        with _draft(path) as draft:
            with draft.open("x", encoding="utf-8", newline="") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _refuse_another_kind(kind, path)
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(os.path.realpath(path))


def _is_stream(kind: str, path: Path) -> bool:
    """Whether it is added to: a pipe, a device, our own output, or the summary that a job's steps share."""
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if kind == "markdown" and summary and os.path.realpath(path) == os.path.realpath(summary):
        return True
    if not path.exists() or path.is_dir():
        return False
    return not path.is_file() or bool(_own_output(path))


def _own_output(path: Path) -> int | None:
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _refuse_another_kind(kind: str, path: Path) -> None:
    # Opened for writing too, as a file that is read-only is not to be replaced.
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        if (start := file.read(1024)) and not re.match(_STARTS[kind], start):
            raise UsageError(
                f"{path} is not an earlier --{kind} export, so it is not replaced; "
                "choose another name, or remove it"
            )


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[Path]:
    folder = Path(os.path.realpath(path)).parent
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".rope-bench-{uuid.uuid4().hex}"
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)
