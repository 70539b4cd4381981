"""A known-failures file: failures that are reported as `xfail`, and do not fail the run."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from rope_bench._cases.resolve import has_value
from rope_bench._cases.spelling import axis_name, axis_value
from rope_bench._cases.suite import listed, read_toml
from rope_bench._errors import UsageError
from rope_bench._results.records import CAUSES, EXCUSED, FAILING
from rope_bench._wording import counted

_COLUMNS = ("backend", "case", "grid", "cause")
# What a finding shows in place of a cause.
_BY_STATUS = {"raised": "error", "crashed": "crash", "timed-out": "timeout"}
_CAUSES = (*CAUSES, *_BY_STATUS)


@dataclass
class _Entry:
    name: str
    reason: str
    wanted: dict[str, list[Any]]
    ran: int = 0
    failed: int = 0

    def covers(self, row: Mapping[str, Any]) -> bool:
        """Whether the row's case is one of this entry's, whatever became of it."""
        return all(
            any(has_value(row, key, value) for value in values)
            for key, values in self.wanted.items()
            if key != "cause"
        )

    def expects(self, row: Mapping[str, Any]) -> bool:
        shown = {row["cause"], *(cause for cause, status in _BY_STATUS.items() if status == row["status"])}
        return row["status"] in (*FAILING, "xfail") and not shown.isdisjoint(self.wanted.get("cause", shown))

    def stale(self, sharded: bool = False) -> str:
        name, advice = f"known failure ({self.name})", "in this shard" if sharded else "and can be removed"
        if self.ran and not self.failed:
            return f"{name} no longer fails {advice}: it covers {counted(self.ran, 'case')}"
        return "" if self.ran or sharded else f"{name} matches no case of this run"


@dataclass
class KnownFailures:
    entries: list[_Entry] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "KnownFailures":
        try:
            document = read_toml(path)
            if stray := set(document) - {"failure"}:
                raise UsageError.unknown("key", stray.pop(), ["failure"])
            tables = msgspec.convert(listed(document.get("failure", [])), list[dict[str, Any]])
            return cls([_entry(path.name, n, table) for n, table in enumerate(tables, 1)])
        except (UsageError, msgspec.ValidationError) as error:
            raise UsageError(f"{path}: {error}") from None

    @property
    def digest(self) -> str:
        """Of what the entries match, in whatever order and for whatever reason."""
        entries = sorted(repr(sorted(entry.wanted.items())) for entry in self.entries)
        return hashlib.sha256(repr(entries).encode()).hexdigest()[:16] if entries else ""

    def applied(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """The row, as `xfail` if an entry expects its failure. Counts what each entry meets."""
        result = row
        for entry in self.entries if row["status"] != "unsupported" else ():
            if entry.covers(row):
                entry.ran += 1
                if "cause" not in entry.wanted:
                    result = {**result, EXCUSED: True}
                if entry.expects(row):
                    entry.failed += 1
                    reason = f"known ({entry.reason or entry.name}): {row['reason']}"
                    result = {**result, "status": "xfail", "reason": reason}
        return result

    def stale(self, sharded: bool) -> Iterator[str]:
        return filter(None, (entry.stale(sharded) for entry in self.entries))


def _entry(file: str, number: int, table: dict[str, Any]) -> _Entry:
    try:
        wanted = dict(_condition(key, listed(values)) for key, values in table.items() if key != "reason")
    except UsageError as error:
        raise UsageError(f"entry {number}: {error}") from None
    if not wanted:
        raise UsageError(f"entry {number} would match every case; give it a case, a cause or an axis")
    return _Entry(f"{file}, entry {number}", str(table.get("reason", "")), wanted)


def _condition(key: str, values: list[Any]) -> tuple[str, list[Any]]:
    if not values:
        raise UsageError(f"{key} has no values")
    if key not in _COLUMNS:
        axis = axis_name(key, also=(*_COLUMNS, "reason"))
        return axis, [axis_value(axis, value) for value in values]
    if key != "cause":
        return key, [str(value).strip() for value in values]
    causes = [str(value).strip().lower().replace("_", "-").replace(" ", "-") for value in values]
    if unknown := [cause for cause in causes if cause not in _CAUSES]:
        raise UsageError.unknown("cause", unknown[0], _CAUSES)
    return key, causes
