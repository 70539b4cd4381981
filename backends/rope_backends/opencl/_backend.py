"""The `opencl` backend: chooses a kernel and a work shape, and packs the arguments of rope.cl."""

import math
from collections.abc import Mapping
from importlib import resources
from typing import Any

from rope_backends.opencl._device import OpenCLDevice  # isort: skip (before pyopencl)

import numpy as np
import pyopencl as cl
import torch

from rope_backends._operands import Operands, operands_of
from rope_backends._vectors import VECTOR_BYTES, is_vectorisable, pair_count, table_strides
from rope_backends.opencl._discovery import is_cpu
from rope_bench import Case, Job, Profile, __version__
from rope_bench._plugin.protocol import Launch

_FOLDER = resources.files("rope_backends.opencl")
_GENERAL = (_FOLDER / "types.cl").read_text() + (_FOLDER / "rope.cl").read_text()
_FAST = (_FOLDER / "fast.cl").read_text()
_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}
_GPU_GROUP, _MOST_LANES = 64, 256
_GENERAL_GROUP = 32


class OpenCLBackend:
    def open(self, device: str | None) -> Profile:
        self._device = OpenCLDevice(device)
        self._streams = is_cpu(self._device.device)
        return self._device.profile(angles="exact", library=f"rope-bench {__version__}")

    def why_unsupported(self, case: Case) -> str | None:
        device = self._device.device
        if case.dtype == "float64" and not device.double_fp_config:
            return "the device has no float64"
        if _shared_bytes(case) > device.local_mem_size:
            return "the device has too little local memory for this rotary_dim"
        return None

    def prepare(self, job: Job) -> Launch:
        o = operands_of(job)
        tokens, heads = o.q.shape[0] * o.q.shape[1], o.q.shape[2] + o.k.shape[2]
        if not tokens * heads:
            return lambda: None
        double = o.q.dtype == torch.float64
        tensors = (o.q, o.k, o.q_out, o.k_out, o.cos, o.sin, o.positions, o.frequencies, o.pair_axis)
        arguments: list[Any] = [
            None if tensor is None else self._device.buffer(tensor)[0] for tensor in tensors
        ]
        arguments += [_problem(o), np.float64(o.magnitude) if double else np.float32(o.magnitude)]
        scratch = cl.LocalMemory(_shared_bytes(job.case))
        limit = min(_MOST_LANES, self._device.device.max_work_group_size)
        lanes = pair_count(o) * o.q.element_size() // VECTOR_BYTES
        # An item's heads share its factors, which pays most for angles, and not where heads straddle warps.
        each = 4 if o.cos is None else 1 if lanes & (lanes - 1) else 2
        launcher = self._device.launcher
        if double or not is_vectorisable(o) or lanes > limit or tokens * heads >= 2**31:
            items = min(_GENERAL_GROUP, limit)
            return launcher(
                self._program(o, {}), "rope_general", (tokens * heads * items,), (items,), *arguments, scratch
            )
        program = self._program(
            o,
            {
                "READ_ADJACENT": o.read_adjacent,
                "WRITE_ADJACENT": o.write_adjacent,
                "ANGLES": o.cos is None,
                "AXES": 1 if o.pair_axis is None or o.positions is None else len(o.positions),
                "HEADS_PER_ITEM": each,
            },
        )
        if self._streams:
            return launcher(program, "rope_cpu", (tokens,), (1,), *arguments, scratch)
        rows, height = math.ceil(heads / each), max(1, min(_GPU_GROUP, limit) // lanes)
        sizes = (math.ceil(tokens * rows / height) * lanes, height), (lanes, height)
        counts = np.uint32(tokens), np.uint32(rows)
        return launcher(program, "rope_gpu", *sizes, *arguments, cl.LocalMemory(32), *counts)

    def _program(self, o: Operands, fast: Mapping[str, int]) -> cl.Program:
        """The general kernel; with `fast`, their settings, the fast ones too."""
        types = {"DATA": _TYPES[o.q.dtype], "TABLE": _TYPES[(o.q if o.cos is None else o.cos).dtype]}
        macros = [f"-D{name}={value}" for name, value in types.items()] + ["-DDOUBLE"] * (
            o.q.dtype == torch.float64
        )
        macros += [f"-D{name}={value:d}" for name, value in fast.items()]
        return self._device.build(_GENERAL + (_FAST if fast else ""), " ".join(["-cl-std=CL1.2", *macros]))


def _shared_bytes(case: Case) -> int:
    """Room for a token's factors and for one staged span."""
    return 2 * case.rotary_dim * (8 if case.dtype == "float64" else 4)


def _problem(o: Operands) -> Any:
    """The `Problem` struct: every field is a long."""

    def offset(tensor: torch.Tensor | None, origin: torch.Tensor | None = None) -> int:
        if tensor is None:
            return -1
        return int(tensor.storage_offset() - (0 if origin is None else origin.storage_offset()))

    fields = [n for x in (o.q, o.k, o.q_out, o.k_out) for n in (offset(x), *x.stride())]
    second_cos, second_sin = (o.cos, o.sin) if o.second_cos is None else (o.second_cos, o.second_sin)
    fields += [offset(o.cos), *table_strides(o), *(offset(t, o.cos) for t in (o.sin, second_cos, second_sin))]
    by_axis, by_batch, by_seq = (0, 0, 0) if o.positions is None else o.positions.stride()
    fields += [offset(o.positions), by_batch, by_seq, by_axis, 0]
    fields += [
        offset(o.frequencies),
        offset(o.pair_axis),
        o.q.shape[1],
        o.q.shape[2],
        o.k.shape[2],
        o.q.shape[3],
    ]
    fields += [o.rotary_start, pair_count(o), o.read_adjacent, o.write_adjacent, o.conjugate, o.q_out is o.q]
    return np.array(fields, dtype=np.int64)
