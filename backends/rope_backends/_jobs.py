"""From one of the harness's jobs to a call of our kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rope_backends._frequencies import pack_frequencies
from rope_backends._operands import Backward, Chain, Operands, split_pairs
from rope_bench import Case, Job

# Our kernels run every chain. With a store they write k to the cache alone, as `rotate_fused_` says.
CHAINS: dict[str, Any] = {"accepts": ("norm", "fp8", "store"), "keys": "cache"}
DIFFERENTIABLE_CHAINS: dict[str, Any] = CHAINS | {
    "accepts": (*CHAINS["accepts"], "float32-weights", "norm-backward")
}
_KEYWORDS = ("positions", "frequencies", "pair_axis", "magnitude", "rotary_start", "conjugate")
_CHAIN_KEYWORDS = (
    "v",
    "slots",
    "q_weight",
    "k_weight",
    "q_scale",
    "k_scale",
    "v_scale",
    "eps",
    "norm_offset",
)


def operands_of(job: Job, forward: bool = False) -> Operands:
    """The backward pass is the same rotation, with the pairings and the two sines swapped, and conjugated.

    With `forward`, a backward job gives the rotation of its forward pass.
    """
    case, backward = job.case, job.case.backward and not forward
    cos = sin = second_cos = second_sin = frequencies = None
    if case.source == "angles":
        frequencies = job.constant("frequencies", pack_frequencies(job.inv_freq))
    elif case.source == "full-table":
        adjacent = case.output_pairing == "adjacent"
        cos, second_cos = split_pairs(job.cos[:, :, None], adjacent)
        sin, second_sin = split_pairs(job.sin[:, :, None], adjacent)[:: -1 if backward else 1]
    else:
        cos, sin = (_broadcastable(table, job) for table in (job.cos, job.sin))
    read, written = (case.pairing, case.output_pairing)[:: -1 if backward else 1]
    by_position = case.source == "position-table" or (
        case.source == "angles" and case.positions != "sequence"
    )
    k_out = job.k_out if case.store == "none" else job.k_cache
    return Operands(
        *(job.q, job.k, job.q_out, k_out, cos, sin, second_cos, second_sin),
        positions=job.positions if by_position else None,
        frequencies=frequencies,
        pair_axis=job.pair_axis if by_position and case.sections != "none" else None,
        magnitude=job.magnitude if case.source == "angles" else 1.0,
        read_adjacent=read == "adjacent",
        write_adjacent=written == "adjacent",
        rotary_start=case.rotary_start,
        conjugate=case.conjugate != backward,
    )


def chain_of(job: Job) -> Chain | None:
    """None for a plain rotation."""
    case = job.case
    if case.norm == case.fp8 == case.store == "none":
        return None
    fields: dict[str, Any] = {f"{name}_scale": getattr(job, f"{name}_scale", None) for name in "qkv"}
    if case.norm != "none":
        fields |= {"eps": case.eps, "norm_offset": case.norm_offset, "by_token": case.norm == "token"}
        fields |= {} if case.weights == "none" else {"q_weight": job.q_weight, "k_weight": job.k_weight}
    if case.store != "none":
        fields |= {"slots": job.slots} | ({"v": job.v, "v_out": job.v_cache} if case.store == "kv" else {})
    return Chain(**fields, multiplies=case.scale == "multiply")


def why_no_backward(case: Case) -> str | None:
    return "a norm's gradients go to new tensors" if case.norm_backward and case.inplace else None


def backward_launch_of(job: Job, launch_backward: Callable[..., None]) -> Callable[[], None]:
    """Of a norm and rotation."""
    case, o = job.case, operands_of(job, forward=True)._replace(q=job.q_input, k=job.k_input)
    weights: list[Any] = [
        getattr(job, name, None) for name in ("q_weight", "k_weight", "q_weight_grad", "k_weight_grad")
    ]
    fields: tuple[Any, ...] = (job.q, job.k, *weights, case.eps, case.norm_offset, case.norm == "token")
    return partial(launch_backward, *o, *Backward(*fields))


def _broadcastable(table: torch.Tensor, job: Job) -> torch.Tensor:
    match job.case.source:
        case "table":
            return table[None, : job.case.seq, None]
        case "one-row":
            return table[None, :1, None]
        case "batch-table":
            return table[:, :, None]
    return table


def launch_of(
    job: Job, launch: Callable[..., None], rotate_: Callable[..., None], rotate_fused_: Callable[..., None]
) -> Callable[[], None]:
    """Where it can, the call goes through a public function, so its host time is what a user would see."""
    o, c = operands_of(job), chain_of(job)
    if o.second_cos is not None or not (c or job.case.inplace):
        return partial(launch, *o, *c or ())
    read, written = ("adjacent" if adjacent else "half" for adjacent in (o.read_adjacent, o.write_adjacent))
    keywords = {name: getattr(o, name) for name in _KEYWORDS}
    keywords |= {"pairing": read, "output_pairing": None if written == read else written}
    if c:
        keywords |= {name: getattr(c, name) for name in _CHAIN_KEYWORDS}
        keywords |= {"q_out": o.q_out, "k_out" if c.slots is None else "k_cache": o.k_out, "v_cache": c.v_out}
        keywords |= {"norm": "token" if c.by_token else "head", "scale": job.case.scale}
    # A user leaves out what has its default.
    function = rotate_fused_ if c else rotate_
    defaults = function.__kwdefaults__ or {}
    given = {name: value for name, value in keywords.items() if not _equal(value, defaults[name])}
    return partial(function, o.q, o.k, o.cos, o.sin, **given)


def _equal(value: object, default: object) -> bool:
    return not isinstance(value, torch.Tensor) and value == default
