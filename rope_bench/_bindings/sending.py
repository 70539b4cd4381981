"""A function or Backend from the caller's process, made ready for a worker's."""

import pickle
import sys
from dataclasses import dataclass
from types import ModuleType

import cloudpickle

from rope_bench._bindings.declaration import Declaration, declaration_of, innermost
from rope_bench._errors import UsageError


@dataclass(frozen=True)
class Parcel:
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


def packed(name: str, target: object) -> Parcel:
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
