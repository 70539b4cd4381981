"""Importing a backend, in the process that will run it."""

import functools
import importlib
import importlib.util
import inspect
import pkgutil
import re
import sys
import traceback
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from rope_bench._bindings.construction import Constructor
from rope_bench._bindings.declaration import Declaration, declaration_of, innermost
from rope_bench._bindings.files import LIBRARIES, is_own, language_of
from rope_bench._bindings.function import FunctionBackend
from rope_bench._bindings.module import ClassBackend, InstanceBackend, is_fixed_module
from rope_bench._bindings.native.backend import NativeBackend
from rope_bench._bindings.protocol import Backend
from rope_bench._bindings.spec import Spec, is_python, loading_kernel, registered
from rope_bench._bindings.version import Origin, defining_files, files_of_modules, origin_of_values
from rope_bench._cases.case import Case
from rope_bench._errors import Unavailable, UsageError
from rope_bench._paths import typed_path

_HARNESS = str(Path(__file__).parent.parent)
_PACKAGES = {"liger_kernel": "liger-kernel"}


class _Method(NamedTuple):
    """CLASS.METHOD"""

    kind: type
    name: str


def load_backend(spec: Spec) -> Backend:
    return load_with_origin(spec)[0]


def load_with_origin(spec: Spec, stated: Sequence[Case] = ()) -> tuple[Backend, Origin]:
    _distrust_bytecode()
    before, imported = loading_kernel.set(True), set(sys.modules)
    try:
        target, declared, origin = _found(spec, stated)
        backend = _as_backend(spec.text, target, declared, dict(spec.declared), stated)
    finally:
        loading_kernel.reset(before)
    # No reading of the source shows a module whose name is computed.
    new = set(sys.modules) - imported
    beside = [file for start in origin.files for file in files_of_modules(new, start.parent)]
    return backend, Origin((*origin.words, *sorted(map(repr, spec.declared))), (*origin.files, *beside))


def _found(spec: Spec, stated: Sequence[Case]) -> tuple[object, Declaration | None, Origin]:
    if spec.parcel or spec.live is not None:
        target, declared = spec.parcel.opened() if spec.parcel else (spec.live, declaration_of(spec.live))
        return target, declared, _origin_of_object(target, declared)
    name, _, argument = spec.text.partition(":")
    if name in registered().names:
        given = [spec.file.absolute()] if spec.file else []
        target, without_folders = _from_entry_point(name, argument), re.sub(r"[^?]*/", "", argument, count=1)
        return target, None, Origin((name, without_folders), (*defining_files(target), *given))
    place, name = spec.text.rsplit(":", 1)
    if (language := language_of(place)) and typed_path(place).is_file():
        native = NativeBackend(typed_path(place), language, name, stated)
        return native, None, Origin((name, native.library.digest), native.library.files)
    target = _attribute(module := _user_module(place), place, name)
    defined = target.kind if isinstance(target, _Method) else innermost(target)
    return target, None, Origin((name,), (*defining_files(module), *defining_files(defined)))


def _origin_of_object(target: Any, declared: Declaration) -> Origin:
    """A function that its module names has the version that `-b` would give it."""
    name, files = getattr(target, "__name__", ""), defining_files(target)
    if files and getattr(sys.modules.get(target.__module__), name, None) is target:
        return Origin((name,), tuple(files))
    return origin_of_values(target, declared)


@functools.cache
def _distrust_bytecode() -> None:
    """Python takes a .pyc file for current if its source has the same size, and time in whole seconds.

    For the user's own files, a checksum of the content stands in for that time.
    """
    path_stats, get_data = SourceFileLoader.path_stats, SourceFileLoader.get_data

    def stats(loader: SourceFileLoader, path: str) -> dict[str, Any]:
        checksum = {"mtime": zlib.crc32(get_data(loader, path))} if is_own(Path(path)) else {}
        return {**path_stats(loader, path), **checksum}

    def data(loader: SourceFileLoader, path: str) -> bytes:
        content = get_data(loader, path)
        unchecked = str(path).endswith(".pyc") and content[4:8] == (1).to_bytes(4, "little")  # PEP 552
        return b"" if unchecked and is_own(Path(loader.path)) else content

    SourceFileLoader.path_stats, SourceFileLoader.get_data = stats, data  # type: ignore[assignment]


def user_traceback(error: BaseException) -> str:
    """The traceback without the harness's and the import system's frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if not frame.filename.startswith((_HARNESS, "<frozen")) and "importlib" not in frame.filename
    ]
    return "".join(report.format()).rstrip()


def _from_entry_point(name: str, argument: str) -> object:
    entry = registered()[name]
    try:
        target = entry.load()
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package in (entry.module.partition(".")[0], "rope_bench", "rope_reference"):
            owner = entry.dist.name if entry.dist else package
            raise Unavailable(f"{owner} is installed without its module {error.name}: reinstall it") from None
        if not package or package != error.name:
            raise
        raise Unavailable(
            f"{package} is not installed: pip install {_PACKAGES.get(package, package)}"
        ) from None
    parameters = inspect.signature(target).parameters if inspect.isclass(target) else {}
    if argument and not parameters:
        raise UsageError(f"{name}:{argument}: this backend takes nothing after a colon")
    if not argument and _needs_arguments(target):
        raise UsageError(f"{name}: needs an argument, as in -b {name}:{next(iter(parameters)).upper()}")
    return target(argument) if argument else target


def _needs_arguments(target: object) -> bool:
    try:
        if inspect.isclass(target):
            inspect.signature(target).bind()
    except TypeError:
        return True
    return False


def user_object(place: str, name: str) -> object:
    """From a Python file or a module."""
    if is_python(place) and not typed_path(place).is_file():
        raise UsageError(f"{place}: no such file")
    return _attribute(_user_module(place), place, name)


def _user_module(place: str) -> ModuleType:
    try:
        return _import_file(typed_path(place).absolute()) if is_python(place) else _import_module(place)
    except Unavailable:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name in (place, place.partition(".")[0]):
            raise UsageError.unknown("module or backend", place, sorted(registered().names)) from None
        relative = is_python(place) and isinstance(error, ImportError) and "relative import" in str(error)
        hint = _as_a_module(typed_path(place).resolve()) if relative else ""
        raise UsageError(f"{place} failed to import:\n{user_traceback(error)}{hint}") from None


def _as_a_module(file: Path) -> str:
    top = file.parent
    while (top.parent / "__init__.py").exists() and top != top.parent:
        top = top.parent
    name = ".".join(file.with_suffix("").relative_to(top.parent).parts)
    return f"\nA file with relative imports is named as a module: in {top.parent}, use -b {name}:FUNCTION"


def _attribute(module: ModuleType, place: str, path: str) -> object:
    found: object = module
    for name in path.split("."):
        if not hasattr(found, name):
            known = [key for key, value in vars(found).items() if callable(value) and key[0] != "_"]
            problem = UsageError.unknown("function", name, known) if known else "defines no function"
            raise UsageError(f"{place}: {problem}")
        holder, found = found, getattr(found, name)
    if inspect.isclass(holder) and inspect.isfunction(inspect.getattr_static(holder, name)):
        return _Method(holder, name)
    return found


def _import_module(name: str) -> ModuleType:
    _search(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """As a script would be run: its folder's modules can be imported. Its own name shadows nothing."""
    _search(path.resolve().parent, path.stem)
    name = f"rope_bench_kernel_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search(folder: Path, script: str = "") -> None:
    """The folder comes before installed modules, unless it would hide a library behind a kernel's file."""
    hidden = {module.name for module in pkgutil.iter_modules([str(folder)])} & LIBRARIES
    if hidden or (script.isidentifier() and (script in sys.modules or importlib.util.find_spec(script))):
        sys.path.append(str(folder))
    else:
        sys.path.insert(0, str(folder))


def as_backend(function: Callable[..., object]) -> Backend:
    """A function or a module's class as the Backend that `-b` would make of it, for use inside another."""
    return _as_backend(repr(function), function, None, {}, ())


def _as_backend(
    text: str, target: Any, declared: Declaration | None, options: Mapping[str, Any], stated: Sequence[Case]
) -> Backend:
    """`options` override those that it declares itself."""
    if inspect.isclass(target) and (issubclass(target, Backend) or not Constructor(target).names):
        if _needs_arguments(target):
            raise UsageError(f"{text} is a class that needs arguments; make an instance, and name that")
        target = target()
    backend = target if isinstance(target, Backend) else _bound(text, target, declared, options, stated)
    if backend is not target or not options:
        return backend
    if not isinstance(backend, FunctionBackend):
        raise UsageError(
            f"--declare is for a function or a module, and {text} is a Backend with its own Profile"
        )
    return backend.redeclared(replace(backend.declared, **options))


def _bound(
    text: str, target: Any, declared: Declaration | None, options: Mapping[str, Any], stated: Sequence[Case]
) -> Backend:
    if isinstance(target, _Method) or inspect.isclass(target):
        kind, method = target if isinstance(target, _Method) else (target, "")
        declared = declared or declaration_of(kind, getattr(kind, method or "__call__"))
        return ClassBackend(kind, method, replace(declared, **options), stated)
    if not callable(target):
        raise UsageError(f"{text} is neither a function nor a rope_bench.Backend")
    declared = replace(declared or declaration_of(target), **options)
    if is_fixed_module(target):
        return InstanceBackend(target, declared, stated)
    return FunctionBackend(target, declared, stated=stated)
