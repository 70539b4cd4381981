"""Buffers with guards: canaries around and between the elements, and on a CPU forbidden pages beyond."""

import mmap
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from rope_bench._devices.device import Device
from rope_bench._operands.layouts import Placement
from rope_bench._operands.pages import FORBIDDEN_BYTES, allow, fenced_pages, forbidden_pages

_PAGE = mmap.PAGESIZE
_GUARD_BYTES, _UNFENCED_GUARD_BYTES = 2 * _PAGE, 2**16
_SCAN_ELEMENTS = 2**26
_FEWEST_SKIPPED = 2**14  # fewer elements cost less than one more call of torch
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# An exponent of all ones, and the bit that makes a NaN quiet.
_NAN_BITS = {
    torch.float16: (0x7C00, 0x0200),
    torch.bfloat16: (0x7F80, 0x0040),
    torch.float32: (0x7F80_0000, 0x0040_0000),
    torch.float64: (0x7FF0 << 48, 1 << 51),
    torch.complex64: (0x7FC0_0000_7F80_0000, 0x0040_0000),
}
_live: "weakref.WeakSet[Buffer]" = weakref.WeakSet()


class Guarding(NamedTuple):
    """How a run's buffers are guarded."""

    fenced: bool = False  # each buffer ends flush against a forbidden page, so that reads past it fault
    zero_canaries: bool = False  # these two let a diagnosis trace a NaN to where it came from
    zero_poison: bool = False


class Damage(NamedTuple):
    place: str
    wrapped: bool = False  # it lies where a 32-bit offset would land

    def __str__(self) -> str:
        return f"{self.place}, as when a 32-bit offset wraps" if self.wrapped else self.place


def bits(tensor: torch.Tensor) -> torch.Tensor:
    tensor = torch.view_as_real(tensor) if tensor.dtype == torch.complex128 else tensor
    return tensor.view(_BITS[tensor.element_size()])


def poison_bits(dtype: torch.dtype) -> int:
    """A marked NaN. For other dtypes, bytes of 0x7F: a NaN of the 8-bit floats, and a vast integer."""
    if dtype in _NAN_BITS:
        return sum(_NAN_BITS[dtype]) | 0x2A
    return int.from_bytes(b"\x7f" * min(dtype.itemsize, 8))


def _canary_bits(dtype: torch.dtype, number: int) -> int:
    """A signalling NaN, which any arithmetic changes; each buffer's differs, so a copied one shows."""
    if dtype in _NAN_BITS:
        return _NAN_BITS[dtype][0] | (1 + number % 63)
    return (0x5A if dtype.itemsize == 1 else 0x5A5A) + number % 32


def wraps_32_bits(views: Iterable[Placement], dtype: torch.dtype) -> bool:
    return max(view.end for view in views) * dtype.itemsize > 2**31


class Buffer:
    """Views in one storage. Every element outside them is a canary, and the caller must fill those inside."""

    @torch.inference_mode(False)  # the harness writes to it later, outside the kernel's mode
    def __init__(
        self,
        views: Mapping[str, Placement],
        dtype: torch.dtype,
        device: Device,
        guarding: Guarding,
        number: int,
    ) -> None:
        self._placements, self._size = views, dtype.itemsize
        self._canary = 0 if guarding.zero_canaries else _canary_bits(dtype, number)
        self._length = max(view.end for view in views.values())
        self._front = back = _UNFENCED_GUARD_BYTES // self._size
        wraps = wraps_32_bits(views.values(), dtype)
        if device.forbids_pages:
            self._front, back = self._fit_pages(guarding.fenced)
            self._flat, self._usable = self._map(self._front + self._length + back, dtype, wraps)
        else:
            # A GPU has no forbidden pages, so a wrapped 32-bit offset must land in memory of ours.
            self._front += 2**31 if wraps else 0
            self._flat = torch.empty(self._front + self._length + back, dtype=dtype, device=device.tensors)
            self._usable = [(0, len(self._flat))]
        first, *others = views.values()
        # Canaries go under the views too, unless there is one, which is large and has no gaps.
        self._all_over = bool(others) or self._length < _FEWEST_SKIPPED or not first.is_solid
        self._guarded = self._usable if self._all_over else self._usable_around(first)
        flat = bits(self._flat)
        for start, stop in self._guarded:
            flat[start:stop].fill_(self._canary)
        self.views = {name: self._view(name) for name in views}
        _live.add(self)

    def _usable_around(self, view: Placement) -> list[tuple[int, int]]:
        before = [(start, min(stop, self._front + view.offset)) for start, stop in self._usable]
        after = [(max(start, self._front + self._length), stop) for start, stop in self._usable]
        return [(start, stop) for start, stop in before + after if start < stop]

    def _view(self, name: str) -> torch.Tensor:
        shape, strides, offset = self._placements[name]
        # Not a view in autograd's eyes: a kernel may treat it as a tensor of its own.
        return self._flat.new_empty(0).set_(
            self._flat.untyped_storage(), self._front + offset, shape, strides
        )

    def _fit_pages(self, fenced: bool) -> tuple[int, int]:
        """The guards' lengths, so that the storage fills whole pages and the data is 16-byte aligned."""
        length, guard = self._length * self._size, _GUARD_BYTES
        back = -length % 16 if fenced else guard + -length % _PAGE
        return (guard + -(length + back) % _PAGE) // self._size, back // self._size

    def _map(self, count: int, dtype: torch.dtype, wraps: bool) -> tuple[torch.Tensor, list[tuple[int, int]]]:
        if not wraps:
            return torch.frombuffer(fenced_pages(count * self._size), dtype=dtype), [(0, count)]
        flat = torch.frombuffer(forbidden_pages(count * self._size, 2**31 * self._size), dtype=dtype)
        usable = list(self._slabs(count))
        for start, stop in usable:
            allow(flat.data_ptr() + start * self._size, (stop - start) * self._size)
        return flat, usable

    def _slabs(self, count: int) -> Iterator[tuple[int, int]]:
        """Whole pages around each slice along the axis with the largest stride."""
        page = _PAGE // self._size
        for shape, strides, offset in self._placements.values():
            axis = strides.index(max(strides))
            length = Placement((*shape[:axis], 1, *shape[axis + 1 :]), strides).end
            dense = strides[axis] <= 4 * length
            for step in range(1 if dense else shape[axis]):
                start = self._front + offset + step * strides[axis]
                stop = count if dense else start + length
                yield max(0, start // page - 2) * page, min(count, (stop // page + 2) * page)

    def first_damage(self, device: torch.device) -> Damage | None:
        """Where a canary was overwritten. A huge buffer's views may be erased, so this is the last check."""
        flat = self._all_canaries(device) if self._all_over else bits(self._flat).to(device)
        for start, stop in self._guarded:
            for first in range(start, stop, _SCAN_ELEMENTS):
                part = flat[first : min(first + _SCAN_ELEMENTS, stop)]
                if any(extreme != self._canary for extreme in torch.stack(part.aminmax()).tolist()):
                    damaged = part != self._canary
                    return self._describe(first + int(damaged.byte().argmax()) // flat.stride(0))
        return None

    def _all_canaries(self, device: torch.device) -> torch.Tensor:
        """Its bits, with canaries in place of the views too."""
        flat = bits(self._flat).to(device, copy=len(self._flat) <= _SCAN_ELEMENTS)
        words = flat.shape[1:]  # an element of 16 bytes is two
        for shape, strides, offset in self._placements.values():
            steps = [stride * flat.stride(0) for stride in strides] + [1] * len(words)
            view = flat.as_strided((*shape, *words), steps, (self._front + offset) * flat.stride(0))
            without_overlap(view).fill_(self._canary)
        return flat

    def _describe(self, element: int) -> Damage:
        names, element = " and ".join(self._placements), element - self._front
        if element < -(2**29) or element > self._length + 2**29:
            return Damage(f"{abs(element):,} elements from the start of {names}", wrapped=True)
        if element < 0:
            return Damage(f"{-element:,} elements before {names}")
        if element >= self._length:
            return Damage(f"past the end of {names} (element {element:,} of {self._length:,})")
        wrapped = self._length > 2**31 and len(self._usable) > 1
        return Damage(f"in a gap of the strided view {names} (element {element:,} of its buffer)", wrapped)

    def describe_address(self, address: int) -> Damage | None:
        element = (address - self._flat.data_ptr()) // self._size
        reach = 2**31 if len(self._usable) > 1 else FORBIDDEN_BYTES // self._size
        return self._describe(element) if -reach <= element < len(self._flat) + reach else None


def without_overlap(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with each broadcast axis cut to one element, so that it can be written."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())]


def describe_address(address: int) -> Damage | None:
    """Where a faulting address lies, if it is near a guarded buffer."""
    return next(filter(None, (buffer.describe_address(address) for buffer in list(_live))), None)
