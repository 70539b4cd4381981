"""JUnit XML, for a CI system's test view: a suite for each backend, a test for each case."""

from operator import attrgetter
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rope_bench._reports.merged import Merged
from rope_bench._reports.overview import finding_facts, finding_steps, not_tested_line
from rope_bench._reports.text import joined, one_line, printable
from rope_bench._results.reading import grouped_by
from rope_bench._results.records import FindingRecord

_TAGS = {
    "fail": "failure",
    **dict.fromkeys(("error", "crash", "timeout"), "error"),
    **dict.fromkeys(("unsupported", "xfail"), "skipped"),
}
_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def junit_xml(merged: Merged) -> str:
    root = Element("testsuites", name="rope-bench")
    findings = grouped_by(merged.findings, attrgetter("backend", "status", "cause"))
    columns = ["command", "label", "grid", "case", "status", "reason", "cause", "cache"]
    rows = merged.rows.reindex(columns=columns).astype(object).fillna("")
    for (command, label), own in rows.groupby(["command", "label"], sort=False):
        suite = SubElement(root, "testsuite", name=one_line(f"{command}.{label}"))
        for row in own.itertuples(index=False):
            _add_case(suite, row, findings.get((row.label, row.status, row.cause or "unknown"), []))
        lines = {not_tested_line(record): None for record in merged.backends if record.backend == label}
        if merged.answers:
            lines = dict.fromkeys(line for answer in merged.answers for line in answer.remarks)
        SubElement(suite, "system-out").text = printable("\n".join(lines))
    _add_verdict(root, merged)
    for element in (root, *root):
        element.attrib |= {name: str(sum(1 for _ in element.iter(tag))) for name, tag in _COUNTS.items()}
    del root.attrib["skipped"]  # the schema has it on a suite only
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_case(suite: Element, row: Any, related: list[FindingRecord]) -> None:
    name = one_line(f"{row.grid}[{joined(row.case, row.cache, by=' ')}]")
    case = SubElement(suite, "testcase", classname=suite.attrib["name"], name=name)
    if row.status == "pass":
        return
    message = f"known failure: {row.reason}" if row.status == "xfail" else row.reason or row.status
    outcome = SubElement(case, _TAGS[row.status], message=one_line(message, 500))
    if outcome.tag != "skipped":
        outcome.set("type", one_line(row.cause if row.status == "fail" and row.cause else row.status))
        outcome.text = printable("\n\n".join([message, *map(_diagnosis, related)]))


def _add_verdict(root: Element, merged: Merged) -> None:
    """A run that is incomplete or empty must not look green."""
    verdict = merged.verdict
    if verdict.problems or verdict.exit_status > 1:
        problems = verdict.problems or [merged.headline]
        suite = SubElement(root, "testsuite", name="run")
        case = SubElement(suite, "testcase", classname="run", name="is complete")
        error = SubElement(case, "error", message=one_line(problems[0]), type="incomplete")
        error.text = printable("\n".join(problems))


def _diagnosis(finding: FindingRecord) -> str:
    facts = finding_facts(finding) + finding_steps(finding)
    lead = f"A finding of this kind, measured on its simplest case: {finding.summary}"
    return "\n".join([lead, *(f"{name}: {text}" for name, text in facts)])
