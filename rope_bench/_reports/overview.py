"""The parts of a summary that the terminal, Markdown and HTML share."""

from rope_bench._reports.merged import Merged
from rope_bench._reports.table import Cell, Group, Table
from rope_bench._reports.text import one_line
from rope_bench._results.records import BackendRecord, FindingRecord
from rope_bench._wording import counted

_STATUS_WORDS = {"error": "raised", "crash": "crashed", "timeout": "timed out"}


def backend_table(merged: Merged) -> Table:
    names = (record.backend.removesuffix(f" ({record.device})") for record in merged.backends)
    lines = [[Cell(name), _description(record)] for name, record in zip(names, merged.backends, strict=True)]
    distinct = list({tuple(line): line for line in lines}.values())
    return Table("Backends", ["backend", "device and contract"], "<<", [Group("", distinct)])


def _description(record: BackendRecord) -> Cell:
    if record.unavailable:
        return Cell(f"unavailable: {record.unavailable}", "warn" if record.named else "muted")
    device = ", ".join(
        filter(None, (record.device, "interpreted" * record.interpreted, record.driver, record.library))
    )
    contract = [
        f"{name}={value}"
        for name in ("arithmetic", "angles", "norm_rounding")
        if (value := getattr(record, name))
    ]
    untested = f"untested parameters: {', '.join(record.untested)}" if record.untested else ""
    return Cell(device, detail="; ".join(filter(None, (" ".join(contract), untested))))


def not_tested_line(record: BackendRecord) -> str:
    if record.not_tested is None:
        return "Not tested: this file does not say."
    quoted = {why: (f'"{n}"' if "," in n else n for n in names) for why, names in record.not_tested.items()}
    parts = [f"{', '.join(names)} ({why})" for why, names in quoted.items()]
    return f"Not tested: {'; '.join(parts) or 'nothing that we know of'}."


def not_tested_lines(merged: Merged) -> list[str]:
    """Backends with the same gaps share a line, which names them unless it is the only one."""
    labels: dict[str, dict[str, None]] = {}
    for record in merged.backends:
        if not record.unavailable:
            labels.setdefault(not_tested_line(record), {})[record.backend] = None
    return [line.replace(":", f" on {', '.join(own)}:", len(labels) > 1) for line, own in labels.items()]


def note_lines(merged: Merged) -> list[str]:
    return [f"{note.backend}: {note.text}" if note.backend else note.text for note in merged.notes]


def finding_title(finding: FindingRecord) -> str:
    status = _STATUS_WORDS.get(finding.status, "")
    cause = "" if status and finding.cause == "unknown" else finding.cause
    kind = ", ".join(filter(None, (status, cause)))
    return f"{one_line(finding.backend)}: {kind} ({counted(finding.count, 'case')})"


def finding_facts(finding: FindingRecord) -> list[tuple[str, str]]:
    facts = {"fails": finding.condition, "case": finding.case, "worst": str(finding.worst or "")}
    return [(name, text) for name, text in facts.items() if text]
