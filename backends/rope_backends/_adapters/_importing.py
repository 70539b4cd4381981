"""Importing the library that an adapter wraps."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from rope_bench import Unavailable, UsageError


def require(module: str, advice: str) -> ModuleType:
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(f"{error}: {advice}") from None
    # Any folder of that name imports as an empty package, as does the one that flash-attn-4 installs.
    if getattr(found, "__file__", "") is None:
        raise Unavailable(f"{module} is only a folder here, and not the library: {advice}")
    return found


def existing_file(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_file():
        raise UsageError(f"{text}: no such file")
    return path


def folder_with(file: str, text: str, *within: str) -> Path:
    """The given folder, or one of those within it: the first that holds the file."""
    folders = [Path(text).expanduser().resolve() / inner for inner in ("", *within)]
    if not (found := next((folder for folder in folders if (folder / file).is_file()), None)):
        raise UsageError(f"{text}: no {file} there, nor in its {' or '.join(within)}")
    return found


def import_file(path: Path) -> ModuleType:
    """A .py file or a compiled extension."""
    stem = path.name.partition(".")[0]
    # An extension's entry point is named after its file; a script's name must shadow no module.
    name = f"rope_bench_adapted_{stem}" if path.suffix == ".py" else stem
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is neither a Python file nor an extension module")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def import_lone_file(path: Path, stand_ins: Mapping[str, Mapping[str, object]]) -> ModuleType:
    """One file of a large package, with stand-ins for the names that it imports from the rest."""
    hidden = {name: sys.modules[name] for name in stand_ins if name in sys.modules}
    for name, contents in stand_ins.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(contents)
    try:
        return import_file(path)
    except ImportError as error:
        raise Unavailable(f"the adapter does not fit this version of {path.name}: {error}") from None
    finally:
        for name in stand_ins:
            del sys.modules[name]
        sys.modules.update(hidden)


def installed_file(package: str, file: str, advice: str) -> Path:
    """Found without importing the package."""
    spec = importlib.util.find_spec(package)
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, file)).is_file():
            return path
    raise Unavailable(f"{package}/{file} is not installed: {advice}")


def file_version(path: Path) -> str:
    """A lone file has no version but its content."""
    return f"{path.name} sha256:{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}"
