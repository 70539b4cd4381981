"""What the fused kernel and its backward pass are told about a call: each tile's form, and the strides."""

import math
from typing import Any

import torch

from rope_backends._operands import Chain, Operands, Part, parts_of
from rope_backends._vectors import pair_count, table_strides
from rope_backends.triton._calls import inverse, named, power_of_two, rotation_arguments
from rope_backends.triton._tiles import Form

MOST_WARPS = 16
MOST_ROWS = 2**31  # tokens, slots or tiles, for a division by multiplying
_WIDEST_VECTOR = 16  # elements


def form_of(o: Operands, c: Chain, part: Part, unit: int, room: int, chunk: int, many: bool) -> Form:
    """With a tile of about `room` elements, or else of one head."""
    heads, width = part.x.shape[2:]
    norm = "none" if c.eps is None or not part.rotates else "token" if c.by_token else "head"
    rows = max(1, room // _row(o, c, part))
    tile_heads = power_of_two(heads) if norm == "token" else heads_a_tile(heads, rows, chunk)
    return Form(
        heads=heads,
        width=width,
        tile_tokens=min(max(1, rows // tile_heads), power_of_two(chunk)),
        tile_heads=tile_heads,
        tile_pairs=_pair_tiles(o)[0],
        tile_tail=_pair_tiles(o)[1],
        tile_rest=_rest(o, c, part),
        start=o.rotary_start,
        pairs=pair_count(o),
        unit=unit,
        table_unit=_table_unit(o),
        norm=norm,
        norm_offset=float(c.norm_offset),
        multiplies=c.multiplies,
        read_adjacent=o.read_adjacent,
        write_adjacent=o.write_adjacent,
        # Sharing takes time. It pays for many heads, for odd widths, and for factors that must be gathered.
        shares=o.pair_axis is not None or (many and tile_heads >= 4 and (heads > 16 or has_odd_width(o))),
    )


def heads_a_tile(heads: int, rows: int, chunk: int) -> int:
    """As many as leave no more than a seventh of the rows idle, since heads share their token's work."""
    count = min(rows, power_of_two(heads))
    while 7 * (-heads % count) > heads and count * chunk > rows:
        count //= 2
    return count


def has_odd_width(o: Operands) -> bool:
    return pair_count(o).bit_count() > 1


def has_tail(o: Operands) -> bool:
    return _pair_tiles(o)[1] > 0


def _pair_tiles(o: Operands) -> tuple[int, int]:
    """Just over a power of two, as with 36 pairs, one tile would be almost half idle. So there are two."""
    pairs = pair_count(o)
    half = power_of_two(pairs) // 2
    return (half, power_of_two(pairs - half)) if 4 * (pairs - half) <= half else (power_of_two(pairs), 0)


def _row(o: Operands, c: Chain, part: Part) -> int:
    """The elements of a tile that one head takes up, to the nearest power of two."""
    count = _rest(o, c, part) + (2 * sum(_pair_tiles(o)) if part.rotates else 0)
    return power_of_two(count * 3 // 4 or 1)


def _rest(o: Operands, c: Chain, part: Part) -> int:
    """The channels outside the span that must be moved, up to a power of two."""
    count = part.x.shape[3] - (2 * pair_count(o) if part.rotates else 0)
    return power_of_two(count) if count and (part.out is not part.x or c.eps is not None) else 0


def _strides(x: torch.Tensor) -> tuple[int, ...]:
    """0 for an axis of one element, whose stride could hide that all is aligned."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))


def common_unit(*tensors: torch.Tensor) -> int:
    """Triton itself notices only multiples of 16, and would move a head of 72 or 120 in single elements."""
    return math.gcd(_WIDEST_VECTOR, *(stride for x in tensors for stride in _strides(x)[:3]))


def _table_unit(o: Operands) -> int:
    return math.gcd(_WIDEST_VECTOR, *table_strides(o)[:3])


def token_room(o: Operands, c: Chain) -> int:
    """The elements of a tile that holds one token of q or k."""
    return max(power_of_two(part.x.shape[2]) * _row(o, c, part) for part in parts_of(o, c)[:2])


def tensor_arguments(name: str, x: torch.Tensor | None, unit: int) -> dict[str, Any]:
    strides = (0,) * 4 if x is None else _strides(x)
    return {name: x, f"{name}_c": strides[3]} | named(name, "bsh", strides, unit)


def shared_arguments(o: Operands, c: Chain, interpreted: bool) -> dict[str, Any]:
    """Those of the norm and the rotation."""
    strides, unit = table_strides(o), _table_unit(o)
    arguments = rotation_arguments(o, interpreted) | named("table", "bs", strides, unit)
    return arguments | {
        "table_h": strides[2] // unit or None,
        "table_c": strides[3],
        "second_cos": o.second_cos,
        "second_sin": o.second_sin,
        "seq_inverse": inverse(o.q.shape[1]),
        "q_weight": c.q_weight,
        "k_weight": c.k_weight,
        "eps": float(c.eps or 0),
    }
