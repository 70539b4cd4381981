"""The Triton kernel of xformers' `rope_padded`, which rotates and appends.

It is launched as `rope_padded` launches it. That function itself needs a GPU and a second package.
"""

import importlib.metadata
import sys
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from rope_backends._adapters._importing import existing_file, file_version, import_file, require
from rope_backends._adapters._preconditions import WITH_A_CACHE, why_not_plain_span, why_not_rows_of_tokens
from rope_backends._adapters._tensors import tokens
from rope_backends._adapters._versions import Tested
from rope_bench import Case, Job, Launch, Profile, Unavailable, UsageError, rope_config, torch_device

TESTED = Tested("xformers", "0.0.36", "0.0.36")
_FILE = "xformers/ops/_triton/rope_padded_kernels.py"
_LLAMA3 = {
    "dynamic_old_context_len": "original_max_position_embeddings",
    "dynamic_scale_factor": "factor",
    "dynamic_low_freq_factor": "low_freq_factor",
    "dynamic_high_freq_factor": "high_freq_factor",
}


class XformersBackend:
    def __init__(self, path: str = "") -> None:
        self._path = existing_file(path) if path else None

    def open(self, device: str | None) -> Profile:
        path, library = (self._path, f"xformers {file_version(self._path)}") if self._path else _installed()
        if (kernel := getattr(_imported(path), "_rope_padded_kernel", None)) is None:
            raise UsageError(f"{path} has no _rope_padded_kernel")
        self._kernel = kernel
        return Profile(
            tensors=(tensors := torch_device(device)),
            frequencies="scaled",
            axes=WITH_A_CACHE
            | {
                "append": ("kv",),
                "dtype": ("bfloat16", "float16", "float32"),
                "source": ("angles",),
                "scaling": ("none", "linear", "llama3"),
                "cache_layout": ("dense", "k-then-v", "v-then-k", "padded", "misaligned", "sparse"),
            },
            library=library,
            interpreted=tensors == "cpu",
        )

    def why_unsupported(self, case: Case) -> str | None:
        if case.partial:
            return "rotates the whole head only"
        if reason := why_not_rows_of_tokens(case):
            return reason
        if case.cache_layout == "sparse" and (case.k_heads * case.head_dim).bit_count() > 1:
            return "needs one stride between all places of a cache"
        return why_not_plain_span(case)

    def prepare(self, job: Job) -> Launch:
        case, cache = job.case, job.k_cache
        given = {"xq": job.q, "xk": job.k, "xv": job.v, "out_q": job.q_out}
        tensors = {name: tokens(x) for name, x in given.items()} | {
            "cache_k": cache[0],
            "cache_v": job.v_cache[0],
        }
        strides = {
            f"stride_{name.replace('_', '')}{axis}": stride
            for name, x in tensors.items()
            for axis, stride in zip("MGH", (x.stride(0), 0, x.stride(1)), strict=True)
        }
        rows = torch.arange(case.batch + 1, dtype=torch.int32)
        block = min(max(1 << (case.head_dim - 1).bit_length(), 128), 4096)
        call = partial(
            self._kernel[case.seq, case.batch, case.heads + 2 * case.k_heads],
            **tensors,
            **strides,
            **_frequencies(case),
            seqstartq=job.constant("seqstartq", rows * case.seq),
            seqstartk=job.constant("seqstartk", rows * (cache.stride(0) // cache.stride(1))),
            seqlenk=job.cache_seqlens,
            stride_seqlenk=job.cache_seqlens.stride(0),
            seqlenk_shift=case.seq,  # its lengths count the new tokens
            **dict.fromkeys(("stride_seqstartq", "stride_seqstartk", "n_groups"), 1),
            **dict.fromkeys(("stride_seqpos", "cache_padding_length"), 0),
            first_seqpos=None,
            seqpos=None,
            k_start=case.heads,
            v_start=case.heads + case.k_heads,
            dim=case.head_dim,
            internal_dtype="",
            const_batch_strides=False,
            BLOCK_SIZE=block,
            adjacents=case.pairing == "adjacent",
            num_warps=min(max(block // 256, 1), 8),
        )

        def launch() -> None:
            call()

        return launch


def _frequencies(case: Case) -> dict[str, Any]:
    parameters, llama3 = rope_config(case)["rope_parameters"], case.scaling == "llama3"
    return {
        "theta": float(case.base),
        "linear_scale": float(parameters["factor"]) if case.scaling == "linear" else 1.0,
        "use_dynamic_scaling": llama3,
        **{theirs: float(parameters[key]) if llama3 else 0 for theirs, key in _LLAMA3.items()},
    }


def _installed() -> tuple[Path, str]:
    try:
        package = importlib.metadata.distribution("xformers")
    except importlib.metadata.PackageNotFoundError:
        advice = f"pip install --no-deps xformers, or give its {Path(_FILE).name} as xformers:PATH"
        raise Unavailable(f"xformers is not installed: {advice}") from None
    return Path(str(package.locate_file(_FILE))), TESTED.admit(package.version)


def _imported(path: Path) -> ModuleType:
    """The file needs one helper of its package, which only finds a function of Triton's."""
    libdevice = require("triton.language.extra.libdevice", "pip install triton")
    helper = SimpleNamespace(libdevice_find=partial(getattr, libdevice))
    with mock.patch.dict(sys.modules, {"xformers.triton.importing": helper}):
        return import_file(path)
