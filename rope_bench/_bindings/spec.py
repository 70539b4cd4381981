"""`-b [LABEL=]BACKEND`, understood without importing the backend."""

import pickle
import re
import sys
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from rope_bench._bindings.declaration import Declaration, declaration_of, innermost
from rope_bench._bindings.files import language_of
from rope_bench._errors import UsageError
from rope_bench._paths import is_file, typed_path

BUILT_IN = ("torch", "cuda", "triton", "opencl")
# For each library, by the name that imports it: its adapters that take a model's chain in bfloat16.
_LIBRARIES = {
    "flash_attn": ("flash-attn",),
    "flashinfer": ("flashinfer", "flashinfer-angles"),
    "liger_kernel": ("liger",),
    "onnxruntime": ("onnxruntime",),
    "sglang": ("sglang", "sglang-norm", "sglang-angles"),
    "transformers": ("transformers",),
    "vllm": ("vllm", "vllm-norm", "vllm-all-in-one", "vllm-muse"),
}
# Their kernels are written inside the backend, and no public function calls them.
_BASELINES = ("torch", "opencl", "torch-compile", "torch-complex", "fault")
# True while a kernel's module is imported. A run that it then started would import it again, for ever.
loading_kernel = ContextVar("loading_kernel", default=False)


@dataclass(frozen=True)
class Parcel:
    """A function or Backend from the caller's process, made ready for a worker's."""

    name: str
    pickled: bytes
    search_path: tuple[str, ...]

    def opened(self) -> tuple[object, Declaration]:
        sys.path += [folder for folder in self.search_path if folder not in sys.path]
        try:
            target, declared = pickle.loads(self.pickled)
        except Exception as error:
            raise _unsendable(self.name, error) from None
        return target, declared


@dataclass(frozen=True)
class Spec:
    label: str
    text: str  # as `-b` takes it, without the label
    named: bool = True
    parcel: Parcel | None = None
    live: object = None  # in place of that, for a run without isolation
    declared: tuple[tuple[str, Any], ...] = ()  # the options of `--declare`, which override its own
    version: str = ""  # of a live object that has run already, and so may hold other values by now

    @property
    def is_registered(self) -> bool:
        return self.parcel is None and self.live is None and self.text.partition(":")[0] in registered().names

    @property
    def is_baseline(self) -> bool:
        return self.text.partition(":")[0] in _BASELINES

    @property
    def file(self) -> Path | None:
        """The file in FILE:NAME or ADAPTER:FILE."""
        places = self.text.rpartition(":")[0], self.text.partition(":")[2].partition("?")[0]
        return next(filter(is_file, map(typed_path, places)), None)


@cache
def registered() -> EntryPoints:
    return entry_points(group="rope_bench.backends")


def installed_libraries() -> list[Spec]:
    names = (name for library, adapters in _LIBRARIES.items() if find_spec(library) for name in adapters)
    return [Spec(name, name, named=False) for name in names]


def parse_specs(backends: Sequence[object], isolate: bool = True) -> list[Spec]:
    if not backends:
        return [Spec(name, name, named=False) for name in BUILT_IN]
    parsed = [_from_text(b) if isinstance(b, str) else _from_object(b, isolate) for b in backends]
    specs = list({(spec.label, spec.text, spec.parcel, id(spec.live)): spec for spec in parsed}.values())
    short = Counter(spec.label for spec in specs)
    specs = [_told_apart(s, number) if short[s.label] > 1 else s for number, s in enumerate(specs, 1)]
    for label, count in Counter(spec.label for spec in specs).items():
        if count > 1:
            raise UsageError(f"two backends are called {label!r}; name them apart with LABEL=BACKEND")
    return specs


def _told_apart(spec: Spec, number: int) -> Spec:
    if spec.parcel or spec.live is not None:
        return replace(spec, label=f"{spec.label} #{number}")
    return replace(spec, label=spec.text) if spec.label == _short(spec.text) else spec


def _short(text: str) -> str:
    """The text without folders."""
    return re.sub(r"[^:]*/(?=[^/:])", "", text.partition("?")[0])


def _from_text(argument: str) -> Spec:
    match = re.fullmatch(r"([^=:]+)=(.+)", argument, re.DOTALL)
    if match and is_file(argument.rpartition(":")[0]):
        match = None  # the = is part of a path
    label, text = (match[1], match[2]) if match else (None, argument)
    name, colon, rest = text.partition(":")
    if name.lower() in registered().names:
        text = name.lower() + colon + rest
    elif is_python(text) or (language_of(text) and not colon):
        raise UsageError(f"name the function too, as in {text}:my_rope")
    elif not colon:
        raise UsageError.unknown("backend", text, sorted(registered().names))
    elif _names_a_file(file := text.rpartition(":")[0]) and not is_file(typed_path(file)):
        raise UsageError(f"{file}: no such file")
    return Spec(label or _short(text), text)


def is_python(place: str) -> bool:
    return place.lower().endswith(".py")


def _names_a_file(place: str) -> bool:
    """`kernels.cu` is a module if there is a package called `kernels`."""
    if not language_of(place):
        return is_python(place)
    package = place.partition(".")[0]
    return not (package.isidentifier() and (Path(package).is_dir() or find_spec(package)))


def _from_object(target: object, isolate: bool) -> Spec:
    inner = innermost(target)
    name = getattr(inner, "__name__", type(inner).__name__)
    file = getattr(getattr(inner, "__code__", None), "co_filename", "")
    text = f"{file if Path(file).is_file() else getattr(inner, '__module__', '')}:{name}"
    return Spec(name, text, parcel=_packed(name, target)) if isolate else Spec(name, text, live=target)


def _packed(name: str, target: object) -> Parcel:
    """The declaration travels too, since a library's function that was declared here is sent by name."""
    module = sys.modules.get(getattr(innermost(target), "__module__", ""))
    by_value = module is not None and not _importable(module)
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return Parcel(name, cloudpickle.dumps((target, declaration_of(target))), tuple(sys.path))
    except Exception as error:
        raise _unsendable(name, error) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _importable(module: ModuleType) -> bool:
    """Whether its name leads to its file, which is not so under pytest's --import-mode=importlib."""
    parts, folders, spec = module.__name__.split("."), None, None
    for depth in range(1, len(parts) + 1):
        found = (finder.find_spec(".".join(parts[:depth]), folders) for finder in sys.meta_path)
        if (spec := next(filter(None, found), None)) is None:
            return False
        folders = spec.submodule_search_locations or []
    return spec is not None and spec.origin == getattr(module.__spec__, "origin", None)


def _unsendable(name: str, error: Exception) -> UsageError:
    return UsageError(
        f"{name} cannot be sent to a worker process ({type(error).__name__}: {error}). A @triton.jit kernel "
        "in a script or notebook cannot be: move it to a module, or pass isolate=False"
    )
