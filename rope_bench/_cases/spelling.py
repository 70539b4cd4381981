"""An axis value as people write it, turned into the one spelling that the harness uses."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from rope_bench._cases.case import AXES
from rope_bench._cases.grid import MAX_CASES
from rope_bench._cases.scaling import PARAMETER_TYPES
from rope_bench._errors import UsageError
from rope_bench._stages.spec import Count
from rope_reference._documents import parsed

CHOICES = {name: axis.choices for name, axis in AXES.items() if axis.choices}
CHOICES["output_pairing"] = ("same", "half", "adjacent")
_SECTIONS = re.compile(r"none|blocked(:\d+(,\d+)+)?|alternating(:\d+(,\d+){1,2})?|imrope(:\d+(,\d+){3})?")


def axis_name(name: str, also: Sequence[str] = ()) -> str:
    """`also` holds the other keys that a mistyped name may have meant."""
    spelled = name.strip().lower().replace("-", "_")
    if spelled not in AXES:
        raise UsageError.unknown("axis", name, (*AXES, *also))
    return spelled


def axis_value(axis: str, value: object) -> Any:
    """Raises UsageError for a value that no case could have."""
    try:
        if axis in _SPECIAL:
            return _SPECIAL[axis](value)
        if axis in CHOICES and CHOICES[axis] != (False, True):
            return _choice(axis, value)
        return _converted(value, AXES[axis].type)
    except UsageError:
        raise
    except (msgspec.ValidationError, ValueError) as error:
        raise UsageError(f"{axis} cannot be {value!r}: {error}") from None


def _converted(value: object, kind: Any) -> Any:
    """msgspec takes 8192.0 for 8192, but of text only the numbers of JSON: not 32_768 or .5."""
    for number in (int, float):
        with contextlib.suppress(ValueError):
            value = number(value) if isinstance(value, str) else value
    return msgspec.convert(value, kind, strict=False)


def _word(value: object) -> str:
    return str(value).strip().lower()


def _choice(axis: str, value: object) -> str:
    word = _word(value).removeprefix("torch.").replace("_", "-")
    word = AXES[axis].aliases.get(word, word)
    if word not in CHOICES[axis]:
        raise UsageError.unknown(axis, value, CHOICES[axis])
    return word


def _rotary_dim(value: object) -> int | float:
    """A count of channels, or a float: a share of the head."""
    width: int | float = 1.0 if _word(value) == "all" else _converted(value, int | float)
    if isinstance(width, float) and 0 < width <= 1:
        return width
    if not width >= 2 or width % 2:
        raise UsageError(
            f"rotary_dim cannot be {value!r}: channels rotate in pairs, so give an even count, "
            "or a share of the head such as 0.5"
        )
    return int(width)


def _k_heads(value: object) -> int | float:
    """A count, or a float: a share of the query heads."""
    if _word(value) == "all":
        return 1.0
    number: int | float = _converted(value, int | float)
    return number if 0 < number < 1 else int(_converted(value, Count))


def _omitted(value: object) -> str:
    """The names of parameters, joined by +."""
    return "+".join(sorted(set(_word(value).replace(" ", "").split("+")) - {"", "none"}))


def _rotary_start(value: object) -> int | str:
    return "end" if _word(value) == "end" else int(_converted(value, Count))


def _scaling(value: object) -> str:
    """A rope type's name, or a table of its parameters, which is kept as JSON."""
    if not isinstance(value, dict):
        return _choice("scaling", value)
    parameters = dict(value)
    if "rope_type" not in parameters:
        raise UsageError("a scaling table needs a rope_type")
    return f"{_choice('scaling', parameters.pop('rope_type'))}{_scaling_parameters(parameters)}"


def _scaling_parameters(value: object) -> str:
    given = parsed(json.loads, value or "{}") if isinstance(value, str) else value
    parameters = {}
    for key, setting in msgspec.convert(given, dict[str, Any]).items():
        if key not in PARAMETER_TYPES:
            raise UsageError.unknown("scaling parameter", key, PARAMETER_TYPES)
        try:
            parameters[key] = _converted(setting, PARAMETER_TYPES[key])
        except msgspec.ValidationError as error:
            raise UsageError(f"scaling parameter {key} cannot be {setting!r}: {error}") from None
    return json.dumps(parameters, sort_keys=True, separators=(",", ":")) if parameters else ""


def _sections(value: object) -> str:
    text = "".join(str(value).lower().split())
    if not _SECTIONS.fullmatch(text):
        raise UsageError(
            f"sections cannot be {value!r}: write none, blocked, alternating or imrope, "
            "with sizes if you like (blocked:16,24,24)"
        )
    return text


_SPECIAL: dict[str, Callable[[object], Any]] = {
    "k_heads": _k_heads,
    "omitted": _omitted,
    "rotary_dim": _rotary_dim,
    "rotary_start": _rotary_start,
    "scaling": _scaling,
    "scaling_parameters": _scaling_parameters,
    "sections": _sections,
}


def parse_setting(text: str) -> tuple[str, tuple[Any, ...]]:
    """`AXIS=V1,V2`, as `--set` takes it."""
    name, equals, values = text.partition("=")
    if not equals or not values.strip():
        raise UsageError(f"expected AXIS=VALUE, such as dtype=bfloat16, not {text!r}")
    axis = axis_name(name)
    # The commas inside section sizes and inside JSON do not separate values.
    separator = {"sections": r",(?=\s*[a-zA-Z])", "scaling_parameters": r"(?<=}),"}.get(axis, ",")
    return axis, tuple(axis_value(axis, value.strip()) for value in re.split(separator, values))


def spelled_axes(axes: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Axes given from Python, each with one value, a list or an array."""
    spelled = {}
    for name, given in axes.items():
        axis = axis_name(name)
        values = given if isinstance(given, list | tuple | range) or getattr(given, "ndim", None) else [given]
        if not 0 < len(values) <= MAX_CASES:
            raise UsageError(f"{axis} has {len(values):,} values; give it 1 to {MAX_CASES:,}")
        spelled[axis] = tuple(axis_value(axis, v.item() if hasattr(v, "item") else v) for v in values)
    return spelled
