"""An OpenCL kernel, rope.cl, with one line replaced."""

from importlib import resources
from typing import Any

import numpy as np
from torch import Tensor

from rope_backends.opencl import OpenCLDevice
from rope_bench import Case, Job, Launch, Profile

_GROUP = 32
# The right text, and what replaces it.
_EDITS = {
    "opencl-no-range-check": ("if (item >= items) return;", ""),
    "opencl-table-by-channel": ("token * pairs + pair;", "token * pairs + first % pairs;"),
    "opencl-batch-as-token": ("entry = token * pairs", "entry = (token + batch) % seq * pairs"),
    "opencl-assumes-alignment": ("view.s0 + batch", "(view.s0 & ~3L) + batch"),
    "opencl-sign-slip": ("= u * s + v * c;", "= v * c - u * s;"),
}
_AXES: dict[str, tuple[object, ...]] = {
    "dtype": ("float32",),
    "source": ("table",),
    "rotary_start": (0,),
    "conjugate": (False,),
    "backward": (False,),
}


class _Kernel:
    def __init__(self, source: str) -> None:
        self._source = source

    def open(self, device: str | None) -> Profile:
        self._device = OpenCLDevice(device)
        return self._device.profile(axes=_AXES, takes_k=False)

    def why_unsupported(self, case: Case) -> str | None:
        plain = case.rotary_dim == case.head_dim and case.output_pairing == case.pairing and not case.k_heads
        return None if plain else "rotates the whole head of q alone, and writes pairs as it reads them"

    def prepare(self, job: Job) -> Launch:
        case, pairs = job.case, job.case.rotary_dim // 2
        items = case.batch * case.seq * case.heads * pairs
        return self._device.launcher(
            self._device.build(self._source),
            "rope",
            (-(-items // _GROUP) * _GROUP,),
            (_GROUP,),
            *self._view(job.q),
            *self._view(job.q_out),
            *self._table(job.cos),
            *self._table(job.sin),
            *map(np.int64, (items, case.seq, case.heads, pairs, case.pairing == "adjacent")),
        )

    def _view(self, tensor: Tensor) -> tuple[Any, Any]:
        buffer, start = self._table(tensor)
        return buffer, np.array([start, *tensor.stride(), 0, 0, 0], dtype=np.int64)

    def _table(self, tensor: Tensor) -> tuple[Any, Any]:
        buffer, offset = self._device.buffer(tensor)
        return buffer, np.int64(offset // tensor.element_size())


def backend(fault: str | None) -> _Kernel:
    source = (resources.files(__package__) / "rope.cl").read_text()
    return _Kernel(source.replace(*_EDITS[fault]) if fault else source)
