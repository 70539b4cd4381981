"""Where tensors live and kernels run. This module is all that the parent process knows of devices."""

import re
from importlib.util import find_spec

from rope_bench._errors import Unavailable, UnknownDevice

# torch's kinds of device, the preferred first. A module here, named for the kind, has its `DEVICE` class.
ACCELERATORS = tuple(kind for kind in ("cuda", "xpu", "mps") if find_spec(f"{__name__}.{kind}"))
KINDS = (*ACCELERATORS, "cpu")
KINDS_IN_WORDS = f"cpu, {', '.join(ACCELERATORS)} or {ACCELERATORS[0]}:N"
HOST_TIMER, GRAPH_TIMER, EVENT_TIMER = "host-clock", "cuda-graph", "cuda-events"
DEFAULT_CACHE = "model"
CACHES = (DEFAULT_CACHE, "cold")  # the modes of timing


def no_device(requested: str | None, message: str) -> Unavailable:
    """The error for a `--device` that none answers to: a kind or a number is absent, another name unknown."""
    absent = re.fullmatch(rf"(gpu|{'|'.join(KINDS)})?:?\d*", requested or "", re.IGNORECASE)
    return (Unavailable if absent else UnknownDevice)(message)
