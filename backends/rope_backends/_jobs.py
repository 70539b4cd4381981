"""From one of the harness's jobs to a call of our kernels."""

from collections.abc import Callable
from functools import partial

import torch

from rope_backends._frequencies import pack_frequencies
from rope_backends._operands import Operands, split_pairs
from rope_bench import Job

# These ask nothing of a kernel that takes its frequencies and axes as data.
GIVEN = ("given-frequencies", "imrope")
# Our kernels also read whatever they are handed, by its strides, at each launch.
FEATURES = (
    *GIVEN,
    *("mixed-layouts", "seq-first", "prompts", "ragged", "new-positions"),
    *("table-halves", "rewritten-tables", "sliced-positions"),
)
_KEYWORDS = ("positions", "frequencies", "pair_axis", "magnitude", "rotary_start", "conjugate")


def operands_of(job: Job) -> Operands:
    """The backward pass is the same rotation, with the pairings and the two sines swapped, and conjugated."""
    case = job.case
    cos = sin = second_cos = second_sin = frequencies = None
    if case.source == "angles":
        frequencies = job.constant("frequencies", pack_frequencies(job.inv_freq))
    elif case.source == "full-table":
        adjacent = case.output_pairing == "adjacent"
        cos, second_cos = split_pairs(job.cos[:, :, None], adjacent)
        sin, second_sin = split_pairs(job.sin[:, :, None], adjacent)[:: -1 if case.backward else 1]
    else:
        cos, sin = (_broadcastable(table, job) for table in (job.cos, job.sin))
    read, written = (case.pairing, case.output_pairing)[:: -1 if case.backward else 1]
    by_position = case.source == "position-table" or (
        case.source == "angles" and case.positions != "sequence"
    )
    return Operands(
        *(job.q, job.k, job.q_out, job.k_out, cos, sin, second_cos, second_sin),
        positions=job.positions if by_position else None,
        frequencies=frequencies,
        pair_axis=job.pair_axis if by_position and case.sections != "none" else None,
        magnitude=job.magnitude if case.source == "angles" else 1.0,
        read_adjacent=read == "adjacent",
        write_adjacent=written == "adjacent",
        rotary_start=case.rotary_start,
        conjugate=case.conjugate != case.backward,
    )


def _broadcastable(table: torch.Tensor, job: Job) -> torch.Tensor:
    match job.case.source:
        case "table":
            return table[None, : job.case.seq, None]
        case "one-row":
            return table[None, :1, None]
        case "batch-table":
            return table[:, :, None]
    return table


def launch_of(job: Job, launch: Callable[..., None], rotate_: Callable[..., None]) -> Callable[[], None]:
    """In place, the call goes through the public function, so its host time is what a user would see."""
    o = operands_of(job)
    if not job.case.inplace or o.second_cos is not None:
        return partial(launch, *o)
    read, written = ("adjacent" if adjacent else "half" for adjacent in (o.read_adjacent, o.write_adjacent))
    keywords = {name: getattr(o, name) for name in _KEYWORDS}
    keywords |= {"pairing": read, "output_pairing": None if written == read else written}
    # A user leaves out what has its default.
    defaults = rotate_.__kwdefaults__ or {}
    given = {name: value for name, value in keywords.items() if not _equal(value, defaults[name])}
    return partial(rotate_, o.q, o.k, o.cos, o.sin, **given)


def _equal(value: object, default: object) -> bool:
    return not isinstance(value, torch.Tensor) and value == default
