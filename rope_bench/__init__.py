"""Conformance harness and benchmark for rotary position embedding kernels.

docs/api.md describes these names. Every module and name with a leading underscore is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rope_bench._version import __version__

if TYPE_CHECKING:
    from rope_bench._api import perf, verify
    from rope_bench._cases.case import Case
    from rope_bench._errors import Unavailable, Unsupported, UsageError
    from rope_bench._inputs.job import Job
    from rope_bench._plugin.declaration import kernel
    from rope_bench._plugin.protocol import Backend, Profile
    from rope_bench._pytest import as_tests
    from rope_bench._results.reading import load_results

__all__ = [
    "Backend",
    "Case",
    "Job",
    "Profile",
    "Unavailable",
    "Unsupported",
    "UsageError",
    "__version__",
    "as_tests",
    "kernel",
    "load_results",
    "perf",
    "verify",
]

# Imported on first use, so that `--help` and a decorated kernel's module pay for neither torch nor pandas.
_MODULES = {
    "Backend": "_plugin.protocol",
    "Case": "_cases.case",
    "Job": "_inputs.job",
    "Profile": "_plugin.protocol",
    "Unavailable": "_errors",
    "Unsupported": "_errors",
    "UsageError": "_errors",
    "as_tests": "_pytest",
    "kernel": "_plugin.declaration",
    "load_results": "_results.reading",
    "perf": "_api",
    "verify": "_api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rope_bench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rope_bench.{_MODULES[name]}"), name)
