"""onnxruntime's GroupQueryAttention on the CPU, with `do_rotary`. Past and present share their memory."""

from functools import lru_cache
from typing import Any

import torch

from rope_backends._adapters._preconditions import WITH_A_CACHE, why_not_plain_span
from rope_backends._adapters.onnxruntime import ELEMENT_TYPES, bound_to, cpu_library, one_graph
from rope_bench import Case, Job, Launch, Profile

_INPUTS = ("q", "k", "v", "past_k", "past_v", "last", "total", "cos", "sin")  # in the operator's order
_OUTPUTS = ("output", "present_k", "present_v")


class GroupQueryAttentionBackend:
    def open(self, device: str | None) -> Profile:
        return Profile(
            tensors="cpu",
            library=cpu_library(device),
            assumes=("dense-tables",),  # an ONNX tensor has no strides
            axes=WITH_A_CACHE
            | {
                "append": ("kv",),
                "attention": ("softmax",),
                "causal": (True,),
                "score_scale": ("usual", "smaller", "larger"),
                "dtype": ("float32", "float16"),
                "source": ("position-table",),
                "table_dtype": ("same",),
                "layout": ("contiguous", "misaligned"),
                "cache_layout": ("heads-first",),
            },
        )

    def why_unsupported(self, case: Case) -> str | None:
        if case.head_dim % 16 or case.rotary_dim % 16:
            return "needs 16 to divide the head and its rotated span"
        if case.batch > 1 and case.seq > 1 and case.positions != "sequence":
            return "takes several new tokens after a past for one batch row only"
        return why_not_plain_span(case)

    def prepare(self, job: Job) -> Launch:
        case, lengths = job.case, job.cache_seqlens
        q, k, v, output = (x.view(case.batch, case.seq, -1) for x in (job.q, job.k, job.v, job.q_out))
        caches = job.k_cache.transpose(1, 2), job.v_cache.transpose(1, 2)
        last, total = torch.empty_like(lengths), lengths.new_empty(())
        inputs = dict(zip(_INPUTS, (q, k, v, *caches, last, total, job.cos, job.sin), strict=True))
        session = _session(
            tuple((name, ELEMENT_TYPES[x.dtype]) for name, x in inputs.items()),
            num_heads=case.heads,
            kv_num_heads=case.k_heads,
            rotary_interleaved=int(case.pairing == "adjacent"),
            scale=0.0 if case.score_scale == "usual" else job.softmax_scale,
        )
        run = bound_to(session, inputs, dict(zip(_OUTPUTS, (output, *caches), strict=True)))

        def launch() -> None:
            torch.add(lengths, case.seq - 1, out=last)
            total.copy_(last.max() + 1)
            run()

        return launch


@lru_cache(maxsize=8)
def _session(inputs: tuple[tuple[str, int], ...], **attributes: float) -> Any:
    node = ("GroupQueryAttention", _INPUTS, _OUTPUTS, {"do_rotary": 1, **attributes})
    return one_graph("microsoft", [node], inputs)
