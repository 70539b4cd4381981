"""Files made from stored runs."""

from pathlib import Path
from typing import TextIO

import pandas as pd

from rope_bench._reports.junit import junit_xml
from rope_bench._reports.markdown import markdown_summary
from rope_bench._reports.merged import Merged
from rope_bench._reports.overview import not_tested_line
from rope_bench._reports.saving import saved
from rope_bench._reports.text import printable
from rope_bench._results.reading import flat_rows


def write_exports(merged: Merged, **paths: Path | None) -> None:
    """Each keyword is a kind of export."""
    for kind, path in paths.items():
        if path:
            with saved(kind, path) as file:
                if kind == "csv":
                    _write_csv(merged, file)
                else:
                    file.write(_DOCUMENTS[kind](merged))


def _html(merged: Merged) -> str:
    # matplotlib takes longer to import than the other reports take to write.
    from rope_bench._reports.html import html_page

    return html_page(merged)


_DOCUMENTS = {"html": _html, "markdown": markdown_summary, "junit": junit_xml}


def _write_csv(merged: Merged, file: TextIO) -> None:
    rows, kernels = flat_rows(merged.files), [] if merged.answers else merged.backends
    lines = {(merged.names[record.backend], record.device): not_tested_line(record) for record in kernels}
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
