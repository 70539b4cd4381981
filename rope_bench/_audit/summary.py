"""What an audit found, as a table and in totals."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console

from rope_bench._audit.running import Audited
from rope_bench._reports.brief import Brief, Fault
from rope_bench._reports.brief_terminal import print_headline
from rope_bench._reports.console import print_table, say, say_item
from rope_bench._reports.table import Cell, Group, Table
from rope_bench._reports.text import joined
from rope_bench._results.reading import grouped_by

_ALLCLOSE = (
    "allclose: whether allclose(atol=1e-2, rtol=1e-2) against the oracle rejects a wrong result on any "
    "of the suite's cases, given the same tensors. An exception or a crash counts for it; the rejection "
    "of an element that is within the bound does not."
)
_NAMED = 6


def print_audit(console: Console, results: Sequence[Audited], details: bool) -> Brief:
    brief = _brief(results)
    print_headline(console, brief)
    for fault in brief.faults:
        if fault.status not in ("caught", "not run") or (details and fault.status == "not run"):
            say_item(console, fault.summary, f"{fault.status}: {fault.name}: ")
    if details:
        print_table(console, _table(results))
        return brief
    idle = (fault for fault in brief.faults if fault.status == "not run")
    for why, faults in grouped_by(idle, lambda fault: fault.summary).items():
        rest = f"and {len(faults) - _NAMED} more" if faults[_NAMED:] else ""
        say_item(console, why, f"not run: {joined(*(fault.name for fault in faults[:_NAMED]), rest)}: ")
    say(console, "--details lists every planted fault.", "dim")
    return brief


def _brief(results: Sequence[Audited]) -> Brief:
    faults, ran = list(map(_fault, results)), [result for result in results if not result.not_run]
    status, word = (0, "PASSED") if ran else (3, "NOTHING RAN")
    if any(fault.status not in ("caught", "not run") for fault in faults):
        status, word = 1, "FAILED"
    return Brief(exit_status=status, headline=f"{word}: {_totals(ran, len(results))}", faults=faults)


def _fault(result: Audited) -> Fault:
    planted, troubles = result.fault, dict[Any, str]()
    if result.not_run:
        troubles["not run"] = result.not_run
    elif not result.named:
        hint = " (it shows only on cases like those of `limits`)" if planted.limits else ""
        troubles["missed"] = planted.description + hint
    elif result.named != planted.cause:
        troubles["wrong cause"] = f"it was called {result.named}, but is {planted.cause}"
    if result.false_alarm:
        troubles["false alarm"] = f"its correct twin {planted.twin} failed: {result.false_alarm}"
    return Fault(
        name=planted.name,
        status=next(iter(troubles), "caught"),
        summary="; ".join(troubles.values()),
        allclose_catches=result.allclose_catches,
    )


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
