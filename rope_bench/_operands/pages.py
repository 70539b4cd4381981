"""The host's pages, which fault when touched unless they have been allowed."""

import ctypes
import mmap
import weakref

FORBIDDEN_BYTES = 2**20  # around a buffer whose offsets cannot wrap
_MOST_KEPT_BYTES = 2**28
_libc = ctypes.CDLL(None, use_errno=True)
# A new page costs more than all the checks on its contents, so regions are used again. The oldest come first.
_unused: list[mmap.mmap] = []


def forbidden_pages(size: int, margin: int) -> "ctypes.Array[ctypes.c_char]":
    """`size` bytes between two margins, all with no access, so that a vast sparse buffer costs no memory."""
    kept = margin == FORBIDDEN_BYTES and size <= _MOST_KEPT_BYTES // 4
    length = 2 * margin + (1 << (size - 1).bit_length() if kept else size)
    region = next((region for region in reversed(_unused) if len(region) == length), None)
    if region is None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
        region = mmap.mmap(-1, length, flags=flags)
    else:
        _unused.remove(region)
    pages = (ctypes.c_char * size).from_buffer(region, margin)
    _protect(ctypes.addressof(pages) - margin, length, 0)
    if kept:
        weakref.finalize(pages, _keep, region)
    return pages


def _keep(region: mmap.mmap) -> None:
    _unused.append(region)
    while sum(map(len, _unused)) > _MOST_KEPT_BYTES:
        del _unused[0]


def allow(address: int, size: int) -> None:
    _protect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)


def _protect(address: int, size: int, access: int) -> None:
    if _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access):
        raise MemoryError(f"could not set guard pages (errno {ctypes.get_errno()})")
