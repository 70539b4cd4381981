"""Importing a backend, in the process that will run it."""

import hashlib
import importlib
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from rope_bench._bindings.declaration import Declaration, innermost
from rope_bench._bindings.function import FunctionBackend
from rope_bench._bindings.native.backend import NativeBackend
from rope_bench._bindings.native.languages import language_of
from rope_bench._bindings.protocol import Backend
from rope_bench._bindings.spec import Spec, is_python, loading_kernel, registered
from rope_bench._errors import Unavailable, UsageError
from rope_bench._paths import typed_path

_HARNESS = str(Path(__file__).parent.parent)
_LIBRARIES = {"torch", "triton", "numpy", "pyopencl", *sys.stdlib_module_names}
_PACKAGES = {"liger_kernel": "liger-kernel"}


def load_backend(spec: Spec) -> Backend:
    name, _, argument = spec.text.partition(":")
    before = loading_kernel.set(True)
    try:
        if spec.parcel:
            return _as_backend(spec.text, *spec.parcel.opened())
        if spec.live is not None:
            return _as_backend(spec.text, spec.live)
        if name in registered().names:
            return _as_backend(spec.text, _from_entry_point(name, argument))
        return _as_backend(spec.text, _from_user_code(*spec.text.rsplit(":", 1)))
    finally:
        loading_kernel.reset(before)


def source_digest(backend: Backend) -> str:
    """Of the file that defines it, if there is one."""
    if isinstance(backend, NativeBackend):
        return backend.library.digest
    target = innermost(backend.function) if isinstance(backend, FunctionBackend) else backend
    file = getattr(sys.modules.get(getattr(target, "__module__", "")), "__file__", None)
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16] if file and Path(file).is_file() else ""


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


def _from_user_code(place: str, name: str) -> object:
    if (language := language_of(place)) and typed_path(place).is_file():
        return NativeBackend(typed_path(place), language, name)
    try:
        module = _import_file(typed_path(place)) if is_python(place) else _import_module(place)
    except Unavailable:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name in (place, place.partition(".")[0]):
            raise UsageError.unknown("module or backend", place, sorted(registered().names)) from None
        raise UsageError(f"{place} failed to import:\n{user_traceback(error)}") from None
    if not hasattr(module, name):
        known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        problem = UsageError.unknown("function", name, known) if known else "defines no function"
        raise UsageError(f"{place}: {problem}")
    return getattr(module, name)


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
    hidden = {module.name for module in pkgutil.iter_modules([str(folder)])} & _LIBRARIES
    if hidden or (script.isidentifier() and (script in sys.modules or importlib.util.find_spec(script))):
        sys.path.append(str(folder))
    else:
        sys.path.insert(0, str(folder))


def as_backend(function: Callable[..., object]) -> Backend:
    """A function as the Backend that `-b` would make of it, for use inside another Backend."""
    return FunctionBackend(function)


def _as_backend(text: str, target: object, declared: Declaration | None = None) -> Backend:
    if _needs_arguments(target):
        raise UsageError(f"{text} is a class that needs arguments; make an instance, and name that")
    if inspect.isclass(target):
        target, declared = target(), None
    if isinstance(target, Backend):
        return target
    if not callable(target):
        raise UsageError(f"{text} is neither a function nor a rope_bench.Backend")
    return FunctionBackend(target, declared)
