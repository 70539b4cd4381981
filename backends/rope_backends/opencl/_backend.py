"""The `opencl` backend: builds the chosen kernel, and packs its arguments."""

from functools import cache
from importlib import resources
from typing import Any

from rope_backends.opencl._device import OpenCLDevice  # isort: skip (before pyopencl)

import numpy as np
import pyopencl as cl
import torch

from rope_backends._jobs import CHAINS, chain_of, operands_of
from rope_backends._operands import Chain, Operands, Part, parts_of
from rope_backends._vectors import pair_count, table_strides
from rope_backends.opencl._discovery import is_cpu
from rope_backends.opencl._plans import Limits, Plan, chain_plan, plan, span_bytes
from rope_bench import Case, Job, Launch, Profile, __version__

_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}


class OpenCLBackend:
    def open(self, device: str | None) -> Profile:
        self._device = OpenCLDevice(device)
        chosen = self._device.device
        self._limits = Limits(is_cpu(chosen), chosen.max_work_group_size, chosen.local_mem_size)
        return self._device.profile(angles="exact", library=f"rope-bench {__version__}", **CHAINS)

    def why_unsupported(self, case: Case) -> str | None:
        if (is_double := case.dtype == "float64") and not self._device.device.double_fp_config:
            return "the device has no float64"
        # Half is left to the runtime, which takes some for itself.
        if 2 * span_bytes(case.rotary_dim, is_double) > self._limits.local_bytes:
            return "the device has too little local memory for this rotary_dim"
        return None

    def prepare(self, job: Job) -> Launch:
        o = operands_of(job)
        if not o.q.numel() + o.k.numel():
            return lambda: None
        if (chain := chain_of(job)) is None:
            chosen = plan(o, self._limits)
            return self._launcher(o, chosen, pair_count(o), *map(np.uint32, chosen.counts))
        launches = [self._through_chain(o, chain, part) for part in parts_of(o, chain) if part.x.numel()]

        def launch_each() -> None:
            for launch in launches:
                launch()

        return launch_each

    def _through_chain(self, o: Operands, c: Chain, part: Part) -> Launch:
        x, buffers = part.x, (part.weight, part.scale, c.slots if part.stored else None)
        group = 0 if c.eps is None or not part.rotates else x.shape[2] if c.by_token else 1
        pages, page = part.out.shape[:2]
        return self._launcher(
            o._replace(q=x, k=x, q_out=part.out, k_out=part.out),
            chain_plan(o, x.shape[:3].numel() // max(group, 1), self._limits),
            pair_count(o) * part.rotates,
            *map(self._buffer, buffers),
            np.array([*map(_offset, buffers), group, page, pages * page, c.multiplies], dtype=np.int64),
            *(_real(o, value) for value in (c.eps or 0, c.norm_offset)),
        )

    def _buffer(self, tensor: torch.Tensor | None) -> cl.Buffer | None:
        return None if tensor is None else self._device.buffer(tensor)[0]

    def _launcher(self, o: Operands, chosen: Plan, pairs: int, *further: Any) -> Launch:
        tensors = (o.q, o.k, o.q_out, o.k_out, o.cos, o.sin, o.positions, o.frequencies, o.pair_axis)
        return self._device.launcher(
            self._program(o, chosen),
            chosen.kernel,
            chosen.global_size,
            chosen.local_size,
            *map(self._buffer, tensors),
            _problem(o, pairs),
            _real(o, o.magnitude),
            cl.LocalMemory(chosen.local_bytes),
            *further,
        )

    def _program(self, o: Operands, chosen: Plan) -> cl.Program:
        tables = o.q if o.cos is None else o.cos
        options = ["-cl-std=CL1.2", f"-DDATA={_TYPES[o.q.dtype]}", f"-DTABLE={_TYPES[tables.dtype]}"]
        if o.q.dtype == torch.float64:
            options.append("-DDOUBLE")
        options += [f"-D{name}={value:d}" for name, value in chosen.macros.items()]
        return self._device.build(_source("types.cl", "rope.cl", *chosen.sources), " ".join(options))


@cache
def _source(*names: str) -> str:
    return "".join((resources.files("rope_backends.opencl") / name).read_text() for name in names)


def _real(o: Operands, value: float) -> Any:
    return np.float64(value) if o.q.dtype == torch.float64 else np.float32(value)


def _offset(tensor: torch.Tensor | None, origin: torch.Tensor | None = None) -> int:
    if tensor is None:
        return -1
    return int(tensor.storage_offset() - (0 if origin is None else origin.storage_offset()))


def _problem(o: Operands, pairs: int) -> Any:
    """The `Problem` struct: every field is a long."""
    fields = [n for x in (o.q, o.k, o.q_out, o.k_out) for n in (_offset(x), *x.stride())]
    second_cos, second_sin = (o.cos, o.sin) if o.second_cos is None else (o.second_cos, o.second_sin)
    fields += [
        _offset(o.cos),
        *table_strides(o),
        *(_offset(t, o.cos) for t in (o.sin, second_cos, second_sin)),
    ]
    by_axis, by_batch, by_seq = (0, 0, 0) if o.positions is None else o.positions.stride()
    fields += [_offset(o.positions), by_batch, by_seq, by_axis, 0]
    fields += [
        _offset(o.frequencies),
        _offset(o.pair_axis),
        o.q.shape[1],
        o.q.shape[2],
        o.k.shape[2],
        o.q.shape[3],
    ]
    fields += [o.rotary_start, pairs, o.read_adjacent, o.write_adjacent, o.conjugate, o.q_out is o.q]
    return np.array(fields, dtype=np.int64)
