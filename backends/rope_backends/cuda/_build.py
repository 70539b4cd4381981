"""The extension, compiled on first use and cached."""

import importlib.util
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from rope_backends._building import built, nvcc_flags, nvidia_gpu, sources_digest

_FOLDER = Path(__file__).parent
_SOURCES = ("binding.cpp", "rope.cu", "lean.cu", "fused.cu", "backward.cu", "general.cu", "elementwise.cu")
_NAME = "rope_bench_cuda"


@cache
def extension() -> ModuleType:
    nvidia_gpu(None)
    # torch switches off the conversions between float and the 16-bit types.
    flags = [*nvcc_flags(), "-U__CUDA_NO_HALF_CONVERSIONS__", "-U__CUDA_NO_BFLOAT16_CONVERSIONS__"]
    sources = [str(_FOLDER / name) for name in _SOURCES]
    library = built(
        _NAME,
        (sources_digest(_FOLDER), flags, sys.version),
        lambda tools, folder: tools.load(_NAME, sources, ["-O2"], flags, build_directory=folder),
    )
    spec = importlib.util.spec_from_file_location(_NAME, library)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
