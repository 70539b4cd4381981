"""`backends` and `suites`."""

from typing import Annotated

import typer
from rich.console import Console

from rope_bench._bindings.spec import BUILT_IN, Spec, parse_specs, registered
from rope_bench._cases.case import FEATURES
from rope_bench._cases.planning import plan
from rope_bench._cases.scope import Scope
from rope_bench._cases.selection import select
from rope_bench._cases.suite import Suite, builtin_suites, load_suite
from rope_bench._cli import options
from rope_bench._errors import Unavailable, UsageError
from rope_bench._reports.console import Terminal, print_row, say
from rope_bench._reports.table import Cell, Tone
from rope_bench._reports.text import joined
from rope_bench._runs.request import Request
from rope_bench._wording import counted
from rope_bench._workers.forkserver import ForkServer, fork_server

_NAME_WIDTH = 18
_Suite = Annotated[str | None, typer.Argument(metavar="[SUITE]", help="Show this suite's grids and axes.")]


def backends(chosen: options.Backends = None, device: options.Device = None) -> None:
    """Show what can run here, proved by running a kernel, and what the rest need."""
    names = dict.fromkeys([*BUILT_IN, *sorted(registered().names)])
    specs = parse_specs(chosen) if chosen else [Spec(name, name) for name in names]
    request = Request(command="verify", specs=specs, selection=select("verify", ["smoke"]), device=device)
    console, working = Terminal(), True
    with fork_server() as server:
        for spec in specs:
            try:
                works, words = _proved(request, spec, server)
            except UsageError as error:
                if chosen:
                    raise
                works, words = False, str(error).removeprefix(f"{spec.text}: ")
            _entry(console, spec.label, words, "good" if works else "muted")
            working &= works
    raise typer.Exit(0 if working or not chosen else 3)


def _proved(request: Request, spec: Spec, server: ForkServer | None) -> tuple[bool, str]:
    from rope_bench._diagnosis.in_parent.checking import checked
    from rope_bench._runs.track import Track

    track = Track(request, spec, server, None)
    if track.unavailable or not track.plan:
        return False, f"unavailable: {track.unavailable or 'it supports no case of smoke'}"
    try:
        result, about = checked(track.worker, track.plan[0].case), track.description
    except Unavailable as error:
        return False, f"unavailable: {error}"
    track.worker.close()
    if result.status != "pass":
        return False, f"opens on {about.device}, but a first case ends in {result.status}: {result.reason}"
    how = "interpreted" if about.interpreted or result.interpreted else ""
    return True, f"runs on {about.device} ({joined(about.library, about.driver, how, by='; ')})"


def suites(name: _Suite = None) -> None:
    """Show what each suite covers, with its cases for a backend that supports everything."""
    console = Terminal()
    if not name:
        for suite in map(load_suite, builtin_suites()):
            _describe(console, suite)
        return
    select("verify", [name])  # refuses what a run would refuse
    _describe(console, suite := load_suite(name))
    for grid in suite.grids:
        sampled = f"{grid.sample} sampled" if grid.sample else ""
        device = f"{grid.device} only" if grid.device else ""
        say(console, joined(grid.name, sampled, device), "bold", indent=2)
        values = {axis: ", ".join(map(str, dict.fromkeys(own))) for axis, own in grid.axes.items()}
        say(console, "; ".join(f"{axis} = {text}" for axis, text in values.items()), indent=4)


def _describe(console: Console, suite: Suite) -> None:
    kinds = ("cpu", "gpu") if any(grid.device for grid in suite.grids) else ("cpu",)
    counts = [len(plan(suite.grids, Scope(kind, {}, True, lambda _: None, FEATURES))) for kind in kinds]
    cpu, gpu = counts[0], counts[-1]
    size = counted(cpu, "case") + (f" on a CPU, {gpu:,} on a GPU" if gpu != cpu else "")
    _entry(console, suite.name, f"{suite.description} {size}.".strip(), "plain")


def _entry(console: Console, name: str, words: str, tone: Tone) -> None:
    print_row(console, [Cell(name, tone), Cell(words)], "<<", [_NAME_WIDTH, console.width - _NAME_WIDTH - 2])
