"""The host's pages, which fault when touched unless they have been allowed."""

import contextlib
import ctypes
import mmap
import weakref
from typing import NamedTuple, TypeAlias

FORBIDDEN_BYTES = 2**20  # around a buffer whose offsets cannot wrap
_MOST_KEPT_BYTES = 2**28
_libc = ctypes.CDLL(None, use_errno=True)
_Bytes: TypeAlias = "ctypes.Array[ctypes.c_char]"


class _Region(NamedTuple):
    memory: mmap.mmap
    allowed: int  # the bytes after the first margin


# A page that is new, or newly allowed, costs more than all the checks on its contents. So regions are used
# again, and only the difference in size changes its access. The oldest come first.
_unused: list[_Region] = []


def fenced_pages(size: int) -> _Bytes:
    """`size` bytes, a whole number of pages, between two margins with no access."""
    kept = size <= _MOST_KEPT_BYTES // 4
    length = 2 * FORBIDDEN_BYTES + (1 << (size - 1).bit_length() if kept else size)
    if fitting := [region for region in reversed(_unused) if len(region.memory) == length]:
        _unused.remove(region := min(fitting, key=lambda region: abs(region.allowed - size)))
    else:
        region = _Region(_mapped(length), 0)
        with contextlib.suppress(OSError):  # a kernel may have no huge pages
            region.memory.madvise(mmap.MADV_HUGEPAGE)
    pages = (ctypes.c_char * size).from_buffer(region.memory, FORBIDDEN_BYTES)
    start = ctypes.addressof(pages)
    if size > region.allowed:
        allow(start + region.allowed, size - region.allowed)
    elif size < region.allowed:
        _protect(start + size, region.allowed - size, 0)
    if kept:
        weakref.finalize(pages, _keep, _Region(region.memory, size))
    return pages


def forbidden_pages(size: int, margin: int) -> _Bytes:
    """`size` bytes between two margins, all with no access, so that a vast sparse buffer costs no memory."""
    return (ctypes.c_char * size).from_buffer(_mapped(size + 2 * margin), margin)


def _mapped(length: int) -> mmap.mmap:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, length, flags=flags)
    _protect(ctypes.addressof(ctypes.c_char.from_buffer(memory)), length, 0)
    return memory


def _keep(region: _Region) -> None:
    _unused.append(region)
    while sum(len(each.memory) - 2 * FORBIDDEN_BYTES for each in _unused) > _MOST_KEPT_BYTES:
        del _unused[0]


def allow(address: int, size: int) -> None:
    _protect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)


def _protect(address: int, size: int, access: int) -> None:
    if _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access):
        raise MemoryError(f"could not set guard pages (errno {ctypes.get_errno()})")
