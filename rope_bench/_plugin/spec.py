"""`-b [LABEL=]BACKEND`, understood without importing the backend."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path

import cloudpickle

from rope_bench._errors import UsageError, unknown_name

BUILT_IN = ("torch", "cuda", "triton", "opencl")


@dataclass(frozen=True)
class Spec:
    label: str
    text: str  # as `-b` takes it, without the label
    named: bool = True
    pickled: bytes | None = None  # a function or Backend passed from Python
    live: object = None  # the same, for a run without isolation


@cache
def registered() -> EntryPoints:
    return entry_points(group="rope_bench.backends")


def parse_specs(backends: Sequence[object], isolate: bool = True) -> list[Spec]:
    if not backends:
        return [Spec(name, name, named=False) for name in BUILT_IN]
    parsed = [_from_text(b) if isinstance(b, str) else _from_object(b, isolate) for b in backends]
    specs = list({(spec.label, spec.text, spec.pickled, id(spec.live)): spec for spec in parsed}.values())
    short = Counter(spec.label for spec in specs)
    specs = [
        replace(s, label=s.text) if short[s.label] > 1 and s.label == _short(s.text) else s for s in specs
    ]
    for label, count in Counter(spec.label for spec in specs).items():
        if count > 1:
            raise UsageError(f"two backends are called {label!r}; name them apart with LABEL=BACKEND")
    return specs


def _short(text: str) -> str:
    """The text without folders."""
    return re.sub(r"[^:]*/(?=[^/:])", "", text.partition("?")[0])


def _from_text(argument: str) -> Spec:
    match = re.fullmatch(r"([^=:]+)=(.+)", argument, re.DOTALL)
    if match and Path(argument.rpartition(":")[0]).is_file():
        match = None  # the = is part of a path
    label, text = (match[1], match[2]) if match else (None, argument)
    name, colon, rest = text.partition(":")
    if name.lower() in registered().names:
        text = name.lower() + colon + rest
    elif text.endswith(".py"):
        raise UsageError(f"name the function too, as in {text}:my_rope")
    elif not colon:
        raise unknown_name("backend", text, sorted(registered().names))
    elif (file := text.rpartition(":")[0]).endswith(".py") and not Path(file).expanduser().is_file():
        raise UsageError(f"{file}: no such file")
    return Spec(label or _short(text), text)


def _from_object(target: object, isolate: bool) -> Spec:
    name = getattr(target, "__name__", type(target).__name__)
    file = getattr(getattr(target, "__code__", None), "co_filename", "")
    text = f"{file if Path(file).is_file() else getattr(target, '__module__', '')}:{name}"
    if not isolate:
        return Spec(name, text, live=target)
    try:
        return Spec(name, text, pickled=cloudpickle.dumps(target))
    except Exception as error:
        raise UsageError(unsendable(name, error)) from None


def unsendable(name: str, error: Exception) -> str:
    return (
        f"{name} cannot be sent to a worker process ({type(error).__name__}: {error}). A @triton.jit kernel "
        "in a script or notebook cannot be: move it to a module, or pass isolate=False (--no-isolate)"
    )
