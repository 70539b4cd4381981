"""All the tables of a run, for `--details`, and the answers of `inspect`."""

from rich.console import Console

from rope_bench._reports import accuracy, overview
from rope_bench._reports.advice import choice_table
from rope_bench._reports.brief_terminal import print_notes
from rope_bench._reports.console import STYLES, heading, print_table, say, say_item, say_line, say_unwrapped
from rope_bench._reports.merged import Merged
from rope_bench._reports.speed_tables import hardware_table, throughput_tables
from rope_bench._reports.standings import Summary, summary_of
from rope_bench._reports.text import one_line
from rope_bench._results.records import FindingRecord

_MISTAKES_IN_FULL = 2


def print_summary(console: Console, merged: Merged) -> None:
    if merged.answers:
        print_answers(console, merged, details=True)
        return
    summary = summary_of(merged)
    _print_standings(console, "Summary", summary)
    for caption in summary.captions:
        say(console, caption, "dim", indent=2)
    _print_details(console, merged)
    if console.is_terminal:
        # A terminal shows the end, and by now the start has scrolled away.
        _print_standings(console, "In short", summary)
    console.print()
    for problem in merged.verdict.problems:
        say_line(console, one_line(problem), "yellow")
    say_line(console, merged.verdict.headline, f"bold {STYLES[merged.verdict.tone]}")


def print_answers(console: Console, merged: Merged, details: bool) -> None:
    if len(merged.answers) > 1:
        say_line(console, f"{merged.headline}\n", f"bold {STYLES[merged.verdict.tone]}")
    for answer in merged.answers:
        say_line(console, one_line(answer.headline), f"bold {STYLES[answer.tone]}")
        for number, (cause, sentence, facts) in enumerate(answer.mistakes):
            say_item(console, sentence, f"{cause}: ", "bold red")
            for name, text in facts if details or number < _MISTAKES_IN_FULL else facts[:1]:
                say(console, f"{name}: {text}", indent=4)
        for number, line in enumerate(answer.lines):
            say_item(console, line)
            if answer.config and not number:
                say_unwrapped(console, f"it behaves as if its config were: {answer.config}", "cyan", indent=4)
        if details:
            print_table(console, answer.uses)
        print_notes(console, answer.remarks)
        console.print()


def _print_standings(console: Console, title: str, summary: Summary) -> None:
    if summary.standings:
        heading(console, title)
    for line in summary.hardware:
        say_item(console, line)
    for name, outcome, tone, text in summary.standings:
        say_item(console, text, f"{name} {outcome} ", f"bold {STYLES[tone]}")
    print_table(console, choice_table(summary.choices))
    for line in summary.advice:
        say_item(console, line)


def _print_details(console: Console, merged: Merged) -> None:
    verified, perf = merged.rows_of("verify"), merged.rows_of("perf")
    for table in (accuracy.error_table(verified), *throughput_tables(perf), hardware_table(perf)):
        print_table(console, table)
    if lines := accuracy.precision_lines(verified):
        heading(console, "Error against position")
    for line in lines:
        say_item(console, line)
    print_table(console, overview.backend_table(merged))
    print_table(console, accuracy.unsupported_table(merged.rows))
    print_table(console, overview.not_tested_table(merged))
    if merged.notes:
        heading(console, "Notes")
    for line in overview.note_lines(merged):
        say_line(console, one_line(line), indent=2)
    print_table(console, accuracy.unexplained_table(merged.rows, merged.findings))
    if merged.findings:
        heading(console, "Findings")
    for number, finding in enumerate(merged.findings):
        if number:
            console.print()
        _print_finding(console, finding)


def _print_finding(console: Console, finding: FindingRecord) -> None:
    say(console, overview.finding_title(finding), "bold red", indent=2)
    say(console, finding.summary, indent=4)
    for name, text in overview.finding_facts(finding):
        say_line(console, f"{name}: {one_line(text)}", indent=4)
    for name, code in overview.finding_steps(finding):
        say(console, f"{name}:", indent=4)
        say_unwrapped(console, code, "cyan", indent=6)
