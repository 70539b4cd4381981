"""What an audit found, as a table and in totals."""

from collections.abc import Sequence

from rich.console import Console

from rope_bench._audit.running import Audited
from rope_bench._reports.console import print_table, say, say_line
from rope_bench._reports.table import Cell, Group, Table

_ALLCLOSE = (
    "allclose: whether allclose(atol=1e-2, rtol=1e-2) against the oracle rejects a wrong result on any "
    "of the suite's cases, given the same tensors. An exception or a crash counts for it; the rejection "
    "of an element that is within the bound does not."
)


def print_audit(console: Console, results: Sequence[Audited]) -> int:
    """Returns the exit status."""
    print_table(console, _table(results))
    console.print()
    for line in _remarks(results):
        say(console, line)
    ran = [result for result in results if not result.not_run]
    status, word = (0, "PASSED") if ran else (3, "NOTHING RAN")
    if any(result.named != result.fault.cause or result.false_alarm for result in ran):
        status, word = 1, "FAILED"
    say_line(console, f"{word}: {_totals(ran, len(results))}", "bold red" if status else "bold green")
    return status


def _table(results: Sequence[Audited]) -> Table:
    columns, captions = ["fault", "suite", "expected", "named"], []
    if any(result.allclose_catches is not None for result in results):
        columns, captions = [*columns, "allclose"], [_ALLCLOSE]
    kinds = sorted({result.fault.kind for result in results}, key=str.lower)
    groups = [
        Group(kind, [_row(r)[: len(columns)] for r in results if r.fault.kind == kind]) for kind in kinds
    ]
    return Table("Planted faults", columns, "<" * len(columns), groups, captions)


def _row(result: Audited) -> list[Cell]:
    fault = result.fault
    if result.not_run:
        return [Cell(fault.name), Cell("not run", "muted"), Cell(fault.cause), Cell(""), Cell("")]
    return [
        Cell(fault.name),
        Cell("caught", "good") if result.named else Cell("MISSED", "bad"),
        Cell(fault.cause),
        Cell(result.named or "", "plain" if result.named == fault.cause else "bad"),
        Cell("caught") if result.allclose_catches else Cell("missed", "warn"),
    ]


def _remarks(results: Sequence[Audited]) -> list[str]:
    lines = [f"not run: {r.fault.name}: {r.not_run}" for r in results if r.not_run]
    for fault in (result.fault for result in results if not (result.not_run or result.named)):
        hint = " (it shows only on cases like those of `limits`)" if fault.limits else ""
        lines.append(f"missed: {fault.name}: {fault.description}{hint}")
    return lines + [f"false alarm: {r.fault.twin}: {r.false_alarm}" for r in results if r.false_alarm]


def _totals(ran: Sequence[Audited], count: int) -> str:
    caught = sum(bool(result.named) for result in ran)
    right = sum(result.named == result.fault.cause for result in ran)
    parts = [f"caught {caught} of {len(ran)}, {right} with the right cause"]
    if by_allclose := [result.allclose_catches for result in ran if result.allclose_catches is not None]:
        parts.append(f"allclose would catch {sum(by_allclose)}")
    parts.append(f"{count - len(ran)} not run")
    if twins := [not result.false_alarm for result in ran if result.fault.twin]:
        parts.append(f"{sum(twins)} of {len(twins)} correct twins pass")
    return "; ".join(parts)
