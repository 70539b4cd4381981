"""Importing a backend, in the process that will run it."""

import importlib
import importlib.util
import inspect
import pickle
import sys
import traceback
from pathlib import Path
from types import ModuleType

from rope_bench._errors import Unavailable, UsageError, unknown_name
from rope_bench._plugin.function import FunctionBackend
from rope_bench._plugin.protocol import Backend
from rope_bench._plugin.spec import Spec, registered, unsendable

_HARNESS = str(Path(__file__).parent.parent)
_PACKAGES = {"triton": "triton", "pyopencl": "pyopencl", "liger_kernel": "liger-kernel"}


def load_backend(spec: Spec) -> Backend:
    name, _, argument = spec.text.partition(":")
    if spec.pickled is not None:
        try:
            target = pickle.loads(spec.pickled)
        except Exception as error:
            raise UsageError(unsendable(spec.label, error)) from None
    elif spec.live is not None:
        target = spec.live
    elif name in registered().names:
        return _as_backend(_from_entry_point(name), spec, [argument] if argument else [])
    else:
        target = _from_user_code(*spec.text.rsplit(":", 1))
    return _as_backend(target, spec, [])


def user_traceback(error: BaseException) -> str:
    """The traceback without the harness's and the import system's frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if not frame.filename.startswith((_HARNESS, "<frozen")) and "importlib" not in frame.filename
    ]
    return "".join(report.format()).rstrip()


def _from_entry_point(name: str) -> object:
    try:
        return registered()[name].load()
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        raise Unavailable(f"{module} is not installed: pip install {_PACKAGES.get(module, module)}") from None


def _from_user_code(place: str, name: str) -> object:
    try:
        module = _import_file(Path(place).expanduser()) if place.endswith(".py") else _import_module(place)
    except Unavailable:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name in (place, place.partition(".")[0]):
            raise unknown_name("module or backend", place, sorted(registered().names)) from None
        raise UsageError(f"{place} failed to import:\n{user_traceback(error)}") from None
    if not hasattr(module, name):
        known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise UsageError(f"{place}: {unknown_name('function', name, known)}")
    return getattr(module, name)


def _import_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """As a script would be run: its folder's modules can be imported. Its own name shadows nothing."""
    sys.path.append(str(path.resolve().parent))
    name = f"rope_bench_kernel_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _as_backend(target: object, spec: Spec, arguments: list[str]) -> Backend:
    if inspect.isclass(target):
        signature = inspect.signature(target)
        try:
            signature.bind(*arguments)
        except TypeError:
            usage = ":".join([spec.text.partition(":")[0], *map(str.upper, signature.parameters)])
            raise UsageError(f"{spec.text}: write this backend as {usage}") from None
        target = target(*arguments)
    elif arguments:
        raise UsageError(f"{spec.text}: this backend takes nothing after a colon")
    if isinstance(target, Backend):
        return target
    if not callable(target):
        raise UsageError(f"{spec.text} is neither a function nor a rope_bench.Backend")
    return FunctionBackend(target)
