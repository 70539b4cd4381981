"""How a command with a verdict ends: its brief as JSON, if that was asked for, and its exit status."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import typer
from typer.core import TyperCommand

from rope_bench._errors import UsageError, writing_to
from rope_bench._reports.brief import Brief
from rope_bench._reports.saving import STANDARD_OUTPUT, NamedTwice, refuse_bad_place, saved

OWN_FAULT = "rope-bench itself failed. This says nothing about the kernel."


class AnsweringCommand(TyperCommand):
    """A mistyped command line is answered like any other error."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except Exception as error:
            # The class of these errors is click's, or that of typer's own copy of click.
            if hasattr(error, "format_message") and any(option.name == "json" for option in self.params):
                with contextlib.suppress(UsageError):
                    _writer(_json_among(args))(_brief_of_error(UsageError(error.format_message())))
            raise


def _json_among(args: list[str]) -> Path | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--json", nargs="?", type=Path)
    path: Path | None = parser.parse_known_args(args)[0].json
    return path


def answer(json: Path | None, work: Callable[[], Brief]) -> NoReturn:
    """An error is answered too, so that no program reads an earlier run's verdict in its place."""
    write = _writer(json)
    try:
        brief = work()
    except (Exception, KeyboardInterrupt) as error:
        if not (isinstance(error, NamedTwice) and error.path == json):
            with contextlib.suppress(UsageError):
                write(_brief_of_error(error))
        raise
    write(brief)
    raise typer.Exit(brief.exit_status)


def _brief_of_error(error: BaseException) -> Brief:
    if isinstance(error, KeyboardInterrupt):
        return Brief(exit_status=130, headline="INTERRUPTED")
    if isinstance(error, UsageError):
        return Brief(exit_status=2, headline=f"error: {error}")
    return Brief(exit_status=4, headline=f"error: {OWN_FAULT}")


def _writer(path: Path | None) -> Callable[[Brief], None]:
    if path is None:
        return lambda _: None
    if path == STANDARD_OUTPUT:
        return _take_standard_output()
    refuse_bad_place("json", path)

    def write(brief: Brief) -> None:
        with saved("json", path) as file:
            file.write(brief.to_json())

    return write


def _take_standard_output() -> Callable[[Brief], None]:
    """All else goes to the standard error, for good: a kernel's C code may print as the process ends."""
    with writing_to("the standard output"):
        descriptor = os.dup(1)
        os.dup2(2, 1)
    sys.stdout = sys.stderr

    def write(brief: Brief) -> None:
        with (
            writing_to("the standard output"),
            contextlib.suppress(BrokenPipeError),
            open(descriptor, "w", encoding="ascii") as file,  # noqa: PTH123
        ):
            file.write(brief.to_json())

    return write
