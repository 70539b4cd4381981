"""What the terminal and the exports all say: what ran where, the findings, and what was never tested."""

from collections.abc import Sequence
from itertools import groupby
from typing import TypeAlias

from rope_bench._reports.merged import Merged, plain_name
from rope_bench._reports.table import Cell, Group, Table, legend
from rope_bench._reports.text import STATUS_WORDS, joined, one_line
from rope_bench._results.reading import grouped_by
from rope_bench._results.records import BackendRecord, FindingRecord
from rope_bench._stages.specs import PRECISION
from rope_bench._wording import (
    BY_BACKEND,
    IN_ANOTHER_SUITE,
    ITS_OWN_CHOICE,
    LEFT_OUT,
    NEEDS_A_GPU,
    NEVER_RAN,
    NOT_DECLARED,
    OUTSIDE_WHEN,
    counted,
)

_CONTRACTS = {
    "arithmetic=wide": "it computes in float32 or better, and rounds once.",
    "arithmetic=native": "it may round every step to the tensor's dtype.",
    "angles=exact": "any angles that it makes itself are equally good at every position.",
    "angles=float32": "any angles that it makes itself may lose accuracy as the position grows.",
    "angles=fast": "as angles=float32, and it may use the hardware's rough sine.",
    "norm_rounding=once": "a fused norm is not rounded before the rotation.",
}
_Gap: TypeAlias = tuple[str, str]  # why, and what

_MORE_ON_GAPS = "Most names are groups of cases; the manual's pages on suites and diagnosis say more."
_UNKNOWN: _Gap = ("unknown", "this file does not say")
_FIRST_REASONS = (NEVER_RAN, ITS_OWN_CHOICE, NOT_DECLARED, OUTSIDE_WHEN, BY_BACKEND, NEEDS_A_GPU, LEFT_OUT)
_MEANINGS = {
    NEVER_RAN: "no case of this run reached these lines of the kernel.",
    NOT_DECLARED: "the kernel's parameters and options do not offer it.",
    OUTSIDE_WHEN: "the kernel's own `when` function turns it down.",
}


def backend_table(merged: Merged) -> Table:
    lines = [[Cell(plain_name(r.backend, r.device)), _description(r)] for r in merged.backends]
    distinct = list({tuple(line): line for line in lines}.values())
    declared = {word.rstrip(";") for _, cell in lines for word in cell.detail.split()}
    columns = ["kernel", "device, and the precision that it is held to"]
    return Table("What ran where", columns, "<<", [Group("", distinct)], legend(_CONTRACTS, declared))


def _description(record: BackendRecord) -> Cell:
    if record.unavailable:
        return Cell(f"unavailable: {record.unavailable}", "warn" if record.named else "muted")
    device = joined(record.device, "interpreted" if record.interpreted else "", record.driver, record.library)
    clauses = {name: getattr(record, name) for name in PRECISION}
    contract = " ".join(f"{name}={value}" for name, value in clauses.items() if value)
    untested = f"untested parameters: {', '.join(record.untested)}" if record.untested else ""
    return Cell(device, detail=joined(contract, untested, by="; "))


def note_lines(merged: Merged) -> list[str]:
    return [f"{note.backend}: {note.text}" if note.backend else note.text for note in merged.notes]


def finding_title(finding: FindingRecord) -> str:
    status = "" if finding.status == "fail" else STATUS_WORDS[finding.status]
    cause = "" if status and finding.cause == "unknown" else finding.cause
    return f"{one_line(finding.backend)}: {joined(status, cause)} ({counted(finding.count, 'case')})"


def finding_facts(finding: FindingRecord) -> list[tuple[str, str]]:
    worst = str(finding.worst or "")
    facts = {"fails": finding.condition, "example case": finding.case, "worst in it": worst}
    return [(name, text) for name, text in facts.items() if text]


def finding_steps(finding: FindingRecord) -> list[tuple[str, str]]:
    """What its reader can do next, each with the code to paste."""
    steps = {"if that is intended, declare it": finding.declaration, "reproduce": finding.command}
    return [(name, code) for name, code in steps.items() if code]


def not_tested_line(record: BackendRecord) -> str:
    """For the exports that hold one text for each backend."""
    if record.not_tested is None:
        return f"Not tested: {_UNKNOWN[1]}."
    parts = [f"{_listed(names)} ({why})" for why, names in _by_reason(_gaps(record))]
    return f"Not tested: {'; '.join(parts) or 'nothing that we know of'}."


def not_tested_table(merged: Merged, most: int | None = None) -> Table:
    """What all kernels lack is said once. At most `most` names are listed for one reason."""
    runs = grouped_by((r for r in merged.backends if not r.unavailable), lambda record: record.backend)
    gaps = {label: _over_runs(list(map(_gaps, own))) for label, own in runs.items()}
    shared = [gap for gap in next(iter(gaps.values()), []) if all(gap in own for own in gaps.values())]
    owners = {tuple(shared): ["every kernel"] if len(gaps) > 1 else list(gaps)}
    for label, own in gaps.items():
        if rest := tuple(gap for gap in own if gap not in shared):
            owners.setdefault(rest, []).append(label)
    groups = [
        Group(", ".join(labels), [[Cell(why), Cell(_listed(names, most))] for why, names in _by_reason(own)])
        for own, labels in owners.items()
        if own
    ]
    reasons = {why for own in gaps.values() for why, _ in own}
    captions = [*legend(_MEANINGS, reasons), _MORE_ON_GAPS]
    return Table("Not tested", ["why", "what"], "<<", groups, captions, grouped_by="kernel")


def _gaps(record: BackendRecord) -> list[_Gap]:
    """In one order of reasons, whichever the file has."""
    if (stored := record.not_tested) is None:
        return [_UNKNOWN]
    if record.never_ran:
        stored = stored | {NEVER_RAN: [f"{record.file} {lines}" for lines in _runs_of(record.never_ran)]}
    reasons = dict.fromkeys((*_FIRST_REASONS, *sorted(stored)))
    return [(why, what) for why in reasons for what in stored.get(why, ())]


def _runs_of(lines: list[int]) -> list[str]:
    """Such as "line 4" and "lines 9 to 12"."""
    runs = [[line for _, line in run] for _, run in groupby(enumerate(lines), lambda pair: pair[1] - pair[0])]
    return [f"lines {run[0]} to {run[-1]}" if run[1:] else f"line {run[0]}" for run in runs]


def _over_runs(runs: list[list[_Gap]]) -> list[_Gap]:
    """What one of the kernel's runs left out is no gap if another had it."""
    gaps = dict.fromkeys(gap for run in runs for gap in run)
    known = [run for run in runs if run != [_UNKNOWN]]
    of_one_run = (LEFT_OUT, IN_ANOTHER_SUITE, NEVER_RAN)
    return [gap for gap in gaps if gap[0] not in of_one_run or all(gap in run for run in known)]


def _by_reason(gaps: Sequence[_Gap]) -> list[tuple[str, list[str]]]:
    return [(why, [what for reason, what in gaps if reason == why]) for why in dict(gaps)]


def _listed(names: list[str], most: int | None = None) -> str:
    text = ", ".join(f'"{name}"' if "," in name else name for name in names[:most])
    left = len(names) - len(names[:most])
    return f"{text}, and {left} more (--html lists all)" if left else text
