"""flash-attention 2's `flash_attn_with_kvcache`, which rotates, appends and attends."""

from functools import partial

from rope_backends._adapters._importing import require
from rope_backends._adapters._preconditions import WITH_A_CACHE, why_not_plain_span
from rope_backends._adapters._signatures import callable_with
from rope_backends._adapters.flash_attn import TESTED
from rope_backends._building import nvidia_gpu
from rope_bench import Case, Job, Launch, Profile

_KEYWORDS = (
    "k",
    "v",
    "rotary_cos",
    "rotary_sin",
    "cache_seqlens",
    "block_table",
    "softmax_scale",
    "causal",
    "rotary_interleaved",
)
_WIDEST_HEAD, _PAGE_STEP = 256, 256


class FlashAttnKvCacheBackend:
    def open(self, device: str | None) -> Profile:
        tensors, library = nvidia_gpu(device), require("flash_attn", "pip install flash-attn")
        version = TESTED.admit(library.__version__)
        self._attend = callable_with(library, "flash_attn_with_kvcache", 3, *_KEYWORDS)
        return Profile(
            tensors=tensors,
            axes=WITH_A_CACHE
            | {
                "append": ("kv",),
                "attention": ("softmax",),
                "paged": (False, True),
                "causal": (True, False),
                "unmasked_queries": ("one-row",),
                "score_scale": ("usual", "smaller", "larger"),
                "dtype": ("bfloat16", "float16"),
                "source": ("position-table",),
                "table_dtype": ("same",),
                "layout": ("contiguous", "packed-qkv", "heads-first", "padded"),
                "cache_layout": ("dense", "heads-first", "k-then-v", "v-then-k", "padded"),
            },
            assumes=("dense-tables", "dense-positions"),
            library=f"{version} (the adapter is tested only against a mock)",
        )

    def why_unsupported(self, case: Case) -> str | None:
        if case.head_dim > _WIDEST_HEAD or case.head_dim % 8 or case.rotary_dim % 16:
            return f"takes heads of up to {_WIDEST_HEAD} that 8 divides, and spans that 16 divides"
        if case.paged and case.page % _PAGE_STEP:
            return f"takes pages that {_PAGE_STEP} divides"
        return why_not_plain_span(case)

    def prepare(self, job: Job) -> Launch:
        case = job.case
        values = (job.k, job.v, job.cos, job.sin, job.cache_seqlens, job.block_table if case.paged else None)
        settings = (job.softmax_scale, case.causal, case.pairing == "adjacent")
        keywords = dict(zip(_KEYWORDS, (*values, *settings), strict=True))
        call = partial(self._attend, job.q, job.k_cache, job.v_cache, **keywords)
        return lambda: [call()]
