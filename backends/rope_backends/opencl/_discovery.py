"""Finding an OpenCL device that works. A runtime may list a device on which every build fails."""

import os
import sys
from pathlib import Path

import numpy as np

from rope_bench import Unavailable, no_device

# Intel's runtime from PyPI registers itself nowhere, and the loader reads this variable only once.
if (_intel := Path(sys.prefix, "lib", "libintelocl.so")).exists():
    os.environ.setdefault("OCL_ICD_FILENAMES", str(_intel))
# Without this, pyopencl raises KeyError on a cached binary that it cannot use, instead of rebuilding.
os.environ.setdefault("PYOPENCL_CACHE_FAILURE_FATAL", "")

import pyopencl as cl

_ADVICE = "install your GPU's OpenCL driver, or a CPU runtime with the extra: pip install '.[opencl-cpu]'"
_PROBE = "kernel void probe(global int *out) { out[0] = 42; }"


def is_cpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.CPU)


def device_name(device: cl.Device) -> str:
    return str(device.name).strip()


def open_queue(requested: str | None) -> tuple[cl.Context, cl.CommandQueue]:
    """A queue on the best device that answers to `requested`, and that builds and runs a kernel.

    Keep the context: on Intel's runtime a queue does not hold it.
    """
    devices = _devices()
    if not devices:
        raise Unavailable(f"no OpenCL device is installed: {_ADVICE}")
    chosen = [device for number, device in enumerate(devices) if _answers_to(requested, number, device)]
    if not chosen:
        listed = "; ".join(f"{n}: {device_name(d)} ({d.platform.name})" for n, d in enumerate(devices))
        message = f"no OpenCL device answers to --device {requested}. Choose from {listed}"
        raise no_device(requested, message)
    failures = []
    for device in chosen:
        try:
            return _proved_queue(device)
        except (cl.Error, RuntimeError) as error:
            failures.append(f"{device_name(device)}: {str(error).splitlines()[0]}")
        except OSError as error:
            raise Unavailable(f"pyopencl cannot keep its cache ({error}): set PYOPENCL_NO_CACHE=1") from None
    raise Unavailable(f"no OpenCL device can run a kernel ({'; '.join(failures)}): {_ADVICE}")


def _devices() -> list[cl.Device]:
    """Each once, the most capable first."""
    try:
        platforms = {(platform.name, platform.version): platform for platform in cl.get_platforms()}
    except cl.Error:
        return []
    devices = []
    for platform in platforms.values():
        try:
            devices += platform.get_devices()
        except cl.Error:
            continue
    return sorted(devices, key=lambda d: (is_cpu(d), -d.max_compute_units, "Portable" in d.platform.name))


def _answers_to(requested: str | None, number: int, device: cl.Device) -> bool:
    word = (requested or "").lower()
    if word in ("cpu", "gpu", "cuda"):
        return is_cpu(device) == (word == "cpu")
    if (index := word.removeprefix("cuda:")).isdigit():
        return int(index) == number and (index == word or not is_cpu(device))
    return word in f"{device.name} {device.platform.name} {device.platform.version}".lower()


def _proved_queue(device: cl.Device) -> tuple[cl.Context, cl.CommandQueue]:
    context = cl.Context([device])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    answer, buffer = np.zeros(1, np.int32), cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
    cl.Kernel(cl.Program(context, _PROBE).build(), "probe")(queue, (1,), None, buffer)
    cl.enqueue_copy(queue, answer, buffer)
    if answer[0] != 42:
        raise RuntimeError("a test kernel gave a wrong result")
    return context, queue
