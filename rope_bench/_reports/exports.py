"""Files made from stored runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import pandas as pd

from rope_bench._reports.junit import junit_xml
from rope_bench._reports.markdown import markdown_summary
from rope_bench._reports.merged import merge
from rope_bench._reports.overview import not_tested_line
from rope_bench._reports.saving import saved
from rope_bench._reports.text import printable
from rope_bench._results.reading import StoredRun, flat_rows


def write_exports(
    runs: Sequence[StoredRun],
    *,
    csv: Path | None = None,
    html: Path | None = None,
    markdown: Path | None = None,
    junit: Path | None = None,
    whole: bool = True,
) -> None:
    if csv:
        with saved("csv", csv) as file:
            _write_csv(runs, file)
    if not (html or markdown or junit):
        return
    merged = merge(runs, whole=whole)
    if markdown:
        with saved("markdown", markdown) as file:
            file.write(markdown_summary(merged))
    if junit:
        with saved("junit", junit) as file:
            file.write(junit_xml(merged))
    if html:
        # matplotlib takes longer to import than the other reports take to write.
        from rope_bench._reports.html import html_page

        with saved("html", html) as file:
            file.write(html_page(merged))


def _write_csv(runs: Sequence[StoredRun], file: TextIO) -> None:
    rows = flat_rows(runs)
    lines = {(b.backend, b.device): not_tested_line(b) for run in runs for b in run.backends}
    # Once for each backend, on its first row.
    owners = zip(rows["backend"], rows["device"], strict=True)
    rows["not_tested"] = pd.Series([lines.pop(owner, None) for owner in owners], dtype="str")
    for name, column in rows.items():
        if isinstance(column.dtype, pd.StringDtype):
            rows[name] = column.map({text: _inert(text) for text in column.dropna().unique()})
    rows.to_csv(file, index=False, lineterminator="\n")


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
