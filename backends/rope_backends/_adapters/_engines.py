"""What the adapters of serving engines share: tokens on one axis, one table, and a paged cache."""

from collections.abc import Iterator
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from rope_backends._adapters._preconditions import why_not_rows_of_tokens
from rope_backends._adapters._tensors import BATCH, CHANNELS, HEADS, SEQ, merges, placements
from rope_backends._building import nvidia_gpu
from rope_bench import Case, Job, Profile

Axes: TypeAlias = dict[str, tuple[object, ...]]
HALVES = ("bfloat16", "float16")
WARP = 32
PACKED_QKV: Axes = {"layout": ("packed-qkv",), "packed_v": (True,), "v_dim": (0,)}
HEAD_NORM: Axes = {"norm": ("head",), "weights": ("random", "ones")}
_AXES: Axes = {
    "dtype": HALVES,
    "source": ("position-table",),
    "conjugate": (False,),
    "backward": (False,),
    "inplace": (True,),
    "sections": ("none",),
    "out_layout": ("same",),
    "scale": ("divide",),
}
# The table is packed once, in `prepare`, and the kernels take positions as one dense row.
PACKED_AND_FLAT = ("constant-tables", "dense-positions")


class EngineKernel:
    """A subclass states its axes and contract, and adds to `_lacks`."""

    AXES: ClassVar[Axes] = {}
    CONTRACT: ClassVar[dict[str, Any]] = {}
    ASSUMES: ClassVar[tuple[str, ...]] = PACKED_AND_FLAT
    CALLS: ClassVar[str]  # shown beside the version

    def open(self, device: str | None) -> Profile:
        tensors = nvidia_gpu(device)
        return Profile(
            tensors=tensors,
            axes=_AXES | self.AXES,
            assumes=self.ASSUMES,
            library=f"{self._load(tensors)}, {self.CALLS}",
            **self.CONTRACT,
        )

    def _load(self, tensors: str) -> str:
        """Returns the library's name and version."""
        raise NotImplementedError

    def why_unsupported(self, case: Case) -> str | None:
        return next(self._lacks(case), None)

    def _lacks(self, case: Case) -> Iterator[str]:
        if case.output_pairing != case.pairing:
            yield "writes pairs as it reads them"
        if reason := why_not_rows_of_tokens(case):
            yield reason
        if case.cache_layout == "strided":
            yield "needs a cache with a channel stride of 1"


def lacks_of_fixed_heads(case: Case, widths: tuple[int, ...]) -> Iterator[str]:
    """Reasons to decline a case, for a kernel that is compiled for a few head sizes."""
    if case.head_dim not in widths:
        yield f"takes heads of {', '.join(map(str, widths))}"
    if case.rotary_start:
        yield "rotates a leading span only"
    if not case.k_heads:
        yield "needs key heads"


def float32_table(case: Case) -> bool:
    return "float32" in (case.dtype, case.table_dtype)


def one_head_stride(case: Case) -> bool:
    return len({x.stride(HEADS) for x in placements(case)}) <= 1


def dense_heads(case: Case) -> bool:
    return merges(case, HEADS, CHANNELS)


def aligned(case: Case, elements: int) -> bool:
    """Whether each head's span starts at a multiple of so many elements."""
    steps = [(x.storage_offset() + case.rotary_start, *x.stride()[:CHANNELS]) for x in placements(case)]
    return not any(step % elements for own in steps for step in own)


def rows(x: Tensor) -> Tensor:
    """[tokens, heads, width]. Unlike a view, it keeps the stride of a lone head, which kernels read."""
    tokens, by_token = x.shape[BATCH] * x.shape[SEQ], x.stride(BATCH if x.shape[SEQ] == 1 else SEQ)
    if tokens == 1:  # any stride would do, but kernels refuse one that is shorter than a row
        by_token = x.shape[HEADS] * x.stride(HEADS)
    return x.as_strided((tokens, *x.shape[HEADS:]), (by_token, *x.stride()[HEADS:]))


def span(x: Tensor, case: Case) -> Tensor:
    return x[..., case.rotary_start : case.rotary_start + case.rotary_dim]


def packed_qkv(job: Job) -> Tensor:
    case = job.case
    width = (case.heads + 2 * case.k_heads) * case.head_dim
    return job.q.as_strided((case.batch * case.seq, width), (width, 1))


def packed_table(job: Job) -> Tensor:
    return job.constant("cos_sin_cache", torch.cat([job.cos, job.sin], dim=-1))
