"""One source file of a large project, compiled against stand-ins for the project's other files."""

import ctypes
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

from rope_backends._building import built
from rope_bench import Unavailable

_PROJECT_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*".*', re.MULTILINE)


class View(ctypes.Structure):
    """A tensor, as a unit's `struct View` takes it. Strides count elements."""

    _fields_ = (("data", ctypes.c_void_p), ("sizes", ctypes.c_int64 * 5), ("strides", ctypes.c_int64 * 5))

    @classmethod
    def of(cls, x: torch.Tensor) -> "View":
        return cls(x.data_ptr(), tuple(x.shape), x.stride())


def compiled(unit: str, original: Path, command: Sequence[str]) -> ctypes.CDLL:
    """`unit` is a file of this folder. It declares the stand-ins, and then includes "original"."""
    if not shutil.which(command[0]):
        raise Unavailable(f"the compiler {command[0]} was not found")
    name = f"rope_bench_{Path(unit).stem}"
    files = {
        unit: Path(__file__).with_name(unit).read_bytes(),
        "original": _PROJECT_INCLUDE.sub(b"", original.read_text("utf-8-sig", "replace").encode()),
    }

    def build(_: ModuleType, folder: str) -> None:
        for file, content in files.items():
            Path(folder, file).write_bytes(content)
        words = [*command, "-std=c++20", "-shared", unit, "-o", f"{name}.so"]
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            said = "\n".join(errors[:5]) or done.stderr
            raise RuntimeError(f"the adapter does not fit {original.name}, here called 'original':\n{said}")

    return ctypes.CDLL(str(built(name, (files, command), build, lambda: subprocess)))
