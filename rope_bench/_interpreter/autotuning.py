"""Runs an autotuned Triton kernel under a config of our choice, in the interpreter or on a GPU.

Importing this module does not import Triton.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rope_bench._errors import Unsupported
from rope_bench._interpreter.patching import StaticAssertionError, state, wrap


@contextlib.contextmanager
def tuned(number: int) -> Iterator[dict[int, str]]:
    """Every autotuner takes its config of that number, from 1; or with 0, whichever it would.

    Yields the configs that were on offer meanwhile, each by its number.
    """
    if "triton.runtime.autotuner" in sys.modules:
        install()
    before = state.config, state.configs
    state.config, state.configs = number, {}
    try:
        yield state.configs
    finally:
        state.config, state.configs = before


@functools.cache
def install() -> None:
    from triton.runtime import Autotuner

    wrap(Autotuner, "run", _run)


def _run(stock: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
    if len(configs) > 1:
        for words, number in _distinct(configs).items():
            state.configs.setdefault(number, words)
    if not state.config and not state.mended:
        return stock(tuner, *args, **kwargs)
    # The interpreter times nothing, so it takes the first. One that cannot compile is passed over.
    first = max(state.config - 1, 0) % len(configs)
    *earlier, last = configs[first:] + configs[:first]
    if state.mended and not state.config and earlier:
        _rehearse(tuner, [*earlier, last], args, kwargs)
    for config in earlier:
        stores = state.stores
        try:
            return _run_config(tuner, config, args, kwargs)
        except _refusals() as error:
            if state.stores != stores:
                reason = "Triton's interpreter cannot undo stores made before a failed static assertion"
                raise Unsupported(reason) from error
    return _run_config(tuner, last, args, kwargs)


def _rehearse(tuner: Any, configs: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For a new key, a GPU times the configs on the caller's tensors, and undoes only what it was told to."""
    named = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
    dtypes = (str(value.dtype) for value in named.values() if hasattr(value, "dtype"))
    key = (*(named[name] for name in tuner.keys if name in named), *dtypes)
    if key in tuner.cache:
        return
    tuner.cache[key] = configs[0]
    tuner.pre_hook(named)
    with contextlib.suppress(*_refusals()):
        _run_config(tuner, configs[0], args, kwargs)
    tuner.post_hook(named, exception=None)
    tuner.pre_hook(named, reset_only=True)


def _distinct(configs: Sequence[Any]) -> dict[str, int]:
    """Words for each, with its number. Warps and stages mean nothing to the interpreter."""
    found: dict[str, int] = {}
    for number, config in enumerate(configs, 1):
        settings = config.kwargs if state.mended else config.all_kwargs()
        found.setdefault(", ".join(f"{name}={value}" for name, value in settings.items()), number)
    return found


def _refusals() -> tuple[type[Exception], ...]:
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources, PTXASError

    return StaticAssertionError, CompileTimeAssertionFailure, OutOfResources, PTXASError


def _run_config(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tuner.best_config = config
    tuner.nargs = None
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **config.all_kwargs()})
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())
