"""NAME_signature: the parameters' names in order, then options as `rope_bench.kernel` takes them."""

import ast
import dataclasses
import keyword
import re
from dataclasses import dataclass
from typing import Any

from rope_bench._bindings.declaration import Declaration, declaration_of, kernel
from rope_bench._cases.case import AXES, Case
from rope_bench._cases.resolve import takes
from rope_bench._cases.spelling import spelled_axes
from rope_bench._devices import KINDS
from rope_bench._errors import UsageError

EXAMPLE = "x, out, cos, sin; dtypes = ['float32']"
_OPTIONS = {option.name: option.default for option in dataclasses.fields(Declaration)}
_PYTHON_ONLY = {
    "config": "C has no type for it; take inv_freq and magnitude",
    "backward": "it needs autograd; take conjugate, which makes the same rotation, or q_input",
    "when": "list the values of an axis, as in head_dim = [64, 128]",
    "arrays": "every tensor is a DLTensor",
}


@dataclass(frozen=True)
class NativeDeclaration(Declaration):
    function: str = ""
    parameters: tuple[str, ...] = ()
    device: str | None = None
    allowed: tuple[tuple[str, tuple[Any, ...]], ...] = ()  # what `when` tests

    def __str__(self) -> str:
        """The line that declares this."""
        options = {name: getattr(self, name) for name in _OPTIONS if getattr(self, name) != _OPTIONS[name]}
        options |= {"when": None, "device": self.device, **dict(self.allowed)}
        shown = (
            f"{n} = {list(v) if isinstance(v, tuple) else v!r}" for n, v in options.items() if v is not None
        )
        text = "; ".join(filter(None, (", ".join(self.parameters), ", ".join(shown))))
        return f'{self.function}_signature[] = "{text}";'


def parse_signature(function: str, text: str) -> NativeDeclaration:
    listed, _, rest = text.partition(";")
    parameters, options = _parameters(listed), _options(rest)
    for name in (*parameters, *options):
        if name in _PYTHON_ONLY:
            raise UsageError(f"{name} is only for Python: {_PYTHON_ONLY[name]}")
    known = [name for name in (*_OPTIONS, "device", *AXES) if name not in _PYTHON_ONLY]
    if unknown := [name for name in options if name not in known]:
        raise UsageError.unknown("option", unknown[0], known)
    if (device := options.pop("device", None)) is not None:
        device = str(device).lower()
    if device not in (None, "gpu", *KINDS):
        raise UsageError.unknown("device", device, KINDS)
    allowed = spelled_axes({name: options.pop(name) for name in list(options) if name not in _OPTIONS})

    def when(case: Case) -> bool:
        return all(takes(case, axis, values) for axis, values in allowed.items())

    declared = declaration_of(kernel(**options, when=when if allowed else None)(lambda: None))
    if (
        {"x", "q"} & set(parameters)
        and not {"out", "q_out"} & set(parameters)
        and declared.inplace is not True
    ):
        raise UsageError("C returns no tensor, so take out or q_out, or declare inplace = True")
    return NativeDeclaration(
        **vars(declared), function=function, parameters=parameters, device=device, allowed=(*allowed.items(),)
    )


def _parameters(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    if not all(name.isidentifier() and not keyword.iskeyword(name) for name in names):
        raise UsageError(f'expected names, then a semicolon and any options, as in "{EXAMPLE}"')
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{repeated[0]} is named twice")
    return names


def _options(text: str) -> dict[str, Any]:
    """Python literals, and also C's `true` and `false`."""
    source = re.sub(r"\b(true|false)\b", lambda word: word[0].title(), text.strip().rstrip(";"))
    try:
        match ast.parse(f"options({source})", mode="eval").body:
            case ast.Call(func=ast.Name(), args=[], keywords=given) if all(option.arg for option in given):
                options = {str(option.arg): ast.literal_eval(option.value) for option in given}
                if len(options) == len(given):
                    return options
    except (SyntaxError, ValueError, TypeError):
        pass
    raise UsageError(
        "expected each option once, with a literal value, as in dtypes = ['float32'], pairing = 'adjacent'"
    )
