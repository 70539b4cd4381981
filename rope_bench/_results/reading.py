"""Stored runs, checked and read back, with their rows as typed DataFrames."""

import io
import itertools
import lzma
import math
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import pandas as pd

from rope_bench._cases.case import AXES, Case, all_axes
from rope_bench._errors import UsageError
from rope_bench._results import records
from rope_bench._results.records import BackendRecord, EndRecord, FindingRecord, NoteRecord, RunRecord

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")
_ROWS_PER_FRAME = 2000
_LONGEST_LINE = 2**26
# True where the stored ratio is NaN. A float column cannot tell that from a ratio that was not measured.
NAN_RATIO = "nan_ratio"

_IN_THE_FILE_ONLY = (records.SYMPTOM, records.KEY, records.EXCUSED)
_LISTS = (*records.SAMPLE_COLUMNS, *records.PICTURE_COLUMNS)
_DEFAULTS = all_axes(Case()) | {"method": 1}
_TYPES: dict[str, type] = {
    **dict.fromkeys((*records.VERIFY_COLUMNS, *records.PERF_COLUMNS), float),
    **dict.fromkeys((*records.ROW_COLUMNS, records.SYMPTOM, records.KEY, "cause", "cache", "timer"), str),
    **dict.fromkeys(("ordinal", "bytes", "method"), int),
    **dict.fromkeys(("interpreted", "noisy", "throttled", "above_ceiling", records.EXCUSED), bool),
    **dict.fromkeys(_LISTS, list[float]),
    **records.INSPECT_COLUMNS,
    **{axis: type(default) for axis, default in _DEFAULTS.items()},
}
_REQUIRED = {"backend": str, "case": str, "ordinal": int, "status": records.Status}
_Row = msgspec.defstruct(
    "Row",
    [
        *_REQUIRED.items(),
        *((axis, _TYPES[axis], default) for axis, default in _DEFAULTS.items()),
        *((name, kind | None, None) for name, kind in _TYPES.items() if name not in _REQUIRED | _DEFAULTS),
    ],
    gc=False,
)


@dataclass
class StoredRun:
    """One file. `rows` is in the order of the plan, and holds the raw samples of a timing."""

    name: str
    header: RunRecord
    rows: pd.DataFrame = field(default_factory=pd.DataFrame)
    backends: list[BackendRecord] = field(default_factory=list)
    findings: list[FindingRecord] = field(default_factory=list)
    notes: list[NoteRecord] = field(default_factory=list)
    end: EndRecord | None = None


def flat_rows(runs: Sequence[StoredRun]) -> pd.DataFrame:
    rows = pd.concat([joined_rows(shards) for shards in group_shards(runs)], ignore_index=True)
    private = [*_LISTS, *_IN_THE_FILE_ONLY, NAN_RATIO]
    return rows.drop(columns=private, errors="ignore")


def joined_rows(shards: Sequence[StoredRun]) -> pd.DataFrame:
    """The rows of one run's shards, in the order of its plan."""
    if len(shards) == 1:
        return shards[0].rows
    return _in_plan_order(pd.concat([shard.rows for shard in shards]), shards)


def group_shards(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """The files of each run, by shard number."""
    groups: list[list[StoredRun]] = []
    for shards in grouped_by(runs, _identity).values():
        # One plan may have been run in full on each of several devices.
        by_device = grouped_by(shards, lambda run: frozenset(b.device for b in run.backends)).values()
        groups += by_device if all(map(is_complete, by_device)) else [shards]
    return [sorted(shards, key=lambda run: run.header.shard) for shards in groups]


def is_complete(shards: Sequence[StoredRun]) -> bool:
    return len({run.header.shard for run in shards}) == shards[0].header.shard[1]


def _identity(run: StoredRun) -> Hashable:
    header = run.header
    if header.shard[1] > 1:
        return header.command, header.plan, header.known_failures, header.shard[1]
    return msgspec.json.encode([header, run.backends, run.end])


def grouped_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def read_run(path: Path) -> StoredRun:
    objects = _numbered_objects(path)
    run = StoredRun(path.name, _header(path, next(objects, (1, None))[1]))
    rows, frames = _rows(path, objects, run), []
    while batch := list(itertools.islice(rows, _ROWS_PER_FRAME)):
        try:
            frames.append(_row_frame(batch, run.header.command))
        except OverflowError:
            raise UsageError(f"{path}: a row is damaged (an integer is too large)") from None
    run.rows = _in_plan_order(pd.concat(frames or [_row_frame([], run.header.command)]), [run])
    return run


def _numbered_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """A last line that was cut off is left out, with a warning."""
    decoder = msgspec.json.Decoder(dict[str, Any])
    try:
        with path.open("rb") as file:
            compressed = file.peek().startswith(records.XZ_MAGIC)
            content = lzma.open(file) if compressed else file  # noqa: SIM115
            # A file can be cut inside a character, so bad bytes must reach the check of their own line.
            lines = io.TextIOWrapper(content, encoding="utf-8-sig", errors="surrogateescape")
            for number, line in enumerate(iter(lambda: lines.readline(_LONGEST_LINE + 1), ""), 1):
                refusal = f"{path}, line {number}: not a results record"
                if len(line) > _LONGEST_LINE:
                    raise UsageError(f"{refusal} (over 64 MiB long)")
                if not line.strip():
                    continue
                try:
                    yield number, decoder.decode(line)
                except (msgspec.DecodeError, UnicodeError) as error:
                    if line.endswith("\n") or number == 1:
                        why = "not UTF-8 text" if isinstance(error, UnicodeError) else error
                        raise UsageError(f"{refusal} ({why})") from None
                    warnings.warn(f"{path}: line {number} is cut off, and is left out", stacklevel=2)
                except RecursionError:
                    raise UsageError(f"{refusal} (nested too deep)") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (lzma.LZMAError, EOFError) as error:
        raise UsageError(f"{path}: the xz file is damaged ({error})") from None


def _header(path: Path, first: dict[str, Any] | None) -> RunRecord:
    if first is None:
        raise UsageError(f"{path}: the file is empty")
    if first.get("record") != "run":
        raise UsageError(f"{path}: not a rope-bench results file (its first line is not a run record)")
    damaged = f"{path}: its run record is damaged"
    if type(first.get("format")) is not int or first["format"] < 1:
        stated = msgspec.json.encode(first.get("format")).decode()[:40]
        raise UsageError(f"{damaged} (format must be an integer such as 1, not {stated})")
    if first["format"] > records.FORMAT:
        raise UsageError(
            f"{path}: results format {first['format']} is newer than this release reads "
            f"({records.FORMAT}); upgrade rope-bench"
        )
    try:
        header = msgspec.convert(first, RunRecord)
    except msgspec.ValidationError as error:
        raise UsageError(f"{damaged} ({error})") from None
    if not 1 <= header.shard[0] <= header.shard[1]:
        raise UsageError(f"{damaged} (shard {header.shard[0]}/{header.shard[1]})")
    return header


def _rows(path: Path, objects: Iterator[tuple[int, dict[str, Any]]], run: StoredRun) -> Iterator[Any]:
    """Yield the rows, and file every other record in `run`."""
    for number, fields in objects:
        try:
            if fields.get("record") == "row":
                yield msgspec.convert(fields, _Row, strict=False)  # infinity and NaN are stored as text
                continue
            record = msgspec.convert(fields, records.Record)
        except msgspec.ValidationError as error:
            raise UsageError(f"{path}, line {number}: the record is damaged ({error})") from None
        match record:
            case BackendRecord():
                # A resumed run may describe a backend again.
                run.backends = list({known.backend: known for known in (*run.backends, record)}.values())
            case FindingRecord():
                run.findings.append(record)
            case NoteRecord():
                run.notes.append(record)
            case EndRecord():
                run.end = record
            case RunRecord():
                raise UsageError(f"{path}: holds more than one run; pass each run as a file of its own")


def _in_plan_order(rows: pd.DataFrame, shards: Sequence[StoredRun]) -> pd.DataFrame:
    names = dict.fromkeys(backend.backend for run in shards for backend in run.backends)
    rank = rows["backend"].map({name: number for number, name in enumerate(names)})
    ordered = rows.assign(rank=rank).sort_values(["rank", "ordinal"], kind="stable", ignore_index=True)
    return ordered.drop(columns="rank")


def _row_frame(rows: Sequence[Any], command: str) -> pd.DataFrame:
    names = [*records.ROW_COLUMNS, *AXES, *records.VERIFY_COLUMNS, *_IN_THE_FILE_ONLY]
    if command == "perf":
        names += [*records.PERF_COLUMNS, *records.SAMPLE_COLUMNS]
    if command == "inspect":
        names += [*records.INSPECT_COLUMNS, *records.PICTURE_COLUMNS]
    columns = {name: _column(name, [getattr(row, name) for row in rows]) for name in names}
    columns[NAN_RATIO] = np.array([math.isnan(row.bound_ratio or 0) for row in rows], dtype=bool)
    return pd.DataFrame(columns)


def _column(name: str, values: list[Any]) -> Any:
    if name in _LISTS:
        return pd.Series([np.array(samples or (), dtype=float) for samples in values], dtype=object)
    if name == "bytes" or records.INSPECT_COLUMNS.get(name) is int:
        return pd.array(values, dtype="Int64")
    if _TYPES[name] is str:
        # Most text repeats from row to row; one copy of each takes a quarter of the memory.
        absent = None if name == "cause" else ""
        return pd.Series([sys.intern(value) if value else absent for value in values], dtype="str")
    return np.array(values, dtype=_TYPES[name])
