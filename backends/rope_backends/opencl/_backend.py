"""The `opencl` backend: chooses a kernel and a work shape, and packs the arguments of rope.cl."""

from importlib import resources
from typing import Any

from rope_backends.opencl._device import OpenCLDevice  # isort: skip (before pyopencl)

import numpy as np
import pyopencl as cl
import torch

from rope_backends._operands import Operands, operands_of
from rope_backends._vectors import is_vectorisable, pair_count, table_strides
from rope_backends.opencl._discovery import is_cpu
from rope_bench import Case, Job, Profile, __version__
from rope_bench._plugin.protocol import Launch

_SOURCE = "".join((resources.files(__package__) / name).read_text() for name in ("types.cl", "rope.cl"))
_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}
_GPU_GROUP = 256
_GENERAL_GROUP = 32


class OpenCLBackend:
    def open(self, device: str | None) -> Profile:
        self._device = OpenCLDevice(device)
        return self._device.profile(angles="exact", library=f"rope-bench {__version__}")

    def why_unsupported(self, case: Case) -> str | None:
        device = self._device.device
        if case.dtype == "float64" and not device.double_fp_config:
            return "the device has no float64"
        if case.rotary_dim * (8 if case.dtype == "float64" else 4) > device.local_mem_size:
            return "the device has too little local memory for this rotary_dim"
        return None

    def prepare(self, job: Job) -> Launch:
        o = operands_of(job)
        tokens, heads = o.q.shape[0] * o.q.shape[1], o.q.shape[2] + o.k.shape[2]
        if not tokens * heads:
            return lambda: None
        double, group = o.q.dtype == torch.float64, self._fast_group(o)
        options = f"-cl-std=CL1.2 -DDATA={_TYPES[o.q.dtype]} -DTABLE={_TYPES[(o.q if o.cos is None else o.cos).dtype]}"
        # Only the fast kernel is specialised on the pairings.
        read, write = (o.read_adjacent, o.write_adjacent) if group else (False, False)
        options += f" -DREAD_ADJACENT={read:d} -DWRITE_ADJACENT={write:d}{' -DDOUBLE' * double}"
        tensors = (o.q, o.k, o.q_out, o.k_out, o.cos, o.sin, o.positions, o.frequencies, o.pair_axis)
        arguments: list[Any] = [None if t is None else self._device.buffer(t)[0] for t in tensors]
        real = np.float64 if double else np.float32
        arguments += [_problem(o), real(o.magnitude), cl.LocalMemory(2 * pair_count(o) * real().itemsize)]
        program = self._device.build(_SOURCE, options)
        if group:
            return self._device.launcher(
                program, "rope_fast", (tokens * group[0], group[1]), group, *arguments
            )
        items = min(_GENERAL_GROUP, self._device.device.max_work_group_size)
        return self._device.launcher(program, "rope_general", (tokens * heads * items,), (items,), *arguments)

    def _fast_group(self, o: Operands) -> tuple[int, int] | None:
        """The fast kernel's work-group as (lanes, heads), or None where it does not apply."""
        device, heads = self._device.device, o.q.shape[2] + o.k.shape[2]
        lanes, limit = pair_count(o) * o.q.element_size() // 16, min(_GPU_GROUP, device.max_work_group_size)
        if not is_vectorisable(o) or lanes > limit:
            return None
        mixed = o.read_adjacent != o.write_adjacent
        if is_cpu(device):
            return (lanes if mixed else 1), 1
        most = min(heads, limit // lanes)
        if mixed:
            return lanes, max(rows for rows in range(1, most + 1) if heads % rows == 0)
        return lanes, -(-heads // -(-heads // most))  # the fewest rounds, evenly filled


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
    # float64 tensors take the frequencies' second row.
    frequencies = None if o.frequencies is None else o.frequencies[int(o.q.dtype == torch.float64)]
    fields += [
        offset(frequencies),
        offset(o.pair_axis),
        o.q.shape[1],
        o.q.shape[2],
        o.k.shape[2],
        o.q.shape[3],
    ]
    fields += [o.rotary_start, pair_count(o), o.read_adjacent, o.write_adjacent, o.conjugate, o.q_out is o.q]
    return np.array(fields, dtype=np.int64)
