"""Guards for the outputs that a kernel allocates itself."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rope_bench._bindings.job import Rig
from rope_bench._devices.blame import own_code
from rope_bench._operands.layouts import Placement
from rope_bench._operands.operand import Operand, Role

_UNINITIALISED = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
_INITIALISED = {torch.zeros, torch.zeros_like, torch.Tensor.new_zeros, torch.clone, torch.Tensor.clone}
_RESIZING = {torch.Tensor.resize_, torch.Tensor.resize_as_}
_GUARDED = "_rope_bench_guarded"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn)
_MOST_GUARDED = 8


class GuardedAllocations(TorchFunctionMode):
    """Moves new tensors of q's or k's size between guards, and poisons those from `torch.empty` and its kin.

    Without this an overrun would corrupt the heap, and an unwritten element could hold an earlier result.
    """

    def __init__(self, rig: Rig) -> None:
        super().__init__()
        self._rig, self._remaining, self._active = rig, _MOST_GUARDED, True
        self._sizes = {x.numel() for x in rig.inputs.values()} - {0}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """It stays on, so that torch.compile reuses its graphs, but does nothing."""
        self._active = False
        try:
            yield
        finally:
            self._active = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _RESIZING and hasattr(args[0], _GUARDED):
            delattr(args[0], _GUARDED)
            args[0].set_(args[0].clone())  # a guarded storage cannot grow
        result = func(*args, **(kwargs or {}))
        if not (func in _UNINITIALISED or func in _INITIALISED) or torch.compiler.is_compiling():
            return result
        plain = type(result) is torch.Tensor and result.dtype in _FLOATS and not result.requires_grad
        if (
            not (plain and self._active)
            or result.device != self._rig.inputs["q"].device
            or "out" in (kwargs or {})
        ):
            return result
        return self._moved(result, func in _INITIALISED)

    @own_code()
    def _moved(self, result: torch.Tensor, initialised: bool) -> torch.Tensor:
        if self._remaining and result.numel() in self._sizes and 0 not in result.stride():
            self._remaining -= 1
            guarded = self._guarded(result)
            result = guarded.copy_(result) if initialised else guarded
        return result if initialised else self._rig.memory.poisoned(result)

    def _guarded(self, like: torch.Tensor) -> torch.Tensor:
        placement = Placement(tuple(like.shape), like.stride())
        [view] = self._rig.memory.guarded(
            Operand("a tensor that it allocated", Role.BOTH, like.dtype, placement)
        )
        # A new tensor starts at offset 0 of its storage, and code may count on that.
        storage = view.untyped_storage()[view.storage_offset() * view.element_size() :]
        guarded = like.new_empty(0).set_(storage, 0, like.shape, like.stride())
        setattr(guarded, _GUARDED, True)
        return guarded
