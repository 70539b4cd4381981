"""What an audit found, as a table and in totals."""

from collections.abc import Sequence

from rope_bench._audit.running import Audited
from rope_bench._reports.table import Cell, Group, Table


def audit_table(results: Sequence[Audited]) -> Table:
    kinds = sorted({result.fault.kind for result in results}, key=str.lower)
    compared = any(result.allclose_catches is not None for result in results)
    groups = [
        Group(kind, [_row(r)[: 4 + compared] for r in results if r.fault.kind == kind]) for kind in kinds
    ]
    caption = (
        "allclose: whether allclose(atol=1e-2, rtol=1e-2) against the oracle rejects a wrong result on any "
        "of the suite's cases, given the same tensors. An exception or a crash counts for it; the rejection "
        "of an element that is within the bound does not."
    )
    headings = ["fault", "suite", "expected", "named"] + ["allclose"] * compared
    return Table("Planted faults", headings, "<" * len(headings), groups, [caption] * compared)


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


def remarks(results: Sequence[Audited]) -> list[str]:
    lines = [f"not run: {r.fault.name}: {r.not_run}" for r in results if r.not_run]
    for fault in (result.fault for result in results if not (result.not_run or result.named)):
        hint = " (it shows only on cases like those of `limits`)" if fault.limits else ""
        lines.append(f"missed: {fault.name}: {fault.description}{hint}")
    return lines + [f"false alarm: {r.fault.twin}: {r.false_alarm}" for r in results if r.false_alarm]


def totals(results: Sequence[Audited]) -> str:
    ran = [result for result in results if not result.not_run]
    caught = sum(bool(result.named) for result in ran)
    right = sum(result.named == result.fault.cause for result in ran)
    by_allclose = [result.allclose_catches for result in ran if result.allclose_catches is not None]
    twins = [not result.false_alarm for result in ran if result.fault.twin]
    return (
        f"caught {caught} of {len(ran)}, {right} with the right cause; "
        + f"allclose would catch {sum(by_allclose)}; " * bool(by_allclose)
        + f"{len(results) - len(ran)} not run"
        + f"; {sum(twins)} of {len(twins)} correct twins pass" * bool(twins)
    )
