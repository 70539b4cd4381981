"""`inspect` and `inspect-model`. torch is imported inside them, so that `--help` stays quick."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from rope_bench._cli import options
from rope_bench._cli.answering import answer
from rope_bench._cli.reporting import present, read_whole
from rope_bench._errors import Unavailable, UsageError
from rope_bench._reports.brief import Brief
from rope_bench._reports.console import Terminal, say_line
from rope_bench._reports.saving import new_results_path, refuse_bad_exports

_BEFORE = "q or k before its rotation: npy, npz, safetensors, torch or bare bytes. FILE:NAME picks one."
_POSITIONS = "The first token's position, or a file of [batch, seq] or [axes, batch, seq]. Default: from 0."
_ORDER = "The tensors' axes: bshd, bhsd, sbhd, thd or flat. The batch may be left out."
_LIVE = "A Hugging Face id or a model's folder; or FILE.py:NAME, for a model or a function that returns one."
_CONFIG = "A config.json, a folder or a Hugging Face id. Default: the model's own config."


def _text(metavar: str, help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help.replace("[", r"\["))


def inspect(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help=_BEFORE)],
    after: Annotated[str, typer.Argument(metavar="AFTER", help="The same just after its rotation.")],
    model: Annotated[str | None, _text("MODEL", options.MODEL, "--model")] = None,
    part: Annotated[
        str | None, _text("NAME", "The model's part or layer type. Default: the closest.")
    ] = None,
    positions: Annotated[str | None, _text("N|FILE", _POSITIONS)] = None,
    order: Annotated[str, _text("ORDER", _ORDER, "--order")] = "bshd",
    head_dim: Annotated[int | None, _text("N", "The size of a head, where heads are flattened.")] = None,
    shape: Annotated[str | None, _text("N,N,...", "The shape of a file of bare bytes.")] = None,
    dtype: Annotated[
        str | None, _text("DTYPE", "The dtype of bare bytes or 16-bit integers.", "--dtype")
    ] = None,
    out: options.Out = None,
    csv: options.Csv = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    junit: options.Junit = None,
    json: options.Json = None,
    details: options.Details = False,
) -> None:
    """Judge a dump of q or k against a model's RoPE, or with no model, say which RoPE it is."""
    from rope_bench._recordings.files import Raw, file_and_key
    from rope_bench._recordings.of_dumps import inspect_dump

    def find() -> Any:
        sizes = re.split(r"[\s,x×]+", shape.strip("[]() ,")) if shape else []
        if not all(size.isdecimal() for size in sizes):
            raise UsageError(f"--shape takes sizes, as in 1,512,32,128, not {shape!r}")
        first = int(positions) if positions and re.fullmatch(r"[-+]?\d{1,18}", positions) else positions
        raw = Raw(list(map(int, sizes)), dtype or "")
        return inspect_dump(
            before, after, positions=first, model=model, order=order, part=part, head_dim=head_dim, raw=raw
        )

    inputs = [file_and_key(name)[0] for name in (before, after, positions, model) if name]
    exports = {"csv": csv, "html": html, "markdown": markdown, "junit": junit}
    answer(json, partial(_run, find, inputs, out, exports, json, details))


def inspect_model(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_LIVE)],
    config: Annotated[str | None, _text("CONFIG", _CONFIG, "--config")] = None,
    dtype: Annotated[
        str | None, _text("DTYPE", "What to load its weights as. Default: their own.", "--dtype")
    ] = None,
    device: Annotated[
        str | None, _text("DEVICE", "Where to load it. Default: a GPU, if any.", "--device")
    ] = None,
    out: options.Out = None,
    csv: options.Csv = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    junit: options.Junit = None,
    json: options.Json = None,
    details: options.Details = False,
) -> None:
    """Check that a torch model rotates as its config says, in every layer and each kind of use."""
    from rope_bench._recordings.loading import load_model
    from rope_bench._recordings.of_models import inspect_live

    def find() -> Any:
        return inspect_live(load_model(model, dtype, device), config, model)

    exports = {"csv": csv, "html": html, "markdown": markdown, "junit": junit}
    answer(json, partial(_run, find, [], out, exports, json, details))


def _run(
    find: Callable[[], Any],
    inputs: list[Path],
    out: Path | None,
    exports: dict[str, Path | None],
    json: Path | None,
    details: bool,
) -> Brief:
    from rope_bench._runs.inspection import store

    with nullcontext(out) if out else new_results_path("inspect", (1, 1)) as path:
        refuse_bad_exports([path, *inputs], exports | {"json": json})
        try:
            store(find, path)
        except UsageError:
            raise
        except Unavailable as error:
            say_line(Terminal(stderr=True), headline := f"error: {error}", "red")
            return Brief(exit_status=3, headline=headline)
    return present(read_whole([path]), [path], exports, details)
