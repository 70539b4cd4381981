"""Table-driven rotation: the general form, and three other projects' operators expressed in it."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rope_reference._arguments import even, reals, whole
from rope_reference._pairs import Factors, Pairing, pair_channels


def rotate(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    pairing: Pairing = "half",
    output_pairing: Pairing | None = None,
    rotary_start: int = 0,
    conjugate: bool = False,
    second_cos: ArrayLike | None = None,
    second_sin: ArrayLike | None = None,
) -> NDArray[np.float64]:
    """Turn each pair (u, v) into (u·cos − v·sin, u·second_sin + v·second_cos); copy the other channels.

    x is [batch, seq, heads, head_dim]. The tables broadcast to [batch, seq, heads, pairs], and their
    last axis sets the number of pairs. The second tables default to the first.
    """
    x = head_vectors("x", x)
    factors = _factors(x, cos, sin, second_cos, second_sin, conjugate)
    return _turned(x, factors, rotary_start, read=pairing, write=output_pairing or pairing)


def rotate_transpose(
    grad: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    pairing: Pairing = "half",
    output_pairing: Pairing | None = None,
    rotary_start: int = 0,
    conjugate: bool = False,
    second_cos: ArrayLike | None = None,
    second_sin: ArrayLike | None = None,
) -> NDArray[np.float64]:
    """The gradient of `rotate`'s x, given its output's gradient and the same other arguments."""
    grad = head_vectors("grad", grad)
    factors = _factors(grad, cos, sin, second_cos, second_sin, conjugate).transposed()
    return _turned(grad, factors, rotary_start, read=output_pairing or pairing, write=pairing)


def batched_rotary_position_embedding(
    input_bsd: ArrayLike,
    cos_sd: ArrayLike,
    sin_sd: ArrayLike,
    interleaved: bool,
    use_1_row_sin_cos: bool = False,
) -> NDArray[np.float64]:
    """ck_tile's reference: [batch, seq, head_dim] by [rows, pairs]. Token t uses row t, or row 0."""
    x, cos, sin = reals("input_bsd", input_bsd), reals("cos_sd", cos_sd), reals("sin_sd", sin_sd)
    if x.ndim != 3:
        raise ValueError(f"input_bsd must be [batch, seq, head_dim], not shape {x.shape}")
    rows = 1 if use_1_row_sin_cos else x.shape[1]
    if cos.ndim != 2 or cos.shape != sin.shape or len(cos) < rows:
        raise ValueError(
            f"cos_sd and sin_sd must both be [at least {rows} rows, pairs], not {cos.shape} and {sin.shape}"
        )
    pairing: Pairing = "adjacent" if interleaved else "half"
    return rotate(x[:, :, None], cos[:rows, None], sin[:rows, None], pairing=pairing)[:, :, 0]


def fused_partial_rope(x: ArrayLike, cos: ArrayLike, sin: ArrayLike) -> NDArray[np.float64]:
    """Paddle's operator: the last channels are read as adjacent pairs and written in halves.

    The tables are [1, seq, 1, rotary_dim], with one column for each output channel.
    """
    x, cos, sin = head_vectors("x", x), reals("cos", cos), reals("sin", sin)
    if cos.ndim != 4 or cos.shape != sin.shape or cos.shape[-1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin must both be [1, seq, 1, at most {x.shape[-1]}], not {cos.shape} and {sin.shape}"
        )
    width = even("the tables' width", cos.shape[-1])
    factors = _factors(
        x, cos[..., : width // 2], sin[..., : width // 2], cos[..., width // 2 :], sin[..., width // 2 :]
    )
    return _turned(x, factors, x.shape[-1] - width, read="adjacent", write="half")


def complex_mul(a: ArrayLike, b: ArrayLike, conj: bool = False) -> NDArray[np.float64]:
    """a·b, or a·conj(b). The last axes hold (real, imaginary), and the others broadcast."""
    a, b = reals("a", a), reals("b", b)
    if a.shape[-1:] != (2,) or b.shape[-1:] != (2,):
        raise ValueError(f"a and b must end in an axis of (real, imaginary), not {a.shape} and {b.shape}")
    factors = Factors(b[..., 0], b[..., 1], b[..., 0], b[..., 1])
    return np.stack((factors.conjugated() if conj else factors).turn(a[..., 0], a[..., 1]), axis=-1)


def head_vectors(name: str, values: ArrayLike) -> NDArray[np.float64]:
    array = reals(name, values)
    if array.ndim != 4:
        raise ValueError(f"{name} must be [batch, seq, heads, head_dim], not shape {array.shape}")
    return array


def _factors(
    x: NDArray[np.float64],
    cos: ArrayLike,
    sin: ArrayLike,
    second_cos: ArrayLike | None,
    second_sin: ArrayLike | None,
    conjugate: bool = False,
) -> Factors:
    given = (cos, sin, cos if second_cos is None else second_cos, sin if second_sin is None else second_sin)
    tables = {name: reals(name, table) for name, table in zip(Factors._fields, given, strict=True)}
    shape = (*x.shape[:3], max(table.shape[-1] if table.ndim else 1 for table in tables.values()))
    for name, table in tables.items():
        try:
            tables[name] = np.broadcast_to(table, shape)
        except ValueError:
            raise ValueError(
                f"{name} of shape {table.shape} does not broadcast to [batch, seq, heads, pairs] = {shape}"
            ) from None
    factors = Factors(**tables)
    return factors.conjugated() if conjugate else factors


def _turned(
    x: NDArray[np.float64], factors: Factors, start: int, *, read: Pairing, write: Pairing
) -> NDArray[np.float64]:
    start, pairs = whole("rotary_start", start, least=0), factors.cos.shape[-1]
    if start + 2 * pairs > x.shape[-1]:
        raise ValueError(f"{pairs} pairs from rotary_start {start} do not fit in a head of {x.shape[-1]}")
    u, v = pair_channels(read, start, pairs)
    first, second = pair_channels(write, start, pairs)
    y = x.copy()
    y[..., first], y[..., second] = factors.turn(x[..., u], x[..., v])
    return y
