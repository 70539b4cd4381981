"""Planted faults: correct kernels with one step made wrong. `rope-bench audit` runs a suite against them.

Importing this package imports neither torch nor a kernel.
"""

import importlib
import tomllib
from importlib import resources
from typing import TYPE_CHECKING

from rope_bench import Case, Unavailable, UsageError

if TYPE_CHECKING:
    from rope_bench import Backend, Job, Launch, Profile

# Each base is a module, and a table of the catalogue.
_BASES = tomllib.loads((resources.files(__name__) / "catalogue.toml").read_text(encoding="utf-8"))
CATALOGUE = [fault for faults in _BASES.values() for fault in faults]


class PlantedFault:
    """`-b fault:NAME`. The name of a base or of a twin gives a kernel with no fault."""

    def __init__(self, name: str) -> None:
        bases = {base: base for base in _BASES}
        for base, faults in _BASES.items():
            bases |= {known: base for fault in faults for known in (fault["name"], fault.get("twin", base))}
        if name not in bases:
            raise UsageError.unknown("fault", name, bases)
        self._name, self._base = name, bases[name]
        self._needs = next((fault.get("device") for fault in CATALOGUE if fault["name"] == name), None)

    def open(self, device: str | None) -> "Profile":
        try:
            module = importlib.import_module(f"{__name__}.{self._base}")
        except ModuleNotFoundError as error:
            raise Unavailable(f"{error.name} is not installed") from None
        self._backend: Backend = module.backend(None if self._name == self._base else self._name)
        profile: Profile = self._backend.open(device)
        kind = profile.runtime.kind if profile.runtime else "cpu" if profile.tensors == "cpu" else "gpu"
        if self._needs == "gpu" and kind != "gpu":
            raise Unavailable("needs a GPU")
        if self._needs == "cpu" and kind != "cpu":
            raise Unavailable("it leaves its buffers, which is safe on a CPU only: add --device cpu")
        return profile

    def why_unsupported(self, case: Case) -> str | None:
        return self._backend.why_unsupported(case)

    def prepare(self, job: "Job") -> "Launch":
        return self._backend.prepare(job)
