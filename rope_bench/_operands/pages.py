"""The host's pages, which fault when touched unless they have been allowed."""

import contextlib
import ctypes
import mmap
import weakref
from typing import NamedTuple

FORBIDDEN_BYTES = 2**20  # around a buffer whose offsets cannot wrap
_MOST_KEPT_BYTES = 2**28
_libc = ctypes.CDLL(None, use_errno=True)


class _Region(NamedTuple):
    memory: mmap.mmap
    allowed: int  # the bytes after the first margin


# A page that is new, or newly allowed, costs more than all the checks on its contents. So regions are used
# again, and only the difference in size changes its access. Each list has those with room for 2^n bytes.
_unused: dict[int, list[_Region]] = {1 << n: [] for n in range(12, (_MOST_KEPT_BYTES // 4).bit_length())}


def fenced_pages(size: int) -> memoryview:
    """`size` bytes, a whole number of pages, between two margins with no access."""
    kept = (room := 1 << (size - 1).bit_length()) in _unused
    if kept and (fitting := _unused[room]):
        fitting.remove(region := min(reversed(fitting), key=lambda region: abs(region.allowed - size)))
    else:
        region = _Region(_mapped(2 * FORBIDDEN_BYTES + (room if kept else size)), 0)
        with contextlib.suppress(OSError):  # a kernel may have no huge pages
            region.memory.madvise(mmap.MADV_HUGEPAGE)
    pages = memoryview(region.memory)[FORBIDDEN_BYTES : FORBIDDEN_BYTES + size]
    start = _address(pages)
    if size > region.allowed:
        allow(start + region.allowed, size - region.allowed)
    elif size < region.allowed:
        _protect(start + size, region.allowed - size, 0)
    if kept:
        weakref.finalize(pages, _keep, _Region(region.memory, size), room)
    return pages


def forbidden_pages(size: int, margin: int) -> memoryview:
    """`size` bytes between two margins, all with no access, so that a vast sparse buffer costs no memory."""
    return memoryview(_mapped(size + 2 * margin))[margin : margin + size]


def _mapped(length: int) -> mmap.mmap:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, length, flags=flags)
    _protect(_address(memory), length, 0)
    return memory


def _address(memory: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _keep(region: _Region, room: int) -> None:
    _unused[room].append(region)
    while sum(size * len(regions) for size, regions in _unused.items()) > _MOST_KEPT_BYTES:
        del _unused[max(_unused, key=lambda size: size * len(_unused[size]))][0]


def allow(address: int, size: int) -> None:
    _protect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)


def _protect(address: int, size: int, access: int) -> None:
    if _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access):
        raise MemoryError(f"could not set guard pages (errno {ctypes.get_errno()})")
