"""Runs Triton kernels on the CPU, in Triton's interpreter, mended to compute what a GPU computes.

Importing this package does not import Triton; importing most of its modules does.
"""

import functools
import os
import sys
from collections.abc import Mapping
from typing import NoReturn

from rope_bench._errors import Unsupported
from rope_bench._interpreter.patching import state


def interpret_triton() -> None:
    """Interpret every Triton kernel from now on, even those already defined. This cannot be undone."""
    os.environ["TRITON_INTERPRET"] = "1"
    _mend()


def launch_count() -> int:
    """The number of interpreted launches so far in this process."""
    return state.launches


def statements_run() -> set[tuple[str, int]]:
    """Of interpreted kernels, so far in this process: each one's file and first line."""
    return state.statements


def holds_interpreted_kernel(namespace: Mapping[str, object]) -> bool:
    """Whether a module's globals hold an interpreted kernel, bare or under autotuning or heuristics."""
    if "triton.runtime.interpreter" not in sys.modules:
        return False
    from triton.runtime import JITFunction, KernelInterface
    from triton.runtime.interpreter import InterpretedFunction

    kinds = (InterpretedFunction, JITFunction) if state.mended else (InterpretedFunction,)
    for value in namespace.values():
        while isinstance(value, KernelInterface | InterpretedFunction):
            if isinstance(value, kinds):
                return True
            value = getattr(value, "fn", None)
    return False


@functools.cache
def _mend() -> None:
    try:
        import triton
    except Exception:  # It is absent or broken, which only a kernel that imports it need hear of.
        return
    try:
        from rope_bench._interpreter import autotuning, floats, language, launch, libdevice, overhead

        for part in (overhead, language, libdevice, launch, autotuning):
            part.install()
    except Exception as error:  # The mends use private API, which may move in any way.
        _refuse_launches(f"the interpreter of Triton {triton.__version__} cannot be used: {error!r}")
        return
    state.mended = True
    try:
        floats.install()
    except Exception as error:
        state.bfloat16_problem = repr(error)


def _refuse_launches(reason: str) -> None:
    from triton.runtime import KernelInterface
    from triton.runtime.interpreter import InterpretedFunction

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise Unsupported(reason)

    KernelInterface.__getitem__ = InterpretedFunction.__getitem__ = lambda kernel, grid: refuse
