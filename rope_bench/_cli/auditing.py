"""`audit`."""

import signal
from typing import Annotated

import typer

from rope_bench._audit.catalogue import planted_faults
from rope_bench._cases.selection import Selection, select
from rope_bench._cli import options
from rope_bench._cli.progress import RunProgress
from rope_bench._reports.console import STYLES, Terminal, print_table, say, say_line
from rope_bench._runs.request import DEFAULT_TIMEOUT, Request

_Faults = Annotated[
    list[str] | None, typer.Argument(metavar="[FAULT]...", help="Only these faults.", show_default=False)
]
_Failures = Annotated[int, typer.Option("--max-failures", metavar="N", help="Stop a fault after N failures.")]
_Allclose = Annotated[bool, typer.Option(help="Also find what allclose would catch, which takes longest.")]


def audit(
    names: _Faults = None,
    suites: options.Suites = None,
    device: options.Device = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    max_failures: _Failures = 3,
    jobs: options.Jobs = None,
    allclose: _Allclose = True,
) -> None:
    """Run a suite against the planted faults. The default is `standard`, and `limits` for faults of size."""
    from rope_bench._audit import running, summary

    faults = planted_faults(names or ())
    request = Request(
        command="verify",
        specs=(),
        selection=select("verify", suites) if suites else Selection([], []),
        device=device,
        timeout=timeout,
        max_failures=max_failures,
        jobs=jobs,
    )
    console, progress = Terminal(), RunProgress(Terminal(stderr=True))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress.bars:
            bar = progress.bars.add_task("faults", total=len(faults), failures="")
            results = running.audit(request, faults, allclose, lambda _: progress.bars.advance(bar))
    except KeyboardInterrupt:
        raise typer.Exit(options.INTERRUPTED) from None
    print_table(console, summary.audit_table(results))
    console.print()
    for line in summary.remarks(results):
        say(console, line)
    ran = [result for result in results if not result.not_run]
    status = (
        3 if not ran else int(any(result.named != result.fault.cause or result.false_alarm for result in ran))
    )
    headline = f"{('PASSED', 'FAILED', '', 'NOTHING RAN')[status]}: {summary.totals(results)}"
    say_line(console, headline, f"bold {STYLES['bad' if status else 'good']}")
    raise typer.Exit(status)
