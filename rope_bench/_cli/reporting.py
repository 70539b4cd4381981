"""`report` and `compare`. pandas is imported inside them, so that `--help` stays quick."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from rope_bench._cli import options
from rope_bench._reports.console import Terminal
from rope_bench._reports.saving import refuse_bad_exports

_THRESHOLD = "The smallest change of time that counts. Default: 0.03, which is 3%."


def report(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Results files: runs, or a run's shards.")
    ],
    csv: options.Csv = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    junit: options.Junit = None,
) -> None:
    """Merge stored runs into tables and exports. Timings from several devices give a hardware comparison."""
    exports = {"csv": csv, "markdown": markdown, "junit": junit, "html": html}
    refuse_bad_exports(files, exports)
    present(files, exports, whole=True)


def present(files: Sequence[Path], exports: Mapping[str, Path | None], whole: bool) -> None:
    from rope_bench._reports.exports import write_exports
    from rope_bench._reports.merged import Merged
    from rope_bench._reports.terminal import print_summary
    from rope_bench._results.reading import read_run

    merged = Merged([read_run(file) for file in files], whole=whole)
    write_exports(merged, **exports)
    print_summary(Terminal(), merged)
    raise typer.Exit(merged.verdict.exit_status)


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The baseline's results file.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The candidate's results file.")],
    threshold: Annotated[float | None, typer.Option(metavar="SHARE", help=_THRESHOLD)] = None,
) -> None:
    """Say what got slower or began to fail, and exit with 1 if anything did. Two devices get no verdict."""
    from rope_bench._reports.compare import DEFAULT_THRESHOLD, Comparison
    from rope_bench._reports.compare_terminal import print_comparison
    from rope_bench._results.reading import read_run

    share = DEFAULT_THRESHOLD if threshold is None else threshold
    comparison = Comparison(read_run(old), read_run(new), threshold=share)
    print_comparison(Terminal(), comparison)
    raise typer.Exit(comparison.exit_status)
