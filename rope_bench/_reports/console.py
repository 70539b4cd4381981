"""Text and tables on a terminal. Everything goes through `Text`, which is never read as markup."""

import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from rope_bench._reports.table import Cell, Table, Tone
from rope_bench._reports.text import one_line, printable

STYLES: dict[Tone, str] = {"plain": "", "good": "green", "bad": "red", "warn": "yellow", "muted": "dim"}
_GAP = 2
_NARROWEST = 12


def say(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    """Wrapped at the console's width."""
    for line in Text(printable(text), style).wrap(console, max(console.width - indent, _NARROWEST)):
        line.rstrip()
        console.print(Text(" " * indent) + line, soft_wrap=True)


def say_unwrapped(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    """On one line however long, so that it can be pasted or searched for."""
    console.print(Text(" " * indent) + Text(printable(text), style), soft_wrap=True)


def heading(console: Console, title: str) -> None:
    console.print()
    say(console, title, "bold")


def print_table(console: Console, table: Table) -> None:
    if not table:
        return
    heading(console, table.title)
    indent = 4 if table.groups[0].heading else 2
    widths = _widths(table, console.width - indent)
    _print_rows(console, [[Cell(name, "muted") for name in table.columns]], table.align, widths, indent)
    for group in table.groups:
        if group.heading:
            say(console, one_line(group.heading), "cyan", indent=2)
        _print_rows(console, group.rows, table.align, widths, indent)
    for caption in table.captions:
        say(console, caption, "dim", indent=2)


def _widths(table: Table, room: int) -> list[int]:
    """One set of widths for all groups. Words wrap where room is short; numbers never do."""
    widths = [cell_len(name) for name in table.columns]
    for group in table.groups:
        for row in group.rows:
            needed = (max(cell_len(one_line(cell.text)), cell_len(one_line(cell.detail))) for cell in row)
            widths = list(map(max, widths, needed))
    words = [place for place, side in enumerate(table.align) if side == "<"]
    for _ in range(sum(widths) + _GAP * (len(widths) - 1) - room):
        widest = max(words, key=lambda place: widths[place])
        if widths[widest] <= _NARROWEST:
            break
        widths[widest] -= 1
    return widths


def _print_rows(console: Console, rows: list[list[Cell]], align: str, widths: list[int], indent: int) -> None:
    grid = rich.table.Table.grid(padding=(0, _GAP, 0, 0))
    for side, width in zip(align, widths, strict=True):
        grid.add_column(justify="left" if side == "<" else "right", width=width, overflow="fold")
    for row in rows:
        grid.add_row(*map(_cell_text, row))
    options = console.options.update(width=indent + sum(widths) + _GAP * len(widths))
    for segments in console.render_lines(Padding(grid, (0, 0, 0, indent)), options, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _cell_text(cell: Cell) -> Text:
    text = Text.assemble((one_line(cell.text), STYLES[cell.tone]))
    return text.append("\n" + one_line(cell.detail), "dim") if cell.detail else text
