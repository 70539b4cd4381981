"""A case's frequencies, magnitude and position axes."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, cast

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from rope_bench._cases.case import BY_LENGTH, COUNTED, ROW_TABLES, Case
from rope_reference._scaling import ladder, scaled_frequencies
from rope_reference._sections import SectionLayout, pair_axes

_Positive = Annotated[float, Meta(gt=0, le=1e30)]
_Length = Annotated[int, Meta(gt=0)]
PARAMETER_TYPES: dict[str, Any] = {
    **dict.fromkeys(("factor", "attention_factor", "beta_fast", "beta_slow"), _Positive),
    **dict.fromkeys(("low_freq_factor", "high_freq_factor", "short_mscale", "long_mscale"), _Positive),
    **dict.fromkeys(("mscale", "mscale_all_dim", "partial_rotary_factor"), float),
    **dict.fromkeys(("max_position_embeddings", "original_max_position_embeddings"), _Length),
    **dict.fromkeys(("short_factor", "long_factor"), list[_Positive]),
    **dict.fromkeys(("axis_bases", "axis_factors"), list[_Positive]),
    **dict.fromkeys(("truncate", "axes_alternate"), bool),
    "axis_dims": Annotated[list[Annotated[int, Meta(gt=0, multiple_of=2)]], Meta(min_length=1)],
    "freq_factors": list[Annotated[float, Meta(gt=0, lt=1e38)]],  # Gemma 4 stops pairs with 1e30 in float32
}
# What a rope type means when a suite gives only its name. Case ids rest on these, so they never change.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0, "max_position_embeddings": 1024},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 1024},
    "longrope": {"original_max_position_embeddings": 1024},
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 1024,
    },
    "proportional": {"partial_rotary_factor": 0.5},
    "per-axis": {"axis_dims": [16, 56, 56]},
}
_DEFAULT_CONTEXT = 4096


def rope_config(case: Case) -> dict[str, Any]:
    """The case as transformers spells it, with every rope key inside `rope_parameters`."""
    parameters: dict[str, Any] = {
        "rope_type": "default" if case.scaling == "none" else case.scaling,
        "rope_theta": case.base,
        "partial_rotary_factor": _share(case.rotary_dim, case.head_dim),
    }
    if case.scaling == "longrope":
        ramp = np.linspace(0.0, 1.0, case.rotary_dim // 2)
        parameters["short_factor"] = (1.125 + ramp).round(3).tolist()
        parameters["long_factor"] = (1.5 + 30 * ramp**2).round(3).tolist()
    if case.scaling == "factors":
        parameters["freq_factors"] = np.linspace(1.0, 8.0, case.rotary_dim // 2).round(3).tolist()
    parameters |= _DEFAULTS.get(case.scaling, {}) | json.loads(case.scaling_parameters or "{}")
    if case.scaling == "per-axis":
        pairs = shared_out(case.rotary_dim // 2, [width // 2 for width in parameters["axis_dims"]])
        parameters["axis_dims"] = [2 * count for count in pairs]
    layout, sizes = section_sizes(case.sections)
    if sizes and case.scaling != "axial":
        parameters |= {"mrope_section": list(sizes), "mrope_interleaved": layout == "alternating"}
    context = parameters.pop("max_position_embeddings", _DEFAULT_CONTEXT)
    return {"head_dim": case.head_dim, "max_position_embeddings": context, "rope_parameters": parameters}


def shared_out(pairs: int, sizes: Sequence[int]) -> tuple[int, ...]:
    """Sizes that do not add up to the pairs are taken as proportions. Raises ValueError for too few pairs."""
    if pairs >= len(sizes) and (total := sum(sizes)):
        if total == pairs:
            return tuple(sizes)
        later = [max(1, size * pairs // total) for size in sizes[1:]]
        if sum(later) < pairs:
            return (pairs - sum(later), *later)
    raise ValueError(f"{pairs} pairs cannot be shared among {len(sizes)} axes as {list(sizes)}")


def _share(width: int, head_dim: int) -> float:
    share = width / head_dim
    return share if int(head_dim * share) == width else math.nextafter(share, 1.0)


def context_length(case: Case) -> int:
    """The largest position plus one, on which dynamic and longrope scaling depend."""
    return case.seq if case.positions in COUNTED else case.max_position + 1


def longest_context(parameters: Mapping[str, Any], stated: int) -> int:
    """Of a model whose max_position_embeddings is `stated`. YaRN and dynamic scaling reach past that."""
    trained = parameters.get("original_max_position_embeddings", stated)
    stretched = trained * parameters.get("factor", 1) if parameters["rope_type"] in ("yarn", "dynamic") else 0
    return min(2**31, max(stated, int(stretched)))


def table_rows(case: Case) -> int:
    rows = context_length(case) if case.source == "position-table" else case.seq
    return max(rows, 1) + case.spare_rows


def table_entries(case: Case) -> int:
    """Of a table of rows, which may be far larger than q and k."""
    return table_rows(case) * (case.rotary_dim // 2) if case.source in ROW_TABLES else 0


def frequencies(case: Case) -> tuple[NDArray[np.float64], float]:
    """inv_freq and the magnitude. Raises ValueError where the scaling does not fit the case."""
    length = context_length(case) if case.scaling in BY_LENGTH else 1
    return _frequencies(case.rotary_dim, case.base, case.scaling, case.scaling_parameters, max(length, 1))


@lru_cache(maxsize=4096)
def _frequencies(
    width: int, base: float, scaling: Any, parameters: str, length: int
) -> tuple[NDArray[np.float64], float]:
    config = rope_config(
        Case(head_dim=width, rotary_dim=width, base=base, scaling=scaling, scaling_parameters=parameters)
    )
    return scaled_frequencies(
        width,
        config["rope_parameters"],
        max_position_embeddings=config["max_position_embeddings"],
        seq_len=length,
    )


def is_unscaled(case: Case) -> bool:
    """Whether the frequencies are the plain ladder of the base, whatever the magnitude."""
    return case.scaling == "none" or bool(
        np.allclose(frequencies(case)[0], ladder(case.base, case.rotary_dim), rtol=1e-15, atol=0)
    )


def section_sizes(sections: str) -> tuple[str, tuple[int, ...]]:
    layout, _, sizes = sections.partition(":")
    return layout, tuple(int(size) for size in sizes.split(",") if size)


def axis_count(case: Case) -> int:
    return len(section_sizes(case.sections)[1]) or 1


def pair_axis(case: Case) -> NDArray[np.int64]:
    layout, sizes = section_sizes(case.sections)
    pairs = case.rotary_dim // 2
    if not sizes:
        return np.zeros(pairs, dtype=np.int64)
    return pair_axes(cast(SectionLayout, layout), sizes, pairs)
