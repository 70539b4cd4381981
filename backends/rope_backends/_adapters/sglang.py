"""SGLang's kernels, each with the second launch that SGLang itself makes for a store."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from rope_backends._adapters._engines import (
    HALVES,
    HEAD_NORM,
    PACKED_QKV,
    WARP,
    Axes,
    EngineKernel,
    aligned,
    dense_heads,
    float32_table,
    lacks_of_fixed_heads,
    one_head_stride,
    packed_qkv,
    packed_table,
    rows,
    span,
)
from rope_backends._adapters._sglang_modules import ANGLES, NORM, ROPE, STORE, Modules
from rope_bench import Case, Job, Launch

_TYPES = {"bfloat16": "bf16_t", "float16": "fp16_t"}
_MAY_STORE: Axes = {"store": ("none", "kv")}
_NORM = _MAY_STORE | HEAD_NORM | {"norm_offset": (0.0,)}
_SECOND_LAUNCH = "and store_cache in a second launch for a store"
_WIDTHS = (64, 128, 256)
_BLOCK = 128


class _Sglang(EngineKernel):
    FILE: ClassVar[str]

    def __init__(self, path: str = "") -> None:
        self._modules = Modules(path)

    def _load(self, tensors: str) -> str:
        return self._modules.version(self.FILE, STORE)

    def _lacks(self, case: Case) -> Iterator[str]:
        yield from super()._lacks(case)
        if case.source != "angles" and not float32_table(case):
            yield "takes a float32 table"
        if not case.k_heads:
            yield "needs key heads"
        if case.store == "none":
            return
        shared = case.cache_layout in ("k-then-v", "v-then-k") and case.k_heads == 1
        if not (dense_heads(case) and (case.cache_layout == "dense" or shared)):
            yield "stores a token's heads from one dense row into another"
        if self._stores_apart(case):
            if case.padding != "none":
                yield "store_cache asserts that no slot is negative"
            if any(size % (4 * WARP) for size in _row_bytes(case)) or not aligned(case, 8):
                yield "store_cache takes aligned rows of a multiple of 128 bytes"

    def _stores_apart(self, case: Case) -> bool:
        return True

    def _then_store(self, job: Job, first: Launch, k: Tensor) -> Launch:
        if job.case.store == "none":
            return first
        sizes, threads = _row_bytes(job.case), WARP
        # SGLang's own rule for how many threads share a row.
        while sum(sizes) >= 64 * threads and not any(size % (8 * threads) for size in sizes):
            threads *= 2
        kernel = f"StoreKVCacheKernel<{sizes[0]}, {sizes[1]}, {threads}, PDL>::run"
        store = self._modules.get(STORE, {"store": kernel}).store
        caches = _flat_caches(job)
        # The last argument is a slot to skip. SGLang pads with slot 0, which our cases use like any other.
        arguments = k.flatten(1), rows(job.v).flatten(1), *caches, job.slots, len(caches[0]), -1
        return lambda: (first(), store(*arguments))[1]


class SglangRope(_Sglang):
    FILE = ROPE
    CALLS = "rope.cuh, and store_cache in a second launch for some stores"
    AXES: ClassVar[Axes] = _MAY_STORE | {"table_dtype": ("float32",)}

    def _stores_apart(self, case: Case) -> bool:
        return case.partial or case.v_dim > 0 or case.head_dim.bit_count() > 1 or case.head_dim < 8

    def _lacks(self, case: Case) -> Iterator[str]:
        yield from super()._lacks(case)
        if not one_head_stride(case):
            yield "needs one head stride for q and k"
        if not _compiles(case.rotary_dim, case.pairing):
            yield "does not compile for this width"
        if not aligned(case, math.gcd(8, case.rotary_dim)):
            yield "reads vectors of up to 16 bytes; it does not check their alignment, and faults"

    def prepare(self, job: Job) -> Launch:
        case, kernels = job.case, {}
        # One module for each width keeps the builds few.
        for dtype, pairing in itertools.product(HALVES, ("half", "adjacent")):
            if _compiles(case.rotary_dim, pairing):
                kernel = f"FusedRopeKernel<{int(pairing == 'half')}, {case.rotary_dim}, PDL, {_TYPES[dtype]}>"
                kernels[f"{dtype}_{pairing}"] = f"{kernel}::run"
                if case.rotary_dim.bit_count() == 1 and case.rotary_dim >= 8:
                    kernels[f"{dtype}_{pairing}_store"] = f"{kernel}::run_fused"
        module, name = self._modules.get(ROPE, kernels), f"{case.dtype}_{case.pairing}"
        q, k, turn = rows(job.q), rows(job.k), (packed_table(job), job.positions.flatten())
        if case.store == "none" or self._stores_apart(case):
            return self._then_store(
                job, partial(getattr(module, name), span(q, case), span(k, case), *turn), k
            )
        return partial(
            getattr(module, f"{name}_store"), q, k, rows(job.v), *_flat_caches(job), *turn, job.slots
        )


class SglangNorm(_Sglang):
    FILE = NORM
    CALLS = f"qk_norm_rope, {_SECOND_LAUNCH}"
    CONTRACT: ClassVar[dict[str, Any]] = {"norm_rounding": "after-weight"}
    AXES: ClassVar[Axes] = _NORM | {"pairing": ("half",), "inplace": (False,), "table_dtype": ("float32",)}

    def _lacks(self, case: Case) -> Iterator[str]:
        yield from super()._lacks(case)
        yield from lacks_of_fixed_heads(case, _WIDTHS)
        if case.partial:
            yield "rotates the whole head only"
        if case.layout == "expanded" or not (dense_heads(case) and aligned(case, 8)):
            yield "takes a token's heads as one dense and aligned row, and overwrites k"

    def prepare(self, job: Job) -> Launch:
        case = job.case
        kernels = {dtype: f"qk_norm_rope<{_TYPES[dtype]}, {case.head_dim}, PDL>" for dtype in HALVES}
        kernel = getattr(self._modules.get(NORM, kernels), case.dtype)
        # It writes a new q, and k in place.
        q, k = job.spare_inputs()
        q_out = (
            job.q_out
            if job.q_out.is_contiguous()
            else torch.empty_like(q, memory_format=torch.contiguous_format)
        )
        rest = job.q_weight, job.k_weight, packed_table(job), job.positions.flatten(), case.eps
        launch = self._then_store(job, partial(kernel, rows(q), rows(k), rows(q_out), *rest), rows(k))
        results = (q_out, k) if case.store == "none" else (q_out,)
        return lambda: (launch(), results)[1]


class SglangAngles(_Sglang):
    FILE = ANGLES
    CALLS = f"fused_qk_norm_rope, {_SECOND_LAUNCH}"
    CONTRACT: ClassVar[dict[str, Any]] = {"angles": "fast", "frequencies": "made"}
    ASSUMES = ("dense-positions",)
    AXES: ClassVar[Axes] = {
        **(_NORM | PACKED_QKV),
        "dtype": ("bfloat16",),
        "source": ("angles",),
        "scaling": ("none",),
        "position_dtype": ("int32",),
    }

    def _lacks(self, case: Case) -> Iterator[str]:
        yield from super()._lacks(case)
        yield from lacks_of_fixed_heads(case, _WIDTHS)
        lanes, rest = divmod(case.rotary_dim * WARP, case.head_dim)
        if rest or (case.pairing == "half" and (lanes // 2).bit_count() != 1):
            yield "rotates whole lanes of a warp, and for half pairing a power of two of them"

    def prepare(self, job: Job) -> Launch:
        case, half = job.case, job.case.pairing == "half"
        shape = f"-DJIT_HEAD_DIM={case.head_dim}", f"-DJIT_INTERLEAVE={int(not half)}", "-DJIT_YARN=0"
        kernel = self._modules.get(ANGLES, {"run": "fused_qk_norm_rope"}, ["--use_fast_math", *shape]).run
        tensors = packed_qkv(job), job.q_weight, job.k_weight, job.positions.flatten()
        sizes, no_yarn = (case.heads, case.k_heads, case.k_heads, case.head_dim), (1.0, 0.0, 0.0, 1.0)
        first = partial(
            kernel, *tensors, *sizes, case.eps, float(case.base), int(half), *no_yarn, case.rotary_dim
        )
        return self._then_store(job, first, rows(job.k))


def _compiles(width: int, pairing: str) -> bool:
    """rope.cuh's static assertions, for 16-bit tensors."""
    return width // math.gcd(8, width) <= _BLOCK and not (pairing == "half" and width % 4)


def _row_bytes(case: Case) -> list[int]:
    return [2 * case.k_heads * width for width in (case.head_dim, case.v_dim or case.head_dim)]


def _flat_caches(job: Job) -> list[Tensor]:
    return [cache.view(cache.shape[0] * cache.shape[1], -1) for cache in (job.k_cache, job.v_cache)]
