"""A case in ggml's terms. Linear and YaRN scaling are left to the kernel, so that its own code is tested."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rope_backends._adapters._tensors import section_sizes
from rope_bench import Case, Job, rope_config

_STILL = 1e30  # the factor by which llama.cpp stops a pair from turning


def kernel_mode(case: Case) -> str:
    if case.scaling == "axial":
        return "vision"
    if case.sections != "none":
        return "multi"
    return "norm" if case.pairing == "adjacent" else "neox"


def ggml_parameters(job: Job) -> tuple[list[Any], NDArray[np.float32] | None]:
    """The kernel's arguments from n_past to sections, and its frequency factors if it needs any."""
    case = job.case
    block = rope_config(case)["rope_parameters"]
    inv_freq, attn_factor = job.inv_freq.cpu().numpy(), job.magnitude
    context = block.get("original_max_position_embeddings", 0)
    freq_scale, ext_factor, factors = 1.0, 0.0, None
    if case.scaling == "linear":
        freq_scale = 1 / block["factor"]
    # ggml always rounds the ramp's ends, so YaRN without that goes in as factors.
    elif case.scaling == "yarn" and block.get("truncate", True):
        freq_scale, ext_factor = 1 / block["factor"], 1.0
        attn_factor /= 1 + 0.1 * math.log(block["factor"])  # the kernel multiplies by this
    elif case.scaling not in ("none", "axial"):
        unscaled = case.base ** (-np.arange(0, case.rotary_dim, 2) / case.rotary_dim)
        still = np.full_like(unscaled, _STILL)
        factors = np.divide(unscaled, inv_freq, out=still, where=inv_freq != 0).astype(np.float32)
    n_dims = case.rotary_dim // 2 if case.scaling == "axial" else case.rotary_dim
    betas = block.get("beta_fast", 32), block.get("beta_slow", 1)
    scalars: list[Any] = [
        *map(np.int32, (0, n_dims, context)),
        *map(np.float32, (case.base, freq_scale, ext_factor, attn_factor, *betas)),
    ]
    if sizes := section_sizes(case):
        scalars.append(np.array([*sizes, 0, 0, 0][:4], dtype=np.int32))
    return scalars, factors
