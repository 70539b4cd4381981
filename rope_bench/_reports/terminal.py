"""The summary that ends a run."""

from collections.abc import Sequence

from rich.console import Console

from rope_bench._reports import accuracy, overview
from rope_bench._reports.console import STYLES, heading, print_table, say, say_unwrapped
from rope_bench._reports.hardware import hardware_table
from rope_bench._reports.merged import merge
from rope_bench._reports.precision import precision_lines
from rope_bench._reports.text import one_line
from rope_bench._reports.throughput import throughput_tables
from rope_bench._results.reading import StoredRun
from rope_bench._results.records import FindingRecord


def print_summary(console: Console, runs: Sequence[StoredRun], *, whole: bool = True) -> None:
    merged = merge(runs, whole=whole)
    verified, perf = merged.rows_of("verify"), merged.rows_of("perf")
    for table in (
        overview.backend_table(merged),
        accuracy.unsupported_table(merged.rows),
        accuracy.error_table(verified),
        *throughput_tables(perf),
        hardware_table(perf),
    ):
        print_table(console, table)
    for title, lines in (("Precision", precision_lines(verified)), ("Notes", overview.note_lines(merged))):
        if lines:
            heading(console, title)
        for line in lines:
            say_unwrapped(console, one_line(line), indent=2)
    for line in overview.not_tested_lines(merged):
        console.print()
        say_unwrapped(console, one_line(line))
    print_table(console, accuracy.unexplained_table(merged.rows, merged.findings))
    if merged.findings:
        heading(console, "Findings")
    for number, finding in enumerate(merged.findings):
        if number:
            console.print()
        _print_finding(console, finding)
    console.print()
    for problem in merged.verdict.problems:
        say_unwrapped(console, one_line(problem), "yellow")
    say_unwrapped(console, merged.verdict.headline, f"bold {STYLES[merged.verdict.tone]}")


def _print_finding(console: Console, finding: FindingRecord) -> None:
    say(console, overview.finding_title(finding), "bold red", indent=2)
    say(console, finding.summary, indent=4)
    for name, text in overview.finding_facts(finding):
        say_unwrapped(console, f"{name}: {one_line(text)}", indent=4)
    for name, code in (("passes if declared", finding.declaration), ("reproduce", finding.command)):
        if code:
            say(console, f"{name}:", indent=4)
            say_unwrapped(console, code, "cyan", indent=6)
