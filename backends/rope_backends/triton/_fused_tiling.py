"""Chooses the fused kernel's tiles. The rules were measured on Hopper."""

from typing import Any

from rope_backends._operands import Chain, Operands, parts_of
from rope_backends.triton import _fused
from rope_backends.triton._calls import INTERPRETED_TILE, KernelCall, inverse, power_of_two
from rope_backends.triton._forms import (
    MOST_ROWS,
    MOST_WARPS,
    common_unit,
    form_of,
    has_odd_width,
    has_tail,
    shared_arguments,
    tensor_arguments,
    token_room,
)

# Programs go back from v to q after each chunk, so that k finds its factors still in the cache.
_CHUNK_TOKENS, _MOST_CHUNKS = 256, 65535
_BYTES_AHEAD = 5 * 2**20  # about what all running programs read, and little of the L2 cache
_FEW_BYTES = 2**22


def fused_launches(o: Operands, c: Chain, interpreted: bool = False) -> list[KernelCall]:
    parts, tokens, size = parts_of(o, c), o.q.shape[0] * o.q.shape[1], o.q.element_size()
    if not (total := size * sum(part.x.numel() for part in parts)):
        return []
    if max(tokens, o.k_out.shape[0] * o.k_out.shape[1]) >= MOST_ROWS:
        raise ValueError("Triton's fused kernel takes fewer than 2^31 tokens and slots")
    chunk = min(tokens, max(_CHUNK_TOKENS, -(-tokens // _MOST_CHUNKS)))
    by_token = c.eps is not None and c.by_token
    token_bytes = token_room(o, c) * size if by_token else 0
    tile_bytes, thread_bytes = _tile_and_thread_bytes(o, total, token_bytes)
    room = max(INTERPRETED_TILE if interpreted else tile_bytes // size, token_bytes // size)

    arguments = shared_arguments(o, c, interpreted) | _store_arguments(o, c)
    tiles = []
    for name, part in zip("qkv", [*parts, None], strict=False):
        unit = common_unit(part.x, part.out) if part else 1
        form = form_of(o, c, part, unit, room, chunk, total > _FEW_BYTES) if part and part.x.numel() else None
        arguments |= tensor_arguments(name, part and part.x, unit)
        arguments |= tensor_arguments(f"{name}_out", part and part.out, unit)
        arguments |= {f"{name}_scale": part and part.scale, name.upper(): form}
        tiles.append(-(-chunk // form.tile_tokens) * -(-form.heads // form.tile_heads) if form else 0)
    arguments |= {"chunk": chunk, "first_k": tiles[0], "first_v": tiles[0] + tiles[1]}
    looks_ahead = arguments["EARLY"] and total > _BYTES_AHEAD and not has_tail(o)  # a tail leaves no time
    arguments["ahead"] = -(-tokens * _BYTES_AHEAD // total) if looks_ahead else None
    arguments["num_warps"] = min(MOST_WARPS, power_of_two(room * size // (32 * thread_bytes)))
    return [(_fused.fused, (sum(tiles), -(-tokens // chunk), 1), arguments)]


def _tile_and_thread_bytes(o: Operands, total: int, token_bytes: int) -> tuple[int, int]:
    """With few tokens, time is the length of one thread. With many, a program does best as one warp, which
    needs no barrier; or, for a norm over the token, as few warps as its registers allow."""
    if total <= _FEW_BYTES:
        return 1024 if total <= 2**18 else 4096, 32
    if token_bytes:
        return 4096, 64 if token_bytes <= 8192 else 128
    return (4096, 128) if has_odd_width(o) and not has_tail(o) else (2048, 64)


def _store_arguments(o: Operands, c: Chain) -> dict[str, Any]:
    page, capacity = max(o.k_out.shape[1], 1), o.k_out.shape[0] * o.k_out.shape[1]
    return {"slots": c.slots, "page": page, "page_inverse": inverse(page), "capacity": capacity}
