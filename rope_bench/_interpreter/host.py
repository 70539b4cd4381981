"""Lets the Python around a kernel, written for a GPU, run without one."""

from collections.abc import Callable
from typing import Any

import torch
from triton.language.extra.cuda import libdevice
from triton.runtime import Autotuner, KernelInterface
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

from rope_bench._errors import Unsupported
from rope_bench._interpreter.patching import replace, wrap
from rope_bench._interpreter.state import StaticAssertionError, state

gpu_libdevice = libdevice  # for libdevice.py, so that only this module of the interpreter names the vendor
# torch.cuda's device guards do nothing for a negative index.
_NO_DEVICE = -1


def install() -> None:
    replace(Autotuner, "run", _run_first_config)
    wrap(InterpreterBuilder, "create_masked_store", _count_store)
    wrap(torch.cuda.device, "__init__", lambda stock, guard, device: stock(guard, _unless_cpu(device)))
    wrap(torch.cuda._DeviceGuard, "__init__", lambda stock, guard, index: stock(guard, _unless_cpu(index)))
    wrap(torch.cuda, "set_device", lambda stock, device: stock(_unless_cpu(device)))
    wrap(torch.library, "wrap_triton", _wrap_triton)


def _unless_cpu(device: Any) -> Any:
    """A CPU tensor's `device.index` is None."""
    return _NO_DEVICE if device is None or str(device).startswith("cpu") else device


def _wrap_triton(stock: Callable[..., Any], kernel: Any) -> Any:
    return kernel if isinstance(kernel, KernelInterface | InterpretedFunction) else stock(kernel)


def _count_store(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state.stores += 1
    return stock(*args, **kwargs)


def _run_first_config(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Nothing is timed. As on a GPU, configs that are pruned or fail a static assertion are passed over."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    *earlier, last = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
    for config in earlier:
        stores = state.stores
        try:
            return _run_config(tuner, config, args, kwargs)
        except StaticAssertionError as error:
            if state.stores != stores:
                reason = "Triton's interpreter cannot undo stores made before a failed static assertion"
                raise Unsupported(reason) from error
    return _run_config(tuner, last, args, kwargs)


def _run_config(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tuner.best_config = config
    tuner.nargs = None
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **config.all_kwargs()})
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())
