"""Which version of a kernel this is. Resuming, merging shards and joining `verify` to `perf` all ask."""

import dis
import hashlib
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from rope_bench._bindings.files import LIBRARIES, Version, file_digest, files_reached, is_own, module_files
from rope_bench._bindings.reach import bound_in, nested

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, np.dtype)


@dataclass(frozen=True)
class Origin:
    """Where a loaded kernel came from."""

    words: tuple[str, ...]  # what tells it from other kernels in the same files
    files: tuple[Path, ...]


def version_of(origin: Origin, library: str) -> Version:
    files = {file: file_digest(file) for file in files_reached(origin.files)}
    contents = sorted((file.name, digest) for file, digest in files.items())
    return Version(hashlib.sha256(repr((origin.words, library, contents)).encode()).hexdigest()[:16], files)


def defining_files(target: object) -> list[Path]:
    """Of its module, and of the user's packages around that."""
    name = getattr(target, "__name__" if isinstance(target, ModuleType) else "__module__", None) or ""
    parts = name.split(".")
    if parts[0] in (*LIBRARIES, "__main__"):
        return []
    modules = (sys.modules.get(".".join(parts[:depth])) for depth in range(len(parts), 0, -1))
    files = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
    return files[:1] + list(filter(is_own, files[1:]))


def files_of_modules(names: Collection[str], folder: Path) -> list[Path]:
    """Those of these imported modules that are the user's, and lie in `folder`."""
    modules = (sys.modules[name] for name in names if name.partition(".")[0] not in LIBRARIES)
    files = (vars(module).get("__file__") for module in modules if isinstance(module, ModuleType))
    return [file for file in map(Path, filter(None, files)) if file.is_relative_to(folder) and is_own(file)]


def origin_of_values(*values: object) -> Origin:
    """For a kernel that no file names: a closure, a partial, an instance, or a function of a notebook."""
    reader = _ValueReader()
    words = tuple(reader.words(values))
    return Origin(words, tuple(reader.files))


class _ValueReader:
    """Lists, dicts, sets and private attributes are left out, as a kernel keeps its caches there."""

    def __init__(self) -> None:
        self.files: list[Path] = []
        self._seen: dict[int, object] = {}

    def words(self, value: Any) -> Iterator[str]:
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, tuple):
            for item in value:
                yield from self.words(item)
        elif isinstance(value, frozenset):
            yield from sorted(self.words(tuple(value)))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            yield from self.words(tuple(self._parts(value)))

    def _parts(self, value: Any) -> Iterable[object]:
        if not isinstance(value, FunctionType) and (wrapped := bound_in(value)):
            return wrapped
        if isinstance(value, CodeType):
            self.files += (file for name in _imported(value) for file in module_files(name, Path.cwd()))
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, torch.Tensor) and not (value.is_meta or value.is_sparse):
            return [value.detach().cpu().flatten().clone().view(torch.uint8).numpy()]
        if isinstance(value, np.ndarray | np.generic):
            return [hashlib.sha256(value.tobytes()).hexdigest()]
        self.files += (files := defining_files(value))
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, FunctionType):
            return _function_parts(value)
        if inspect.isclass(value):
            if files or value.__module__.partition(".")[0] in LIBRARIES:
                return [value.__qualname__]
            members = (item for item in sorted(vars(value).items()) if item[0] != "__module__")
            return value.__bases__, *(item for item in members if callable(item[1]) or item[0][0] != "_")
        attributes = sorted(getattr(value, "__dict__", {}).items())
        public = (item for item in attributes if item[0][0] != "_" or item[0] == "__wrapped__")
        return type(value), inspect.isbuiltin(value) and value.__name__, *public


def _function_parts(function: FunctionType) -> Iterator[object]:
    yield function.__qualname__, getattr(function, "__wrapped__", None)
    if (function.__globals__.get("__name__") or "").partition(".")[0] in LIBRARIES:
        return
    yield function.__code__, *bound_in(function)
    if not defining_files(function):
        yield tuple(function.__globals__.get(name) for name in _global_names(function.__code__))


def _global_names(code: CodeType) -> Iterator[str]:
    steps = (step for part in nested(code) for step in dis.get_instructions(part))
    return (step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def _imported(code: CodeType) -> Iterator[str]:
    module = ""
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            yield (module := step.argval)
        elif step.opname == "IMPORT_FROM":
            yield f"{module}.{step.argval}"
