"""Suites: TOML files of grids. docs/suites.md describes the format."""

import io
import os.path
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from rope_bench._cases.case import AXES
from rope_bench._cases.grid import MAX_CASES, Grid
from rope_bench._cases.model_source import understood
from rope_bench._cases.models import model_gaps, model_grids
from rope_bench._cases.spelling import axis_name, axis_value
from rope_bench._cases.steering import ELEMENTS, ROLES
from rope_bench._errors import UsageError
from rope_bench._paths import is_file, typed_path
from rope_reference._documents import parsed, small_file

_DEEPEST_INCLUDE = 64
_TAKEN_AS_GIVEN = ("sample", "budget", "steer", "each", "device", "compiled", "only")  # of a grid's options
_Place = tuple[str, str]  # a file's real folder, on which its includes depend, and its name


@dataclass(frozen=True)
class Suite:
    name: str
    description: str
    grids: tuple[Grid, ...]
    unread: tuple[str, ...]  # of its models


class _SuiteFile(msgspec.Struct):
    description: str = ""
    include: list[str] | str = []
    defaults: dict[str, Any] = {}
    grid: list[dict[str, Any]] | dict[str, Any] = []
    models: dict[str, dict[str, Any]] = {}


class _GridOptions(msgspec.Struct):
    name: str = ""
    sample: Annotated[int, msgspec.Meta(gt=0)] | None = None
    budget: Annotated[int, msgspec.Meta(gt=0)] | None = None
    steer: dict[str, Annotated[int, msgspec.Meta(gt=0, lt=2**31)]] = {}
    device: Literal["cpu", "gpu"] | None = None
    prefer: dict[str, Any] = {}
    compiled: bool = False
    only: Literal["functions", "modules", "configs"] | None = None
    distinct_axes: bool = False  # suite files may have this key; every sample does as it says
    each: str = ""


def builtin_suites() -> dict[str, Path]:
    folder = Path(str(resources.files("rope_suites")))
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_suite(name: str) -> Suite:
    """A built-in suite by its name, or a TOML file by its path. A file that is included twice counts once."""
    return _load(name, Path(), {}, ())


def _load(name: str, folder: Path, loaded: dict[_Place, Suite], including: Sequence[_Place]) -> Suite:
    path = _locate(name, folder)
    if (place := (os.path.realpath(path.parent), path.name)) in loaded:
        return loaded[place]
    if place in including:
        raise UsageError(f"{path} includes itself")
    if len(including) > _DEEPEST_INCLUDE:
        raise UsageError(f"{including[0][1]}: its includes are nested more than {_DEEPEST_INCLUDE} deep")
    origin = f"suite {name}" if name.lower() in builtin_suites() else str(path)
    try:
        content = _read(path)
        grids = [
            _grid(table, content.defaults, path.stem, number, origin)
            for number, table in enumerate(listed(content.grid), 1)
        ]
        unread: list[str] = []
        for model, config in content.models.items():
            reading = understood(model, config)
            grids += chain(*model_grids(model, reading, "verify").values())
            unread += model_gaps(model, reading)
    except (UsageError, msgspec.ValidationError) as error:
        raise UsageError(f"{origin}: {error}") from None
    included = [_load(other, path.parent, loaded, [*including, place]) for other in listed(content.include)]
    grids = [*{id(grid): grid for suite in included for grid in suite.grids}.values(), *grids]
    if not grids:
        raise UsageError(f"{origin}: has no [[grid]]")
    unread = list(dict.fromkeys(chain(*(suite.unread for suite in included), unread)))
    loaded[place] = Suite(path.stem, content.description, tuple(grids), tuple(unread))
    return loaded[place]


def refuse_oversized(grids: Sequence[Grid]) -> None:
    if (total := sum(grid.size for grid in grids)) > MAX_CASES:
        largest = max(grids, key=lambda grid: grid.size)
        raise UsageError(
            f"{largest.origin}: grid {largest.name!r} brings the run to {total:,} cases, past the limit of "
            f"{MAX_CASES:,}; cross fewer values, or draw some with `sample = N`"
        )


def _locate(name: str, folder: Path) -> Path:
    known = builtin_suites()
    if name.lower() in known:
        return known[name.lower()]
    path = folder / typed_path(name)
    if path.suffix or len(Path(name).parts) > 1 or is_file(path):
        return path
    raise UsageError.unknown("suite", name, known)


def read_toml(path: Path) -> dict[str, Any]:
    """Raises UsageError with the cause; the caller adds the file's name."""
    try:
        text = io.TextIOWrapper(io.BytesIO(small_file(path)), encoding="utf-8-sig").read()
        return dict(parsed(tomllib.loads, text))
    except OSError as error:
        raise UsageError(error.strerror) from None
    except UnicodeDecodeError:
        raise UsageError("not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"not valid TOML: {error}") from None
    except ValueError as error:
        raise UsageError(str(error)) from None


def listed(value: Any) -> list[Any]:
    """A single value may stand for a list."""
    return value if isinstance(value, list) else [value]


def _read(path: Path) -> _SuiteFile:
    document = read_toml(path)
    for key in document:
        if key in AXES:
            raise UsageError(f"axis {key!r} must stand under [[grid]] or [defaults]")
        if key not in _SuiteFile.__struct_fields__:
            raise UsageError.unknown("key", key, _SuiteFile.__struct_fields__)
    return msgspec.convert(document, _SuiteFile)


def _grid(table: dict[str, Any], defaults: dict[str, Any], suite: str, number: int, origin: str) -> Grid:
    options = msgspec.convert(defaults | table, _GridOptions, strict=False)
    name, axes = options.name or f"{suite} {number}", {}
    for key, values in (*defaults.items(), *table.items()):
        if key in _GridOptions.__struct_fields__:
            continue
        try:
            axis = axis_name(key, also=_GridOptions.__struct_fields__)
            axes[axis] = tuple(axis_value(axis, value) for value in listed(values))
            if not axes[axis]:
                raise UsageError(f"{axis} has no values")
        except UsageError as error:
            raise UsageError(f"grid {name!r}: {error}") from None
    prefer = {axis_name(key): axis_value(axis_name(key), value) for key, value in options.prefer.items()}
    if options.each and options.each not in axes:
        raise UsageError(f"grid {name!r}: each = {options.each!r} names no axis of this grid")
    if (options.steer and not options.budget) or (options.budget and not options.sample):
        raise UsageError(f"grid {name!r}: steer needs a budget, and a budget needs a sample")
    for axis in options.steer:
        if axis not in ROLES:
            raise UsageError.unknown("axis to steer", axis, ROLES)
        if axis not in (*axes, ELEMENTS):
            raise UsageError(f"grid {name!r}: to steer {axis}, list some values of it too")
    as_given = {key: getattr(options, key) for key in _TAKEN_AS_GIVEN}
    return Grid(name, axes, prefer=prefer, origin=origin, seed=options.name or str(number), **as_given)
