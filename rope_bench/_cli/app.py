"""The `rope-bench` command."""

import io
import signal
import sys
import traceback
import warnings
from typing import Annotated, Any

import typer

from rope_bench._cli import inspecting, listing, reporting, running
from rope_bench._cli.answering import OWN_FAULT, AnsweringCommand
from rope_bench._errors import HarnessFault, UsageError
from rope_bench._reports.console import Terminal, say_line
from rope_bench._version import __version__

_HELP = ["-h", "--help"]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": _HELP},
    epilog="Exit status: 0 passed; 1 a failure or a regression; 2 bad usage or input; 3 could not run; "
    "4 a fault in rope-bench.",
)
for command in (
    running.verify,
    running.perf,
    inspecting.inspect,
    inspecting.inspect_model,
    reporting.report,
    reporting.compare,
    running.audit,
    listing.backends,
    listing.suites,
):
    app.command(cls=AnsweringCommand)(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rope-bench {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Is a RoPE kernel right? If not, why? How close is it to the hardware's limit?"""


def _command() -> Any:
    root: Any = typer.main.get_command(app)
    for command in (root, *root.commands.values()):
        for option in command.get_params(typer.Context(command, help_option_names=_HELP)):
            if getattr(option, "is_flag", False):
                option.metavar = ""  # or the help shows <bool>, as if it took a value
    return root


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # ± and µ must not end a run in an ASCII locale
    errors = Terminal(stderr=True)
    warnings.showwarning = lambda message, *_: say_line(errors, f"warning: {message}", "yellow")
    # A CI runner cancels with SIGTERM, which should end as tidily as Ctrl-C: typer exits with 130.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _command()(prog_name="rope-bench")
    except UsageError as error:
        say_line(errors, f"error: {error}", "red")
        sys.exit(2)
    except Exception as error:
        print(error if isinstance(error, HarnessFault) else traceback.format_exc(), file=sys.stderr)
        say_line(errors, f"error: {OWN_FAULT}", "red")
        sys.exit(4)
