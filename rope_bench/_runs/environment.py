"""The machine and the libraries that a run used."""

import platform
from importlib.metadata import PackageNotFoundError, version

_LIBRARIES = ("torch", "triton", "pyopencl", "numpy")


def environment() -> dict[str, str]:
    facts = {"system": f"{platform.system()} {platform.machine()}", "python": platform.python_version()}
    for library in _LIBRARIES:
        try:
            facts[library] = version(library)
        except PackageNotFoundError:
            continue
    return facts
