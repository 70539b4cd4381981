"""Whose exception it is, where the harness and a kernel call each other."""

import contextlib
import traceback
from collections.abc import Iterator

import torch

from rope_bench._errors import HarnessFault, Unsupported

EXHAUSTED = (torch.OutOfMemoryError, MemoryError)


class KernelRaised(Exception):
    """`error` came out of a kernel's code."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


@contextlib.contextmanager
def kernel_code(*passing: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, (Unsupported, HarnessFault, KernelRaised, *passing)):
            raise
        raise KernelRaised(error) from None


@contextlib.contextmanager
def own_code() -> Iterator[None]:
    """For what a kernel calls of ours. A device reports a kernel's error late, so that one is not ours."""
    try:
        yield
    except (Unsupported, HarnessFault, torch.AcceleratorError, *EXHAUSTED):
        raise
    except Exception:
        raise HarnessFault(traceback.format_exc()) from None
