"""A progress bar on a terminal, and one line for each backend elsewhere."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from rope_bench._reports.console import say
from rope_bench._reports.text import one_line
from rope_bench._wording import counted


class RunProgress:
    def __init__(self, console: Console) -> None:
        self._console = console
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[failures]}", style="red"),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._tasks: dict[str, TaskID] = {}
        self._failures: dict[str, int] = {}

    def start(self, label: str, total: int) -> None:
        self._tasks[label] = self.bars.add_task(one_line(label), total=total, start=False, failures="")
        if not self._console.is_terminal:
            say(self._console, f"{label}: {counted(total, 'case')} to run")

    def advance(self, label: str, failed: bool) -> None:
        count = self._failures[label] = self._failures.get(label, 0) + failed
        self.bars.start_task(self._tasks[label])
        self.bars.update(self._tasks[label], advance=1, failures=f"{count} failed" if count else "")
