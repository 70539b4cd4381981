"""Text and tables on a terminal. Everything goes through `Text`, which is never read as markup."""

import itertools
import os
import textwrap
from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from rope_bench._reports.table import Cell, Table, Tone
from rope_bench._reports.text import one_line, printable

STYLES: dict[Tone, str] = {"plain": "", "good": "green", "bad": "red", "warn": "yellow", "muted": "dim"}
_GAP = 2
_NARROWEST = 12


class Terminal(Console):
    """Outlives its reader, so that `| head` costs a run neither its files nor its exit status."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        # Python would fail on what is still buffered when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def say(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    """Wrapped between words at the console's width."""
    for line in _wrapped(printable(text), max(console.width - indent, _NARROWEST)):
        say_unwrapped(console, line, style, indent)


def say_line(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    """One line in a log, to be searched for. A terminal would break it mid-word, so there it is wrapped."""
    (say if console.is_terminal else say_unwrapped)(console, text, style, indent)


def say_unwrapped(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    """As it is however long, so that it can be pasted."""
    console.print(Text(" " * indent) + Text(printable(text), style), soft_wrap=True)


def say_item(console: Console, text: str, lead: str = "", style: str = "") -> None:
    """An entry of a list, with a hanging indent. `lead` comes before the text, in `style`."""
    lead = one_line(lead)
    first, *rest = _wrapped(lead + one_line(text), max(console.width - 4, _NARROWEST))
    console.print(Text.assemble("  ", (first[: len(lead)], style), first[len(lead) :]), soft_wrap=True)
    for line in rest:
        say_unwrapped(console, line, indent=4)


def heading(console: Console, title: str) -> None:
    console.print()
    say(console, title, "bold")


def print_table(console: Console, table: Table | None) -> None:
    if not table:
        return
    heading(console, table.title)
    indent = 4 if table.groups[0].heading else 2
    header = [Cell(name, "muted") for name in table.columns]
    widths = _widths(table, console.width - indent)
    print_row(console, header, table.align, widths, indent)
    for group in table.groups:
        if group.heading:
            say(console, one_line(group.heading), "cyan", indent=2)
        for row in group.rows:
            print_row(console, row, table.align, widths, indent)
    for caption in table.captions:
        say(console, caption, "dim", indent=2)


def print_row(
    console: Console, row: Sequence[Cell], align: str, widths: Sequence[int], indent: int = 0
) -> None:
    """A cell with a word that is too long for its column goes above the row; the last cell goes below it."""
    apart = [place for place, cell in enumerate(row) if _longest_word(cell.text) > widths[place]]
    kept = [Cell(cell.detail, "muted") if place in apart else cell for place, cell in enumerate(row)]
    last = len(row) - 1
    for cell in (row[place] for place in apart if place != last):
        say(console, one_line(cell.text), STYLES[cell.tone], indent)
    for parts in itertools.zip_longest(*map(_cell_lines, kept, widths), fillvalue=Text()):
        line = Text(" " * indent)
        for part, side, width in zip(parts, align, widths, strict=True):
            padding = " " * (width - part.cell_len)
            line += Text.assemble(*((part, padding) if side == "<" else (padding, part)), " " * _GAP)
        line.rstrip()
        console.print(line, soft_wrap=True)
    if last in apart:
        say(console, one_line(row[last].text), STYLES[row[last].tone], indent + _GAP)


def _cell_lines(cell: Cell, width: int) -> list[Text]:
    parts = (cell.text, STYLES[cell.tone]), (cell.detail, "dim")
    return [Text(line, style) for text, style in parts if text for line in _wrapped(one_line(text), width)]


def _wrapped(text: str, width: int) -> list[str]:
    wrapper = textwrap.TextWrapper(max(width, 1), break_long_words=False, break_on_hyphens=False)
    return [line for paragraph in text.split("\n") for line in wrapper.wrap(paragraph) or [""]]


def _longest_word(text: str) -> int:
    return max(map(cell_len, one_line(text).split()), default=0)


def _widths(table: Table, room: int) -> list[int]:
    """One set of widths for all groups. Unlike rich's layout, it splits neither a number nor a name."""
    widths, least = [], []
    for place, (name, side) in enumerate(zip(table.columns, table.align, strict=True)):
        cells = [row[place] for group in table.groups for row in group.rows]
        texts = {one_line(text) for cell in cells for text in (cell.text, cell.detail)}
        widths.append(max(map(cell_len, (name, *texts))))
        unbroken = map(cell_len, texts) if side == ">" else (_NARROWEST, *map(_longest_word, texts))
        least.append(max(_longest_word(name), *unbroken))
    squeezed = [_NARROWEST if side == "<" else width for side, width in zip(table.align, least, strict=True)]
    for limits in (least, squeezed):
        for _ in range(sum(widths) + _GAP * (len(widths) - 1) - room):
            if loose := [place for place, width in enumerate(widths) if width > limits[place]]:
                widths[max(loose, key=widths.__getitem__)] -= 1
    return widths
