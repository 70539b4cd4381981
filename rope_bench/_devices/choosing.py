"""From `--device` to one of torch's devices."""

import importlib
from functools import cache

import torch

from rope_bench._devices import ACCELERATORS, KINDS, KINDS_IN_WORDS
from rope_bench._devices.device import Device
from rope_bench._errors import Unavailable, UnknownDevice

_CLASSES: dict[str, type[Device]] = {
    kind: importlib.import_module(f"{__package__}.{kind}").DEVICE for kind in ACCELERATORS
} | {"cpu": Device}


def torch_device(requested: str | None) -> str:
    """The text of `--device` as `Profile.tensors` takes it; with None, a GPU if torch has one.

    Raises Unavailable if there is no such device.
    """
    kind, colon, index = (requested or "").lower().partition(":")
    if not requested or kind == "gpu":
        choices = ACCELERATORS if requested else KINDS
        kind = next((kind for kind in choices if not _CLASSES[kind].why_absent(0)), choices[0])
    if kind not in KINDS or (colon and not index.isdecimal()):
        raise UnknownDevice(f"--device {requested} is not a torch device; use {KINDS_IN_WORDS}")
    if reason := _CLASSES[kind].why_absent(int(index or 0)):
        raise Unavailable(reason)
    return kind if kind == "cpu" else f"{kind}:{int(index or 0)}"


def runs_on_cpu(requested: str | None) -> bool:
    try:
        return torch_device(requested) == "cpu"
    except Unavailable:
        return torch_device(None) == "cpu"


@cache
def device_named(name: str) -> Device:
    tensors = torch.device(torch_device(name))
    return _CLASSES[tensors.type](tensors)
