"""GitHub-flavoured Markdown, for a CI job's summary."""

import re
from collections.abc import Iterator

from rope_bench._reports import accuracy, overview
from rope_bench._reports.advice import choice_table
from rope_bench._reports.answers import Answer
from rope_bench._reports.merged import Merged
from rope_bench._reports.speed_tables import hardware_table, throughput_tables
from rope_bench._reports.standings import summary_of
from rope_bench._reports.table import Cell, Table, split_at_code
from rope_bench._reports.text import joined, one_line, printable
from rope_bench._results.records import FindingRecord

# Inline markup, what starts a block, and the punctuation that makes a link or an emoji.
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#@]|^[-+=]|(?<=\d)[.)](?= )|:(?=[\w/])|(?<=www)\.")


def markdown_summary(merged: Merged) -> str:
    if merged.answers:
        return "\n\n".join(block for answer in merged.answers for block in _answer(answer) if block) + "\n"
    verified, perf = merged.rows_of("verify"), merged.rows_of("perf")
    blocks = [f"## rope-bench {_escaped(merged.verdict.headline)}", _bullets(merged.verdict.problems)]
    summary = summary_of(merged)
    lines = [f"{name} {outcome} {text}" for name, outcome, _, text in summary.standings]
    blocks += [*map(_escaped, summary.hardware), _bullets(lines), *_table(choice_table(summary.choices))]
    blocks += map(_escaped, [*summary.advice, *summary.captions])
    if merged.findings:
        blocks += ["### Findings", *(block for finding in merged.findings for block in _finding(finding))]
    blocks += _table(accuracy.unexplained_table(merged.rows, merged.findings))
    blocks += _table(overview.not_tested_table(merged))
    for table in (hardware_table(perf), accuracy.error_table(verified), *throughput_tables(perf)):
        blocks += _table(table)
    if lines := accuracy.precision_lines(verified):
        blocks += ["### Error against position", _bullets(lines)]
    if lines := overview.note_lines(merged):
        blocks += ["### Notes", _bullets(lines)]
    blocks += [*_table(overview.backend_table(merged)), *_table(accuracy.unsupported_table(merged.rows))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _answer(answer: Answer) -> Iterator[str]:
    yield f"## rope-bench {_escaped(answer.headline)}"
    for cause, sentence, facts in answer.mistakes:
        yield f"**{_escaped(cause)}**: {_escaped(sentence)}"
        yield _bullets([f"{name}: {text}" for name, text in facts])
    yield from map(_escaped, answer.lines)
    if answer.config:
        yield _code(answer.config, "json")
    yield from _table(answer.uses)
    if answer.remarks:
        yield from ("### Notes", _bullets(answer.remarks))


def _escaped(text: str) -> str:
    parts = enumerate(split_at_code(one_line(text).strip()))
    return "".join(f"`{part}`" if place % 2 else _MARKUP.sub(r"\\\g<0>", part) for place, part in parts)


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_escaped(line)}" for line in lines)


def _code(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def _finding(finding: FindingRecord) -> Iterator[str]:
    yield f"#### {_escaped(overview.finding_title(finding))}"
    yield _escaped(finding.summary)
    yield _bullets([f"{name}: {text}" for name, text in overview.finding_facts(finding)])
    for name, code in overview.finding_steps(finding):
        yield from (f"{name.capitalize()}:", _code(code, "sh" if code == finding.command else "python"))


def _table(table: Table | None) -> list[str]:
    if not table:
        return []
    lines = [
        [_escaped(name) for name in (table.grouped_by, *table.columns)],
        [":--" if side == "<" else "--:" for side in f"<{table.align}"],
    ]
    for group in table.groups:
        for number, row in enumerate(group.rows):
            lines.append(["" if number else _escaped(group.heading), *map(_cell, row)])
    if not table.groups[0].heading:
        lines = [line[1:] for line in lines]
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return [f"### {_escaped(table.title)}", body, _bullets(table.captions)]


def _cell(cell: Cell) -> str:
    text = f"**{_escaped(cell.text)}**" if cell.tone == "bad" else _escaped(cell.text)
    return joined(text, _escaped(cell.detail), by="<br>")
