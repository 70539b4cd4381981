"""FlashInfer's attention for one request, with `pos_encoding_mode="ROPE_LLAMA"`. It appends nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rope_backends._adapters._importing import require
from rope_backends._adapters._preconditions import WITH_A_CACHE
from rope_backends._adapters._signatures import callable_with
from rope_backends._adapters.flashinfer import TESTED
from rope_backends._building import nvidia_gpu
from rope_bench import Case, Job, Launch, Profile, rope_config

_KEYWORDS = ("pos_encoding_mode", "sm_scale", "rope_scale", "rope_theta")
_DECODED_GROUPS = (1, 2, 3, 4, 8)  # heads for each key head; with any other count, decoding is a prefill too


class FlashInferAttentionBackend:
    def open(self, device: str | None) -> Profile:
        tensors, library = nvidia_gpu(device), require("flashinfer", "pip install flashinfer-python")
        version = TESTED.admit(library.__version__)
        self._decode = callable_with(library, "single_decode_with_kv_cache", 3, *_KEYWORDS)
        self._prefill = callable_with(library, "single_prefill_with_kv_cache", 3, "causal", *_KEYWORDS)
        return Profile(
            tensors=tensors,
            angles="fast",
            frequencies="scaled",
            axes=WITH_A_CACHE
            | {
                "append": ("nothing",),
                "attention": ("softmax",),
                "cache_holds": ("unrotated",),
                "causal": (True, False),
                "score_scale": ("usual", "smaller", "larger"),
                "dtype": ("bfloat16", "float16"),
                "head_dim": (128, 64, 256),
                "source": ("angles",),
                "scaling": ("none", "linear"),
                "pairing": ("half",),
                "output_pairing": ("half",),
                "layout": ("contiguous",),
                "cache_layout": ("dense",),
            },
            assumes=("constant-positions",),  # a length is the shape of the caches that it is given
            library=version,
        )

    def why_unsupported(self, case: Case) -> str | None:
        return "rotates the whole head only" if case.partial else None

    def prepare(self, job: Job) -> Launch:
        case = job.case
        factor = rope_config(case)["rope_parameters"].get("factor", 1.0)
        values = ("ROPE_LLAMA", job.softmax_scale, float(factor), float(case.base))
        options: dict[str, Any] = dict(zip(_KEYWORDS, values, strict=True))
        calls: list[Callable[[], torch.Tensor]] = []
        for q, keys, held, length in zip(
            job.q, job.k_cache, job.v_cache, job.cache_seqlens.tolist(), strict=True
        ):
            if case.seq == 1 and case.heads // case.k_heads in _DECODED_GROUPS:
                calls.append(partial(self._decode, q[0], keys[:length], held[:length], **options))
            else:
                calls.append(
                    partial(self._prefill, q, keys[:length], held[:length], causal=case.causal, **options)
                )
        shape = job.q.shape
        if case.batch == 1:
            return lambda: [calls[0]().view(shape)]
        return lambda: [torch.stack([call() for call in calls]).view(shape)]
