"""A rotation that makes its own angles."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rope_reference._angles import reduced_angles, turn_fractions
from rope_reference._arguments import divisors, even, finite, positive, reals, whole
from rope_reference._documents import Config
from rope_reference._formats.files import read_path
from rope_reference._ggml import Mode, axes_and_rungs, yarn_ramp
from rope_reference._layer import Layer
from rope_reference._model_config import read_model
from rope_reference._pairs import Pairing, pair_channels
from rope_reference._tables import head_vectors, rotate, rotate_transpose


@dataclass(frozen=True, init=False, eq=False)
class Rope:
    """Pair j turns by positions[pair_axis[j]] × inv_freq[j], and grows by `magnitude`."""

    head_dim: int
    rotary_start: int
    rotary_dim: int
    pairing: Pairing
    output_pairing: Pairing
    inv_freq: NDArray[np.float64]
    pair_axis: NDArray[np.int64]
    magnitude: float
    conjugate: bool

    def __init__(
        self,
        head_dim: int,
        *,
        inv_freq: ArrayLike,
        rotary_start: int = 0,
        rotary_dim: int | None = None,
        pairing: Pairing = "half",
        output_pairing: Pairing | None = None,
        pair_axis: ArrayLike | None = None,
        magnitude: float = 1.0,
        conjugate: bool = False,
    ) -> None:
        frequencies = reals("inv_freq", inv_freq).copy()
        pairs = frequencies.size
        if frequencies.ndim != 1 or not np.isfinite(frequencies).all():
            raise ValueError("inv_freq must be a flat list of finite numbers, one for each pair")
        if rotary_dim not in (None, 2 * pairs):
            raise ValueError(f"rotary_dim must be twice the {pairs} values of inv_freq, not {rotary_dim!r}")
        rotary_start, head_dim = whole("rotary_start", rotary_start, least=0), whole("head_dim", head_dim)
        if rotary_start + 2 * pairs > head_dim:
            raise ValueError(f"{pairs} pairs from rotary_start {rotary_start} exceed head_dim {head_dim}")
        for order in (pairing, output_pairing or pairing):
            pair_channels(order, rotary_start, pairs)  # refuses an unknown pairing
        axes = np.zeros(pairs, dtype=np.int64) if pair_axis is None else _integers("pair_axis", pair_axis)
        if axes.shape != (pairs,) or (axes < 0).any():
            raise ValueError(f"pair_axis must hold a non-negative axis for each of the {pairs} pairs")
        frequencies.flags.writeable = axes.flags.writeable = False
        vars(self).update(
            head_dim=head_dim,
            rotary_start=rotary_start,
            rotary_dim=2 * pairs,
            pairing=pairing,
            output_pairing=output_pairing or pairing,
            inv_freq=frequencies,
            pair_axis=axes,
            magnitude=finite("magnitude", magnitude),
            conjugate=bool(conjugate),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rope) and self._values() == other._values()

    def __hash__(self) -> int:
        return hash(self._values())

    @classmethod
    def from_transformers(
        cls, config: Config, *, layer_type: str | None = None, seq_len: int | None = None
    ) -> Self:
        """From a config.json or a config object. `seq_len` is the largest position plus one, if not small."""
        return cls._from_layer(read_model(config).layer(layer_type), seq_len)

    @classmethod
    def all_from(cls, path: str | os.PathLike[str], *, seq_len: int | None = None) -> dict[str, Self]:
        """Every RoPE in a model's file or folder, by name. Warns of whatever it left unread."""
        reading = read_path(Path(path).expanduser())
        for sentence in reading.gaps:
            warnings.warn(f"{path}: {sentence}", stacklevel=2)
        return {name: cls._from_layer(layer, seq_len) for name, layer in reading.layers.items()}

    @classmethod
    def _from_layer(cls, layer: Layer, seq_len: int | None) -> Self:
        inv_freq, magnitude = layer.frequencies(seq_len)
        return cls(
            layer.head_dim,
            inv_freq=inv_freq,
            rotary_start=layer.rotary_start,
            pairing=layer.pairing,
            output_pairing=layer.output_pairing,
            pair_axis=layer.pair_axis(),
            magnitude=magnitude,
            conjugate=layer.conjugate,
        )

    @classmethod
    def from_ggml(
        cls,
        head_dim: int,
        *,
        mode: int,
        n_dims: int,
        freq_base: float = 10000.0,
        freq_scale: float = 1.0,
        ext_factor: float = 0.0,
        attn_factor: float = 1.0,
        beta_fast: float = 32.0,
        beta_slow: float = 1.0,
        n_ctx_orig: int = 0,
        sections: Sequence[int] | None = None,
        freq_factors: ArrayLike | None = None,
        n_offs: int = 0,
    ) -> Self:
        """From the arguments of `ggml_rope_ext` and `ggml_rope_multi`, as ggml's CPU backend reads them."""
        mode, n_dims = Mode(mode), even("n_dims", n_dims)
        freq_base, freq_scale = positive("freq_base", freq_base), positive("freq_scale", freq_scale)
        pairs = n_dims if mode is Mode.VISION else n_dims // 2
        if mode is Mode.VISION and 2 * n_dims != head_dim:
            raise ValueError(f"vision mode needs n_dims to be half of head_dim {head_dim}, not {n_dims}")
        if whole("n_offs", n_offs, least=0) % 2 or n_offs + 2 * pairs > whole("head_dim", head_dim):
            raise ValueError(
                f"n_offs {n_offs} must be even, and n_dims {n_dims} must fit in the head after it"
            )
        axes, rungs = axes_and_rungs(mode, sections, pairs)
        inv_freq = np.power(freq_base, -2 * rungs / n_dims)
        if freq_factors is not None:
            # ggml takes a longer tensor too, and reads its start.
            inv_freq /= divisors("freq_factors", np.atleast_1d(freq_factors)[:pairs], pairs)
        kept, magnitude = np.zeros(pairs), finite("attn_factor", attn_factor)
        if finite("ext_factor", ext_factor):
            kept = ext_factor * yarn_ramp(pairs, n_dims, freq_base, n_ctx_orig, beta_fast, beta_slow)
            magnitude *= 1 - 0.1 * math.log(freq_scale)
        return cls(
            head_dim,
            inv_freq=inv_freq * (kept + freq_scale * (1 - kept)),
            rotary_start=n_offs,
            pairing="adjacent" if mode is Mode.NORM else "half",
            pair_axis=axes,
            magnitude=magnitude,
        )

    def apply(self, x: ArrayLike, positions: ArrayLike) -> NDArray[np.float64]:
        """Rotate [batch, seq, heads, head_dim] by integer positions, [batch, seq] or [axes, batch, seq]."""
        return self._run(rotate, head_vectors("x", x), positions)

    def backward(self, grad: ArrayLike, positions: ArrayLike) -> NDArray[np.float64]:
        """The gradient of `apply`'s x, given its output's gradient."""
        return self._run(rotate_transpose, head_vectors("grad", grad), positions)

    def _run(
        self, rotation: Callable[..., NDArray[np.float64]], x: NDArray[np.float64], positions: ArrayLike
    ) -> NDArray[np.float64]:
        if x.shape[-1] != self.head_dim:
            raise ValueError(f"the last axis must be head_dim {self.head_dim}, not {x.shape[-1]}")
        by_pair = self._pair_positions(_integers("positions", positions), *x.shape[:2])
        angles = reduced_angles(np, by_pair[:, :, None], *turn_fractions(self.inv_freq))
        return rotation(
            x,
            self.magnitude * np.cos(angles),
            self.magnitude * np.sin(angles),
            pairing=self.pairing,
            output_pairing=self.output_pairing,
            rotary_start=self.rotary_start,
            conjugate=self.conjugate,
        )

    def _pair_positions(self, positions: NDArray[np.int64], batch: int, seq: int) -> NDArray[np.int64]:
        """[batch or 1, seq, pairs or 1]. Positions with no leading axis drive every pair, as text's do."""
        if positions.ndim not in (2, 3) or positions.shape[-2:] not in ((batch, seq), (1, seq)):
            raise ValueError(
                f"positions must be [{batch}, {seq}] or [axes, {batch}, {seq}], not shape {positions.shape}"
            )
        if positions.ndim == 2:
            return positions[..., None]
        if (self.pair_axis >= len(positions)).any():
            raise ValueError(f"positions must have {self.pair_axis.max() + 1} axes, not {len(positions)}")
        return np.moveaxis(positions[self.pair_axis], 0, -1)

    def _values(self) -> tuple[object, ...]:
        return tuple(tuple(np.ravel(getattr(self, field.name)).tolist()) for field in fields(self))


def _integers(name: str, values: ArrayLike) -> NDArray[np.int64]:
    array = np.asarray(values)
    if array.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, not {array.dtype}")
    if array.max(initial=0) > np.iinfo(np.int64).max:
        raise ValueError(f"{name} must fit in int64")
    return array.astype(np.int64)
