"""A known-failures file: failures that are reported as `xfail`, and do not fail the run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import msgspec

from rope_bench._cases.spelling import axis_name, axis_value
from rope_bench._cases.toml import listed, read_toml
from rope_bench._errors import UsageError, unknown_name
from rope_bench._results.records import FAILING, Cause

_COLUMNS = ("backend", "case", "grid", "cause")


@dataclass
class _Entry:
    name: str
    reason: str
    wanted: dict[str, list[Any]]
    ran: int = 0
    failed: int = 0


@dataclass
class KnownFailures:
    entries: list[_Entry] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path | None) -> "KnownFailures":
        if path is None:
            return cls()
        try:
            document = read_toml(path)
            if stray := set(document) - {"failure"}:
                raise unknown_name("key", stray.pop(), ["failure"])
            tables = msgspec.convert(listed(document.get("failure", [])), list[dict[str, Any]])
            return cls([_entry(f"{path.name}, entry {n}", table) for n, table in enumerate(tables, 1)])
        except (UsageError, msgspec.ValidationError) as error:
            raise UsageError(f"{path}: {error}") from None

    def applied(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """The row, as `xfail` if an entry expects its failure. Counts what each entry meets."""
        result = row
        for entry in self.entries if row["status"] != "unsupported" else ():
            if all(row[key] in values for key, values in entry.wanted.items() if key != "cause"):
                entry.ran += 1
                if row["status"] in (*FAILING, "xfail") and row["cause"] in entry.wanted.get(
                    "cause", [row["cause"]]
                ):
                    entry.failed += 1
                    result = {
                        **row,
                        "status": "xfail",
                        "reason": f"known ({entry.reason or entry.name}): {row['reason']}",
                    }
        return result

    def stale(self, sharded: bool) -> Iterator[str]:
        for entry in self.entries:
            if entry.ran and not entry.failed:
                advice = "in this shard" if sharded else "and can be removed"
                yield f"known failure ({entry.name}) no longer fails {advice}: {entry.ran:,} cases match"
            elif not entry.ran and not sharded:
                yield f"known failure ({entry.name}) matches no case of this run"


def _entry(name: str, table: dict[str, Any]) -> _Entry:
    wanted: dict[str, list[Any]] = {}
    for key, values in table.items():
        if key in _COLUMNS:
            wanted[key] = msgspec.convert(listed(values), list[str])
        elif key != "reason":
            axis = axis_name(key, also=(*_COLUMNS, "reason"))
            wanted[axis] = [axis_value(axis, value) for value in listed(values)]
    for cause in wanted.get("cause", ()):
        if cause not in get_args(Cause):
            raise unknown_name("cause", cause, get_args(Cause))
    if not wanted:
        raise UsageError(f"{name} would match every case; give it a case, a cause or an axis")
    return _Entry(name, str(table.get("reason", "")), wanted)
