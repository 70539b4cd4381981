"""The commands that run kernels: `verify`, `perf` and `audit`."""

import logging
import shlex
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from rope_bench._cases.selection import Command, Selection, parse_settings, select
from rope_bench._cli import options
from rope_bench._cli.answering import answer
from rope_bench._cli.reporting import present
from rope_bench._devices import DEFAULT_CACHE
from rope_bench._errors import UsageError
from rope_bench._paths import typed_path
from rope_bench._reports.brief import Brief
from rope_bench._reports.console import Terminal, say, say_unwrapped
from rope_bench._reports.saving import new_results_path, refuse_bad_exports
from rope_bench._reports.text import one_line
from rope_bench._runs.request import (
    DEFAULT_SECONDS,
    DEFAULT_TIMEOUT,
    Request,
    request_for,
    timing_after,
    timing_path,
)
from rope_bench._stages.explanation import TRACE
from rope_bench._wording import counted
from rope_bench._workers.forkserver import fork_server

if TYPE_CHECKING:
    from rope_bench._reports.merged import Merged

_Faults = Annotated[list[str] | None, typer.Argument(metavar="[FAULT]...", help="Only these faults.")]
_Failures = Annotated[int, typer.Option("--max-failures", metavar="N", help="Stop a fault after N failures.")]
_Allclose = Annotated[bool, typer.Option(help="Also find what allclose would catch, which takes longest.")]


def verify(
    backends: options.Backends = None,
    declare: options.Declare = None,
    suites: options.Suites = None,
    models: options.Models = None,
    settings: options.Settings = None,
    cases: options.Cases = None,
    shard: options.Shard = None,
    timed: options.Perf = False,
    workloads: options.Workloads = None,
    device: options.Device = None,
    arithmetic: options.Arithmetic = None,
    angles: options.Angles = None,
    known_failures: options.KnownFailures = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    max_failures: options.MaxFailures = None,
    jobs: options.Jobs = None,
    no_isolate: options.NoIsolate = False,
    verbose: options.Trace = False,
    out: options.Out = None,
    resume: options.Resume = False,
    csv: options.Csv = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    junit: options.Junit = None,
    json: options.Json = None,
    details: options.Details = False,
) -> None:
    """Check kernels against the float64 oracle, and say why they fail. The default suite is `standard`."""
    answer(json, partial(_run, "verify", **locals()))


def perf(
    backends: options.Backends = None,
    declare: options.Declare = None,
    suites: options.Suites = None,
    models: options.Models = None,
    settings: options.Settings = None,
    cases: options.Cases = None,
    shard: options.Shard = None,
    device: options.Device = None,
    cache: options.Cache = DEFAULT_CACHE,
    seconds: options.Seconds = DEFAULT_SECONDS,
    arithmetic: options.Arithmetic = None,
    angles: options.Angles = None,
    known_failures: options.KnownFailures = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    max_failures: options.MaxFailures = None,
    no_isolate: options.NoIsolate = False,
    verbose: options.Trace = False,
    out: options.Out = None,
    resume: options.Resume = False,
    csv: options.Csv = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    junit: options.Junit = None,
    json: options.Json = None,
    details: options.Details = False,
) -> None:
    """Check, then time, kernels against a copy of the same bytes. The default suite is `workloads`."""
    answer(json, partial(_run, "perf", **locals()))


def _run(
    command: Command, out: Path | None, resume: bool, verbose: bool, details: bool, **given: Any
) -> Brief:
    if verbose:
        TRACE.setLevel(logging.DEBUG)
        TRACE.handlers = [logging.StreamHandler()]
    if resume and not out:
        raise UsageError("--resume needs --out, the results file to finish")
    exports = {name: given.pop(name) for name in ("csv", "markdown", "junit", "html")}
    json, timed, workloads = given.pop("json"), given.pop("timed", False), given.pop("workloads", None) or ()
    given |= {name: given[name] or () for name in ("backends", "suites", "models", "settings", "cases")}
    given |= {"settings": parse_settings(given["settings"]), "isolate": not given.pop("no_isolate")}
    given["declare"] = " ".join(given["declare"] or ())
    request = request_for(command, **given)
    timing = (
        timing_after(request, workloads, given["models"], given["settings"]) if timed or workloads else None
    )
    named = filter(None, (*given["suites"], *workloads, *given["models"], given["known_failures"]))
    inputs = [*(typed_path(str(name)) for name in named), *(spec.file for spec in request.specs if spec.file)]
    with nullcontext(out) if out else new_results_path(command, request.shard) as path:
        runs = [(request, path), (timing, timing_path(path, resume))] if timing else [(request, path)]
        files = [file for _, file in runs]
        refuse_bad_exports([*files, *inputs], exports | {"json": json})
        merged = _execute(runs, resume)
    return present(merged, files[: len(merged.files)], exports, details)


def _execute(runs: list[tuple[Request, Path]], resume: bool) -> "Merged":
    console, progress, (request, path) = Terminal(), RunProgress(), runs[0]
    for remark in request.selection.remarks:
        say(console, remark)
    try:
        with fork_server(request.isolate) as server, progress.bars:
            # pandas loads here, while the fork server is loading torch.
            from rope_bench._runs.gate import execute_in_turn

            return execute_in_turn(runs, resume, progress, server)
    except KeyboardInterrupt:
        if path.exists() and path.stat().st_size:
            flags = shlex.join(["--out", str(path), "--resume"])
            say_unwrapped(console, f"Interrupted. The finished rows are in {path}; {flags} finishes the run.")
        raise


def audit(
    names: _Faults = None,
    suites: options.Suites = None,
    device: options.Device = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    max_failures: _Failures = 3,
    jobs: options.Jobs = None,
    allclose: _Allclose = True,
    json: options.Json = None,
    details: options.Details = False,
) -> None:
    """Run a suite against the planted faults. The default is `standard`, and `limits` for faults of size."""
    from rope_bench._audit import running, summary

    def work() -> Brief:
        faults = running.planted_faults(names or ())
        request = Request(
            command="verify",
            specs=(),
            selection=select("verify", suites) if suites else Selection([], []),
            device=device,
            timeout=timeout,
            max_failures=max_failures,
            jobs=jobs,
        )
        with RunProgress().bars as bars:
            bar = bars.add_task("faults", total=len(faults), failures="")
            results = running.audit(request, faults, allclose, lambda _: bars.advance(bar))
        return summary.print_audit(Terminal(), results, details)

    answer(json, work)


class RunProgress:
    """A bar on a terminal, and one line for each backend elsewhere."""

    def __init__(self) -> None:
        self._console = console = Terminal(stderr=True)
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
        self._failures: Counter[str] = Counter()

    def start(self, label: str, total: int) -> None:
        self._tasks[label] = self.bars.add_task(one_line(label), total=total, start=False, failures="")
        if not self._console.is_terminal:
            say(self._console, f"{label}: {counted(total, 'case')} to run")

    def advance(self, label: str, failed: bool) -> None:
        if failed:
            self._failures[label] += 1
        count = self._failures[label]
        self.bars.start_task(self._tasks[label])
        self.bars.update(self._tasks[label], advance=1, failures=f"{count} failed" if count else "")
