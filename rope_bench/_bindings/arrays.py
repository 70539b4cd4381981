"""Tensors as the arrays of the library that a function is written in."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import lazy_loader
import numpy as np
import torch

from rope_bench._devices import ACCELERATORS
from rope_bench._devices.choosing import torch_device
from rope_bench._devices.runtime import Launch, Runtime
from rope_bench._errors import Unavailable

# Before a kernel's module imports JAX, which would take most of a GPU's memory in each worker.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
ml_dtypes = lazy_loader.load("ml_dtypes")  # its import takes most of a second
_NOT_NUMPYS = {torch.bfloat16: ("bfloat16", torch.int16), torch.float8_e4m3fn: ("float8_e4m3fn", torch.int8)}


class TorchArrays:
    def placed(self, device: str | None) -> dict[str, Any]:
        """The fields of a Profile that say where it runs."""
        return {"tensors": torch_device(device)}

    def bound(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Callable[[], Any]:
        """The call, with every conversion already made. A compiled function makes its own."""
        return getattr(function, "_rope_bench_bind", partial(partial, function))(**arguments)

    def tensor(self, result: object) -> object:
        return result


class NumpyArrays(TorchArrays):
    def placed(self, device: str | None) -> dict[str, Any]:
        if torch_device(device or "cpu") != "cpu":
            raise Unavailable("NumPy arrays live on the CPU; use --device cpu")
        return {"tensors": "cpu", "library": f"numpy {np.__version__}"}

    def bound(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Callable[[], Any]:
        # In place, `out` is the very object that `x` is.
        arrays = {id(x): _numpy(x) for x in arguments.values() if isinstance(x, torch.Tensor)}
        return partial(function, **{name: arrays.get(id(x), x) for name, x in arguments.items()})

    def tensor(self, result: object) -> object:
        if not isinstance(result, np.ndarray):
            return result
        array = np.array(result, order="C")  # torch takes no negative stride
        for dtype, (own, words) in _NOT_NUMPYS.items():
            if array.dtype.name == own:
                return torch.from_numpy(array.view(f"i{words.itemsize}")).view(dtype)
        return torch.from_numpy(array) if array.dtype.kind in "fiuc" else result


class JaxArrays(NumpyArrays, Runtime):
    """They cannot be written, so new ones are made when the harness changes a tensor."""

    def __init__(self) -> None:
        super().__init__()
        try:
            import jax
        except ImportError:
            raise Unavailable("jax is not installed: pip install jax") from None
        self._jax = jax
        self._calls: list[tuple[dict[str, Any], dict[str, torch.Tensor]]] = []

    def placed(self, device: str | None) -> dict[str, Any]:
        kind, _, index = (device or "").lower().partition(":")
        kind = "gpu" if kind in ACCELERATORS else kind
        try:
            self._device = self._jax.devices(kind or None)[int(index or 0)]
        except (RuntimeError, IndexError, ValueError):
            raise Unavailable(f"JAX has no device {device}") from None
        fields = {"tensors": "cpu", "runtime": self, "library": f"jax {self._jax.__version__}"}
        if self._device.platform == "cpu":
            return fields
        self.kind, self.cache_bytes = "gpu", 2**26  # JAX does not tell the cache's size
        return fields | {"device": self._device.device_kind, "driver": self._device.platform}

    def bound(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Callable[[], Any]:
        tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        self._calls.append((given := arguments | {n: self._array(x) for n, x in tensors.items()}, tensors))
        return lambda: self._jax.block_until_ready(function(**given))

    def _array(self, tensor: torch.Tensor) -> Any:
        return self._jax.device_put(_numpy(tensor).copy(), self._device).block_until_ready()

    def tensor(self, result: object) -> object:
        return super().tensor(np.asarray(result) if isinstance(result, self._jax.Array) else result)

    def refresh(self, tensors: Sequence[torch.Tensor] | None = None) -> None:
        changed = {x.untyped_storage().data_ptr() for x in tensors or ()}
        for given, own in self._calls:
            if tensors is None or any(x.untyped_storage().data_ptr() in changed for x in own.values()):
                given |= {name: self._array(x) for name, x in own.items()}

    def release(self) -> None:
        self._calls.clear()

    def copies(self, size: int) -> Sequence[Launch]:
        if self.kind == "cpu":
            return super().copies(size)
        source = self._array(torch.empty(max(1, size // 4), dtype=torch.int32).random_())
        return [lambda: self._jax.block_until_ready(~source)]


ARRAYS: dict[str, type[TorchArrays]] = {"torch": TorchArrays, "numpy": NumpyArrays, "jax": JaxArrays}


def _numpy(tensor: torch.Tensor) -> Any:
    """The same memory."""
    if tensor.dtype in _NOT_NUMPYS:
        own, words = _NOT_NUMPYS[tensor.dtype]
        return tensor.view(words).numpy().view(getattr(ml_dtypes, own))
    return tensor.numpy()
