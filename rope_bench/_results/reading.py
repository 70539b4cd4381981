"""Stored runs, read back."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from rope_bench._cases.case import AXES, Case, all_axes
from rope_bench._errors import UsageError
from rope_bench._results import records
from rope_bench._results.records import BackendRecord, EndRecord, FindingRecord, NoteRecord, RunRecord

_ROWS_PER_FRAME = 2000
_NUMBERS = (
    *("max_abs_error", "max_ulp", "nmse", "bound_ratio", "precision_ratio"),
    *("time_us", "time_low_us", "time_high_us", "gbps", "copy_us", "copy_ratio", "host_us"),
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


def load_results(*paths: str | PathLike[str]) -> pd.DataFrame:
    """The rows of stored runs as one flat DataFrame. The shards of a run come back in that run's order."""
    if not paths:
        raise UsageError("load_results needs at least one results file")
    return flat_rows([read_run(Path(path)) for path in paths])


def flat_rows(runs: Sequence[StoredRun]) -> pd.DataFrame:
    frames = [
        _in_plan_order(pd.concat([run.rows for run in shards]), shards) for shards in group_shards(runs)
    ]
    return pd.concat(frames, ignore_index=True).drop(columns=list(records.SAMPLE_COLUMNS), errors="ignore")


def group_shards(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """Files that are shards of one run, together; every other file alone."""
    groups: dict[object, list[StoredRun]] = {}
    for number, run in enumerate(runs):
        count = run.header.shard[1]
        groups.setdefault((run.header.plan, count) if count > 1 else number, []).append(run)
    return list(groups.values())


def read_run(path: Path) -> StoredRun:
    objects = read_objects(path)
    run = StoredRun(path.name, _header(path, next(objects, {})))
    rows = _rows(path, objects, run)
    frames = [_frame([], run.header)]
    while batch := list(itertools.islice(rows, _ROWS_PER_FRAME)):
        frames.append(_frame(batch, run.header))
    run.rows = _in_plan_order(pd.concat(frames[1:] or frames), [run])
    return run


def read_objects(path: Path) -> Iterator[dict[str, Any]]:
    """Each line's object. A last line that was cut off is left out, with a warning."""
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if not line.strip():
                    continue
                try:
                    yield msgspec.json.decode(line, type=dict[str, Any])
                except msgspec.DecodeError as error:
                    if line.endswith("\n") or number == 1:
                        raise UsageError(f"{path}, line {number}: not a results record ({error})") from None
                    warnings.warn(f"{path}: line {number} is cut off, and is left out", stacklevel=2)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: not UTF-8 text, so not a results file") from None


def _header(path: Path, first: dict[str, Any]) -> RunRecord:
    if first.get("record") != "run" or not isinstance(first.get("format"), int):
        raise UsageError(f"{path}: not a rope-bench results file (its first line is not a run record)")
    if first["format"] > records.FORMAT:
        raise UsageError(
            f"{path}: results format {first['format']} is newer than this release reads "
            f"({records.FORMAT}); upgrade rope-bench"
        )
    header = _record(path, first)
    assert isinstance(header, RunRecord)
    return header


def _record(path: Path, fields: dict[str, Any]) -> records.Record:
    try:
        record: records.Record = msgspec.convert(fields, records.Record)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}: a {fields.get('record')!r} record is damaged ({error})") from None
    return record


def _rows(path: Path, objects: Iterator[dict[str, Any]], run: StoredRun) -> Iterator[dict[str, Any]]:
    """Yield the rows, and file every other record in `run`."""
    defaults = all_axes(Case())
    for fields in objects:
        if fields.get("record") == "row":
            if missing := [column for column in records.ROW_COLUMNS if column not in fields]:
                raise UsageError(f"{path}: a row is damaged (it has no {missing[0]!r})")
            yield defaults | fields
            continue
        match _record(path, fields):
            case BackendRecord() as backend:
                run.backends.append(backend)
            case FindingRecord() as finding:
                run.findings.append(finding)
            case NoteRecord() as note:
                run.notes.append(note)
            case EndRecord() as end:
                run.end = end
            case RunRecord():
                raise UsageError(f"{path}: holds more than one run; pass each run as a file of its own")


def _frame(rows: list[dict[str, Any]], header: RunRecord) -> pd.DataFrame:
    columns = [*records.ROW_COLUMNS, *AXES, *records.VERIFY_COLUMNS]
    if header.command == "perf":
        columns += [*records.PERF_COLUMNS, *records.SAMPLE_COLUMNS]
    frame = pd.DataFrame(rows, columns=columns)
    # Infinity and NaN are stored as text, which this turns back into numbers.
    return frame.astype({name: "float64" for name in _NUMBERS if name in columns} | {"cause": "string"})


def _in_plan_order(rows: pd.DataFrame, shards: Sequence[StoredRun]) -> pd.DataFrame:
    names = dict.fromkeys(backend.backend for run in shards for backend in run.backends)
    rank = rows["backend"].map({name: number for number, name in enumerate(names)})
    ordered = rows.assign(rank=rank).sort_values(["rank", "ordinal"], kind="stable", ignore_index=True)
    return ordered.drop(columns="rank")
