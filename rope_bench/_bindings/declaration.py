"""`@rope_bench.kernel(...)`: what a function's parameter names cannot say."""

import dataclasses
import functools
import inspect
import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, ParamSpec, TypeVar, get_args, get_origin, get_type_hints, overload

import msgspec

from rope_bench._cases.case import ASSUMPTIONS, Case
from rope_bench._cases.spelling import axis_value
from rope_bench._errors import UsageError
from rope_bench._stages.specs import StageOptions, Terms
from rope_reference._pairs import Pairing

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Options = ParamSpec("_Options")
_ATTRIBUTE = "_rope_bench_declaration"


@dataclass(frozen=True, kw_only=True)
class _Form:
    dtypes: Sequence[object] = ("float32", "float16", "bfloat16")
    pairing: Pairing = "half"
    output_pairing: Pairing | None = None
    partial: bool | None = None  # None: as far as its parameters can be told of it
    order: Literal["bshd", "bhsd", "sbhd", "thd", "flat", "sd"] = "bshd"
    tables: Literal["pairs", "full", "full-2d", "broadcast"] = "pairs"
    table_dtype: object = "same"
    inplace: bool | Literal["may"] = False
    backward: bool | None = None  # None: if its result's graph holds a hand-written backward pass
    position_dtypes: Sequence[object] = ("int64",)
    arrays: Literal["torch", "numpy", "jax"] = "torch"

    @property
    def tables_by_token(self) -> bool:
        return self.tables in ("full", "broadcast")


@dataclass(frozen=True, kw_only=True)
class Declaration(Terms, StageOptions, _Form):
    assumes: Sequence[str] = ()
    when: Callable[[Case], object] | None = None

    def __str__(self) -> str:
        """The decorator line that declares this."""
        options = []
        for option in dataclasses.fields(self):
            if (value := getattr(self, option.name)) != option.default:
                text = json.dumps(value) if isinstance(value, str | tuple) else repr(value)
                options.append(f"{option.name}={'...' if option.name == 'when' else text}")
        return f"@rope_bench.kernel({', '.join(options)})"


_TYPES = get_type_hints(Declaration, include_extras=True)
_OPTION = re.compile(
    r"\s*([\w-]+)\s*=\s*(\[[^\]]*\]|\([^)]*\)|[^\s,]+(?:,\s*[\w\"'.-]+(?![\w\"'.-]|\s*=))*)[\s,]*"
)
_WORDS = {"true": True, "false": False, "none": None}


def parse_options(text: str) -> dict[str, Any]:
    """As `--declare` takes them: 'order=flat inplace=true dtypes=float16,bfloat16'."""
    if rest := _OPTION.sub("", text).strip():
        raise UsageError(f"--declare takes OPTION=VALUE, as in 'order=flat inplace=true', not {rest!r}")
    options = {}
    for written, values in _OPTION.findall(text):
        name, words = written.replace("-", "_"), re.findall(r"[^\s,\"'\[\]()]+", values)
        if name == "when":
            raise UsageError("--declare cannot take when, which is code; choose cases with --set")
        options[name] = _spelled(name, _literal(name, words[0]) if len(words) == 1 else words)
    return options


def _literal(option: str, word: str) -> object:
    if word.lower() in _WORDS and word not in get_args(_TYPES.get(option)):
        return _WORDS[word.lower()]
    try:
        return json.loads(word)
    except ValueError:
        return word


def as_flag(options: Mapping[str, Any]) -> str:
    """What `parse_options` reads back."""
    values = {
        name: ",".join(v) or "[]" if isinstance(v, tuple) else str(v).lower() for name, v in options.items()
    }
    return f"--declare {shlex.quote(' '.join(f'{name}={value}' for name, value in values.items()))}"


class _Decorator(Generic[_Options]):
    """Declare a kernel's conventions and contract. The function stays callable as before."""

    def __init__(self, declaration: Callable[_Options, Declaration]) -> None:
        """That class lends the options their types."""

    @overload
    def __call__(self, function: _Function, /) -> _Function: ...
    @overload
    def __call__(self, *_: _Options.args, **options: _Options.kwargs) -> Callable[[_Function], _Function]: ...
    def __call__(self, *functions: Any, **options: Any) -> Any:
        declaration = Declaration(**{name: _spelled(name, value) for name, value in options.items()})

        def declare(function: Any) -> Any:
            if not callable(function):
                raise UsageError(f"rope_bench.kernel takes its options by keyword, not as {function!r}")
            if _is_shared(function):
                function = _stand_in(function)
            setattr(function, _ATTRIBUTE, declaration)
            return function

        return declare(*functions) if functions else declare


kernel = _Decorator(Declaration)


def _is_shared(function: object) -> bool:
    """Whether other code may already refer to it, unlike under an `@`. If so, a wrapper is declared."""
    if inspect.isfunction(function):
        return hasattr(function, _ATTRIBUTE) or function.__globals__.get(function.__name__) is function
    return inspect.ismethod(function)


def _stand_in(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *arguments, **named: function(*arguments, **named))


def declaration_of(function: object, method: object = None) -> Declaration:
    """The outermost, through partials and wrappers, and down to a module's `method` or its `forward`."""
    places = [*_layers(function), method, getattr(innermost(function), "forward", None)]
    return next((getattr(p, _ATTRIBUTE) for p in places if hasattr(p, _ATTRIBUTE)), Declaration())


def innermost(function: object) -> object:
    return _layers(function)[-1]


def _layers(function: object) -> list[object]:
    if isinstance(function, functools.partial):
        return [function, *_layers(function.func)]
    if inspect.isfunction(function) and hasattr(function, "__wrapped__"):
        return [function, *_layers(function.__wrapped__)]
    return [function]


def _spelled(option: str, value: Any) -> Any:
    listed = value if isinstance(value, list | tuple | set) else [value]
    if option == "assumes":
        if unknown := [name for name in listed if name not in ASSUMPTIONS.values()]:
            raise UsageError.unknown("assumption", unknown[0], ASSUMPTIONS.values())
        return tuple(listed)
    if option in ("dtypes", "position_dtypes"):
        return tuple(dict.fromkeys(axis_value(option[:-1], dtype) for dtype in listed))
    if option in ("pairing", "output_pairing", "table_dtype") and value is not None:
        return axis_value(option.removeprefix("output_"), value)
    if option == "when":
        if value is not None and not callable(value):
            raise UsageError("when must be a function of the case, such as lambda case: case.head_dim <= 256")
        return value
    if option not in _TYPES:
        raise UsageError.unknown("option of rope_bench.kernel", option, _TYPES)
    try:
        return msgspec.convert(value, _TYPES[option])
    except msgspec.ValidationError as error:
        if get_origin(_TYPES[option]) is Literal:
            raise UsageError.unknown(option, value, get_args(_TYPES[option])) from None
        raise UsageError(f"{option} cannot be {value!r}: {error}") from None
