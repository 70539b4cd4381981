"""`report` and `compare`. pandas is imported inside them, so that `--help` stays quick."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rope_bench._cli import options
from rope_bench._cli.answering import answer
from rope_bench._reports.brief import Brief
from rope_bench._reports.console import Terminal, say_unwrapped
from rope_bench._reports.saving import refuse_bad_exports

if TYPE_CHECKING:
    from rope_bench._reports.merged import Merged

_MORE = "--details prints all the tables."
_THRESHOLD = "The smallest change of time that counts. Default: 0.03, which is 3%."


def report(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Results files: runs, or a run's shards.")
    ],
    csv: options.Csv = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    junit: options.Junit = None,
    json: options.Json = None,
    details: options.Details = False,
) -> None:
    """Merge stored runs into one verdict, and export them. Several devices give a hardware comparison."""
    exports = {"csv": csv, "markdown": markdown, "junit": junit, "html": html}

    def work() -> Brief:
        refuse_bad_exports(files, exports | {"json": json})
        return present(read_whole(files), files, exports, details, stored_now=False)

    answer(json, work)


def read_whole(files: Sequence[Path]) -> "Merged":
    from rope_bench._reports.merged import Merged
    from rope_bench._results.reading import read_run

    return Merged([read_run(file) for file in files])


def present(
    merged: "Merged",
    files: Sequence[Path],
    exports: Mapping[str, Path | None],
    details: bool,
    stored_now: bool = True,
) -> Brief:
    from rope_bench._reports.brief_terminal import print_brief
    from rope_bench._reports.briefing import brief_of
    from rope_bench._reports.exports import write_exports
    from rope_bench._reports.terminal import print_answers, print_summary

    console, brief = Terminal(), brief_of(merged, files)
    try:
        write_exports(merged, **exports)
        if details:
            print_summary(console, merged)
        elif merged.answers:
            print_answers(console, merged, details=False)
        else:
            print_brief(console, brief)
            console.print()
    finally:
        if stored_now:
            say_unwrapped(console, f"Results: {shlex.join(brief.files)}", "dim")
    if not details:
        command = shlex.join(["rope-bench", "report", "--details", *brief.files])
        say_unwrapped(console, f"More detail: {command}" if stored_now else _MORE, "dim")
    return brief


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The baseline's results file.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The candidate's results file.")],
    threshold: Annotated[float | None, typer.Option(metavar="SHARE", help=_THRESHOLD)] = None,
    json: options.Json = None,
    details: options.Details = False,
) -> None:
    """Say what got slower or began to fail, and exit with 1 if anything did. Two devices get no verdict."""
    from rope_bench._reports.compare import DEFAULT_THRESHOLD, Comparison
    from rope_bench._reports.compare_brief import brief_of_comparison, print_changes
    from rope_bench._reports.compare_terminal import print_comparison
    from rope_bench._results.reading import read_run

    def work() -> Brief:
        refuse_bad_exports([old, new], {"json": json})
        share = DEFAULT_THRESHOLD if threshold is None else threshold
        comparison = Comparison(read_run(old), read_run(new), threshold=share)
        console, brief = Terminal(), brief_of_comparison(comparison, [old, new])
        if details:
            print_comparison(console, comparison)
        else:
            print_changes(console, brief)
            say_unwrapped(console, f"\n{_MORE}", "dim")
        return brief

    answer(json, work)
