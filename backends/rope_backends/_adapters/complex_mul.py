"""The CUDA file behind onnxruntime's ComplexMul and ComplexMulConj, with x for A and the factors for B."""

import ctypes
import os
import shutil
from pathlib import Path

import torch

from rope_backends._adapters._importing import existing_file, file_version
from rope_backends._adapters._lone_sources import View, compiled
from rope_backends._adapters._tensors import BATCH, CHANNELS, HEADS, SEQ
from rope_backends._building import nvcc_flags, nvidia_gpu
from rope_backends._jobs import operands_of
from rope_bench import Case, Job, Launch, Profile

# Its tensors are dense, so each layout is another order of axes, and another broadcast.
_ORDERS = {
    "contiguous": (BATCH, SEQ, HEADS),
    "heads-first": (BATCH, HEADS, SEQ),
    "seq-first": (SEQ, BATCH, HEADS),
}


class ComplexMulBackend:
    def __init__(self, path: str) -> None:
        self._path = existing_file(path)

    def open(self, device: str | None) -> Profile:
        tensors = nvidia_gpu(device)
        self._library = compiled("complex_mul.cu", self._path, _compiler())
        self._takes_stream = bool(self._library.takes_stream())
        return Profile(
            tensors=tensors,
            arithmetic="native",
            axes={
                "dtype": ("float32", "float16"),
                "source": ("table", "batch-table", "one-row", "head-table"),
                "table_dtype": ("same",),
                "layout": tuple(_ORDERS),
                "pairing": ("adjacent",),
                "output_pairing": ("adjacent",),
                "inplace": (False,),
                "out_layout": ("same",),
            },
            assumes=("constant-tables",),  # they are interleaved in `prepare`
            library=file_version(self._path),
        )

    def why_unsupported(self, case: Case) -> str | None:
        if case.partial:
            return "rotates the whole head only"
        if case.context == "busy-stream" and not self._takes_stream:
            return "this version takes no stream"
        return None

    def prepare(self, job: Job) -> Launch:
        case = job.case
        multiply = self._library[f"multiply_{case.dtype}"]
        multiply.restype = ctypes.c_char_p
        order = (*_ORDERS[case.layout], CHANNELS, CHANNELS + 1)
        operands = operands_of(job)
        assert operands.cos is not None and operands.sin is not None
        factors = job.constant("factors", torch.stack([operands.cos, operands.sin], dim=-1).permute(order))

        def as_complex(x: torch.Tensor) -> torch.Tensor:
            return torch.unflatten(x, CHANNELS, (case.head_dim // 2, 2)).permute(order)

        calls = [
            [ctypes.byref(View.of(part)) for part in (as_complex(x), factors, as_complex(out))]
            for x, out in ((job.q, job.q_out), (job.k, job.k_out))
        ]

        def launch() -> None:
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            for views in calls:
                if error := multiply(*views, operands.conjugate, stream):
                    raise RuntimeError(f"CUDA error: {error.decode()}")

        return launch if self._takes_stream else lambda: _on_the_default_stream(launch)


def _compiler() -> list[str]:
    home = os.environ.get("CUDA_HOME")
    nvcc = str(Path(home, "bin", "nvcc")) if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    return [nvcc, "-Xcompiler=-fPIC", *nvcc_flags()]


def _on_the_default_stream(launch: Launch) -> None:
    """The onnxruntime of a file that takes no stream ran everything on that one, so order was no concern."""
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a launch on the default stream cannot be captured in a graph")
    callers, default = torch.cuda.current_stream(), torch.cuda.default_stream()
    default.wait_stream(callers)
    launch()
    callers.wait_stream(default)
