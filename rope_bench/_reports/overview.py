"""What the terminal and the exports all say: what ran where, the findings, and what was never tested."""

from collections.abc import Sequence

from rope_bench._reports.brief import Finding
from rope_bench._reports.gaps import Gap, gaps_of
from rope_bench._reports.hardware import missing_workloads
from rope_bench._reports.merged import Merged, plain_name
from rope_bench._reports.table import Cell, Group, Table, legend
from rope_bench._reports.text import STATUS_WORDS, joined, one_line
from rope_bench._results.reading import grouped_by
from rope_bench._results.records import BackendRecord, FindingRecord
from rope_bench._stages.specs import PRECISION
from rope_bench._wording import counted

_CONTRACTS = {
    "arithmetic=wide": "it computes in float32 or better, and rounds once.",
    "arithmetic=native": "it may round every step to the tensor's dtype.",
    "angles=exact": "any angles that it makes itself are equally good at every position.",
    "angles=float32": "any angles that it makes itself may lose accuracy as the position grows.",
    "angles=fast": "as angles=float32, and it may use the hardware's rough sine.",
    "norm_rounding=once": "a fused norm is not rounded before the rotation.",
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
    return f"{one_line(finding.backend)}: {finding_kind(finding)}"


def finding_kind(finding: FindingRecord | Finding) -> str:
    status = "" if finding.status == "fail" else STATUS_WORDS[finding.status]
    cause = "" if status and finding.cause == "unknown" else finding.cause
    return f"{joined(status, cause)} ({counted(finding.count, 'case')})"


def finding_facts(finding: FindingRecord) -> list[tuple[str, str]]:
    worst = str(finding.worst or "")
    facts = {"seen": finding.condition, "example case": finding.case, "worst in it": worst}
    return [(name, text) for name, text in facts.items() if text]


def finding_steps(finding: FindingRecord) -> list[tuple[str, str]]:
    """What its reader can do next, each with the code to paste."""
    steps = {
        "if that is intended, declare it": finding.declaration,
        "or pass": finding.flag,
        "reproduce": finding.command,
    }
    return [(name, code) for name, code in steps.items() if code]


def not_tested_line(record: BackendRecord) -> str:
    """For the exports that hold one text for each backend."""
    parts = [
        f"{why[0].upper()}{why[1:]}: {'; '.join(gap.detail or gap.what for gap in own)}."
        for why, own in grouped_by(gaps_of([record]), lambda gap: gap.why).items()
    ]
    return f"Not tested. {' '.join(parts)}" if parts else "Not tested: nothing that we know of."


def not_tested_table(merged: Merged) -> Table:
    """What all kernels lack is said once."""
    gaps = {kernel.title: gaps_of(kernel.records) for kernel in merged.kernels if kernel.is_available}
    shared = [gap for gap in next(iter(gaps.values()), []) if all(gap in own for own in gaps.values())]
    owners = {tuple(shared): ["every kernel"] if len(gaps) > 1 else list(gaps)}
    for title, own in gaps.items():
        if rest := tuple(gap for gap in own if gap not in shared):
            owners.setdefault(rest, []).append(title)
    groups = list(missing_workloads(merged.rows_of("perf")))
    groups += (Group(", ".join(titles), _gap_lines(own)) for own, titles in owners.items() if own)
    return Table("Not tested", ["why", "what"], "<<", groups, grouped_by="device or kernel")


def _gap_lines(gaps: Sequence[Gap]) -> list[list[Cell]]:
    return [
        [Cell(why), Cell("; ".join(gap.what for gap in own), detail=joined(*(gap.detail for gap in own)))]
        for why, own in grouped_by(gaps, lambda gap: gap.why).items()
    ]
