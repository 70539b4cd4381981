"""Puts a model back as it was found."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# Larger tensors are weights, which a forward pass does not write, and which may not fit in memory twice.
_LARGEST_SAVED_BYTES = 2**22


@contextmanager
def borrowed(model: torch.nn.Module) -> Iterator[None]:
    """The model in evaluation mode. Its attributes, hooks and buffers are put back, as is the RNG."""
    containers, tensors = _state(model)
    contents = [(container, container.copy()) for container in containers]
    values = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    # A buffer that was made under inference_mode can only be updated under it.
    without_grad = torch.inference_mode if any(map(torch.is_inference, tensors)) else torch.no_grad
    with without_grad(), torch.random.fork_rng(gpus, device_type="cuda"):
        try:
            for module in model.modules():
                module.training = False  # eval() may be overridden, and some LoRA layers merge weights in it
            yield
        finally:
            for container, content in contents:
                _refill(container, content)
            for tensor, value in values:
                if not torch.equal(_bytes(tensor), _bytes(value)):
                    tensor.copy_(value)


def _state(model: torch.nn.Module) -> tuple[list[Any], list[torch.Tensor]]:
    """The containers and small tensors of each module, and of the objects that it holds, such as a config."""
    containers: dict[int, Any] = {}
    tensors: dict[int, torch.Tensor] = {}

    def visit(value: Any) -> None:
        if type(value) is torch.Tensor:
            if not value.is_meta and value.layout is torch.strided and value.nbytes <= _LARGEST_SAVED_BYTES:
                tensors[id(value)] = value
        elif isinstance(value, dict | list | set | tuple) and id(value) not in containers:
            if not isinstance(value, tuple):
                containers[id(value)] = value
            for member in value.values() if isinstance(value, dict) else value:
                visit(member)

    for module in model.modules():
        visit(vars(module))
        for held in vars(module).values():
            if not callable(held) and not isinstance(held, torch.Tensor | type(torch)):
                visit(getattr(held, "__dict__", None))
    return list(containers.values()), list(tensors.values())


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, list):
        container[:] = content
    elif _identities(container) != _identities(content):
        container.clear()
        container.update(content)


def _identities(container: Any) -> list[int]:
    return [*map(id, container), *map(id, container.values() if isinstance(container, dict) else ())]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike values, these are equal where both are NaN."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
