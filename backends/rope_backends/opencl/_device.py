"""What an OpenCL backend needs beside its kernel: a device, the job's buffers, and a timed launch."""

from collections.abc import Sequence
from typing import Any

from rope_backends.opencl._discovery import device_name, is_cpu, open_queue  # isort: skip (before pyopencl)

import pyopencl as cl
import torch

from rope_backends.opencl._runtime import OpenCLRuntime
from rope_bench import Launch, Profile


class OpenCLDevice:
    """The best working device that answers to `--device`. Raises Unavailable if there is none."""

    def __init__(self, requested: str | None = None) -> None:
        self._context, self._queue = open_queue(requested)
        self._runtime = OpenCLRuntime(self._queue)
        self._programs: dict[tuple[str, str], cl.Program] = {}

    @property
    def device(self) -> cl.Device:
        return self._queue.device

    def profile(self, **declared: Any) -> Profile:
        """A Profile for this device; the keywords are Profile's own."""
        name = device_name(self.device)
        # Where torch drives the same GPU, large cases are made and checked there.
        gpus = range(0 if is_cpu(self.device) else torch.cuda.device_count())
        same = [f"cuda:{number}" for number in gpus if torch.cuda.get_device_name(number) == name]
        driver = f"{self.device.platform.name.strip()} {self.device.driver_version}"
        return Profile(
            tensors=[*same, "cpu"][0], device=name, driver=driver, runtime=self._runtime, **declared
        )

    def build(self, source: str, options: str = "") -> cl.Program:
        """Built once for each source and options."""
        if (source, options) not in self._programs:
            self._programs[source, options] = cl.Program(self._context, source).build(options)
        return self._programs[source, options]

    def buffer(self, tensor: torch.Tensor) -> tuple[cl.Buffer, int]:
        """The buffer that holds one of the job's tensors, and the tensor's offset in it, in bytes."""
        return self._runtime.mirror(tensor), int(tensor.storage_offset()) * tensor.element_size()

    def launcher(
        self,
        program: cl.Program,
        name: str,
        global_size: Sequence[int],
        local_size: Sequence[int] | None,
        *arguments: Any,
    ) -> Launch:
        """A launch with its arguments already set: buffers, NumPy scalars or arrays, or local memory."""
        if 0 in global_size:
            return lambda: None
        kernel, queue = cl.Kernel(program, name), self._queue
        for index, argument in enumerate(arguments):
            kernel.set_arg(index, argument)
        sizes = tuple(global_size), tuple(local_size) if local_size else None
        return self._runtime.launcher(lambda: cl.enqueue_nd_range_kernel(queue, kernel, *sizes))
