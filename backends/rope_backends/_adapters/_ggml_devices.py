"""`--device`, among the devices of a build of ggml."""

import re
from ctypes import c_char_p, c_void_p
from typing import NamedTuple

from rope_backends._adapters._ggml_library import Ggml
from rope_bench import Unavailable, UsageError, no_device

_CPU, _GPUS = 0, (1, 2)  # of ggml_backend_dev_type


class Device(NamedTuple):
    handle: int
    name: str
    description: str
    type: int
    remote: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.type == _CPU


def find_device(ggml: Ggml, requested: str | None) -> Device:
    """With no request, the first GPU, or else the CPU."""
    word = (requested or "").lower()
    if requested and word.startswith("rpc:"):
        return _remote(ggml, requested[len("rpc:") :])
    devices = [_described(ggml, ggml.backend_dev_get(n)) for n in range(ggml.backend_dev_count())]
    if not devices:
        raise Unavailable("this build of ggml has no backend that loads here")
    gpus = [device for device in devices if device.type in _GPUS]
    cpus = [device for device in devices if device.is_cpu]
    by_kind = {"": gpus + cpus, "gpu": gpus, "cpu": cpus}
    if word in by_kind:
        chosen = by_kind[word]
    else:
        # torch's cuda:1 is ggml's CUDA1.
        chosen = [device for device in devices if device.name.lower() == word.replace(":", "")]
        chosen += [device for device in devices if word in f"{device.name} {device.description}".lower()]
    if not chosen:
        listed = "; ".join(f"{device.name} ({device.description})" for device in devices)
        message = f"no device of this build answers to --device {requested}. It has {listed}"
        raise no_device(requested, message)
    return chosen[0]


def _described(ggml: Ggml, handle: int) -> Device:
    name, description = ggml.backend_dev_name(handle), ggml.backend_dev_description(handle)
    return Device(handle, name.decode(), description.decode().strip(), ggml.backend_dev_type(handle))


def _remote(ggml: Ggml, endpoint: str) -> Device:
    """The first device of an RPC server."""
    if not (match := re.fullmatch(r"[^:]+:(\d{1,5})", endpoint)) or int(match[1]) >= 2**16:
        raise UsageError(f"--device rpc:{endpoint}: expected rpc:HOST:PORT")
    registry = ggml.backend_reg_by_name(b"RPC")
    if not (add_server := registry and ggml.extension(registry, "rpc_add_server", c_void_p, c_char_p)):
        raise Unavailable("this build of ggml has no RPC backend: build it with -DGGML_RPC=ON")
    if not (server := add_server(endpoint.encode())):
        raise Unavailable(f"no RPC server with this build's protocol version answers at {endpoint}")
    return _described(ggml, ggml.backend_reg_dev_get(server, 0))._replace(remote=True)
