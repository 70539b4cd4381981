"""The extension, compiled on first use and cached."""

import hashlib
import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock

from rope_bench import Unavailable, torch_device

_FOLDER = Path(__file__).parent
_SOURCES = ("binding.cpp", "rope.cu", "elementwise.cu")
_NAME = "rope_bench_cuda"


@cache
def extension() -> ModuleType:
    torch_device("cuda")  # raises if there is no GPU
    if torch.version.hip:
        raise Unavailable("it needs an NVIDIA GPU")
    capabilities = {torch.cuda.get_device_capability(n) for n in range(torch.cuda.device_count())}
    flags = ["-O3", *(f"-gencode=arch=compute_{a}{b},code=sm_{a}{b}" for a, b in sorted(capabilities))]
    # torch switches off the conversions between float and the 16-bit types.
    flags += ["-U__CUDA_NO_HALF_CONVERSIONS__", "-U__CUDA_NO_BFLOAT16_CONVERSIONS__"]
    folder = _cache_folder(flags)
    folder.mkdir(parents=True, exist_ok=True)
    # The operating system releases this lock when a build is killed; torch's own `lock` file stays behind.
    with FileLock(folder / "build.lock"):
        if not (folder / "complete").exists():
            (folder / "lock").unlink(missing_ok=True)
            module = _compile(folder, flags)
            (folder / "complete").touch()
            return module
    spec = importlib.util.spec_from_file_location(_NAME, folder / f"{_NAME}.so")
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _cache_folder(flags: list[str]) -> Path:
    sources = [
        path.read_bytes()
        for path in sorted(_FOLDER.iterdir())
        if path.suffix in (".cpp", ".cu", ".cuh", ".h")
    ]
    key = hashlib.sha256(repr((sources, flags, torch.__version__, sys.version)).encode()).hexdigest()[:16]
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache" / "torch_extensions"
    return Path(root, f"{_NAME}_{key}")


def _compile(folder: Path, flags: list[str]) -> ModuleType:
    # ninja from PyPI lies beside the interpreter, which need not be on the PATH.
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    try:
        from torch.utils import cpp_extension
    except ImportError as error:
        raise Unavailable(f"{error}: pip install setuptools ninja") from None
    if cpp_extension.CUDA_HOME is None:
        raise Unavailable(f"nvcc was not found: install CUDA toolkit {torch.version.cuda}, or set CUDA_HOME")
    if not cpp_extension.is_ninja_available():
        raise Unavailable("ninja was not found: pip install ninja")
    sources = [str(_FOLDER / name) for name in _SOURCES]
    try:
        module: ModuleType = cpp_extension.load(_NAME, sources, ["-O2"], flags, build_directory=str(folder))
    except (RuntimeError, OSError, ImportError) as error:
        raise Unavailable(f"the CUDA extension did not build: {str(error)[-3000:]}") from None
    return module
