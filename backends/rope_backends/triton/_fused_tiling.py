"""Chooses the fused kernel's tiles."""

from typing import Any

from rope_backends._operands import Chain, Operands, Part, parts_of
from rope_backends._vectors import pair_count, table_strides
from rope_backends.triton import _fused
from rope_backends.triton._calls import (
    INTERPRETED_TILE,
    KernelCall,
    inverse,
    named,
    power_of_two,
    rotation_arguments,
)

_MOST_WARPS = 16
# Programs go back from v to q after each chunk, so that k finds its factors still in the cache.
_CHUNK_TOKENS, _MOST_CHUNKS = 256, 65535
_BYTES_AHEAD = 5 * 2**20  # more than all running programs read, and a small part of the L2 cache
_MOST_TOKENS = 2**31  # and slots, for a division by multiplying


def fused_launches(o: Operands, c: Chain, interpreted: bool = False) -> list[KernelCall]:
    parts, tokens, size = parts_of(o, c), o.q.shape[0] * o.q.shape[1], o.q.element_size()
    if not (total := sum(part.x.numel() for part in parts)):
        return []
    if max(tokens, o.k_out.shape[0] * o.k_out.shape[1]) >= _MOST_TOKENS:
        raise ValueError("Triton's fused kernel takes fewer than 2^31 tokens and slots")
    chunk = min(tokens, max(_CHUNK_TOKENS, -(-tokens // _MOST_CHUNKS)))
    arguments = rotation_arguments(o, interpreted) | _stage_arguments(o, c)
    by_token, half = arguments["NORM"] == "token", power_of_two(pair_count(o))
    tile_bytes, thread_bytes = _tile_and_thread_bytes(total * size)
    room, tiles = INTERPRETED_TILE if interpreted else tile_bytes // size, []
    for name, part in zip("qkv", [*parts, None], strict=False):
        heads, width = part.x.shape[2:] if part else (0, 0)
        rest = _rest(o, c, part) if part else 0
        row = max(1, rest + 2 * half * (name != "v"))
        if by_token and name != "v":
            rows, count = power_of_two(heads), chunk
            room = max(room, rows * row)
        else:
            rows = power_of_two(room // row + 1) // 2 or 1
            rows = min(rows, power_of_two(chunk * heads)) if interpreted else rows
            count = -(-chunk * heads // rows)
        tiles.append(count * (heads * width > 0))
        own = {"WIDTH": width, "TILE": rest} if name == "v" else {"HEADS": heads, "REST": rest}
        own["ROWS"] = rows * (heads * width > 0)
        arguments |= _tensor_arguments(name, part) | {f"{name.upper()}_{key}": n for key, n in own.items()}
    arguments |= {"chunk": chunk, "first_k": tiles[0], "first_v": sum(tiles[:2]), "HALF": half}
    looks_ahead = arguments["EARLY"] and total * size > _BYTES_AHEAD
    arguments["ahead"] = -(-tokens * _BYTES_AHEAD // (total * size)) if looks_ahead else None
    arguments["num_warps"] = min(_MOST_WARPS, power_of_two(room * size // (32 * thread_bytes)))
    return [(_fused.fused, (sum(tiles), -(-tokens // chunk), 1), arguments)]


def _tile_and_thread_bytes(total: int) -> tuple[int, int]:
    """With few tokens, time is the length of one thread. With many, a GPU starts small tiles too slowly."""
    return 1024 if total <= 2**18 else 4096, 32 if total <= 2**22 else 64


def _rest(o: Operands, c: Chain, part: Part) -> int:
    """The channels outside the span that must be moved, up to a power of two."""
    count = part.x.shape[3] - 2 * pair_count(o) * part.rotates
    return power_of_two(count) if count and (part.out is not part.x or c.eps is not None) else 0


def _tensor_arguments(name: str, part: Part | None) -> dict[str, Any]:
    arguments: dict[str, Any] = {f"{name}_scale": part and part.scale}
    for own, x in ((name, part and part.x), (f"{name}_out", part and part.out)):
        # The stride of an axis of one element could hide that all is aligned.
        strides = (
            (0,) * 4 if x is None else tuple(s * (n > 1) for n, s in zip(x.shape, x.stride(), strict=True))
        )
        arguments |= {own: x} | named(own, "bshc", strides)
    return arguments


def _stage_arguments(o: Operands, c: Chain) -> dict[str, Any]:
    page, capacity = max(o.k_out.shape[1], 1), o.k_out.shape[0] * o.k_out.shape[1]
    return named("table", "bshc", table_strides(o)) | {
        "second_cos": o.second_cos,
        "second_sin": o.second_sin,
        "seq_inverse": inverse(o.q.shape[1]),
        "q_weight": c.q_weight,
        "k_weight": c.k_weight,
        "eps": float(c.eps or 0),
        "NORM_OFFSET": float(c.norm_offset),
        "slots": c.slots,
        "page": page,
        "page_inverse": inverse(page),
        "capacity": capacity,
        "WIDTH": o.q.shape[3],
        "START": o.rotary_start,
        "PAIRS": pair_count(o),
        "NORM": "none" if c.eps is None else "token" if c.by_token else "head",
        "MULTIPLIES": c.multiplies,
        "READ_ADJACENT": o.read_adjacent,
        "WRITE_ADJACENT": o.write_adjacent,
    }
