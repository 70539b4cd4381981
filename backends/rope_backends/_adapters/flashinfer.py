"""FlashInfer's two forms: a packed table by position, and angles made in the kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from packaging.version import Version

from rope_backends._adapters._engines import PACKED_AND_FLAT, packed_table
from rope_backends._adapters._importing import require
from rope_backends._adapters._preconditions import why_not_plain_span, why_not_rows_of_tokens
from rope_backends._adapters._signatures import callable_with
from rope_backends._adapters._tensors import CHANNELS, HEADS, merges, placements, tokens
from rope_backends._adapters._versions import Tested
from rope_backends._building import nvidia_gpu
from rope_bench import Case, Job, Launch, Profile, rope_config

TESTED = Tested("flashinfer", "0.6.3", "0.6.3")
_AXES: dict[str, tuple[object, ...]] = {
    "dtype": ("bfloat16", "float16"),
    "conjugate": (False,),
    "backward": (False,),
    "inplace": (True, False),
    "sections": ("none",),
    "out_layout": ("same",),
}
# How many arguments each function gets by position, and which by keyword.
_Calls = dict[str, tuple[int, tuple[str, ...]]]
_ANGLES = ("rotary_dim", "interleave", "rope_scale", "rope_theta")
_VECTOR = 8  # 16-bit elements in one 16-byte access
_UNALIGNED = "needs {} on 16-byte boundaries; it does not check, and faults"


def load_flashinfer(tensors: str) -> tuple[Any, str]:
    """The library and its version."""
    library = require("flashinfer", "pip install flashinfer-python")
    version = TESTED.admit(library.__version__)
    callable_with(library, "apply_rope_pos_ids", 3)
    # The first call compiles every rope kernel, which must not count against a case's time.
    q = torch.zeros(1, 1, 64, dtype=torch.float16, device=tensors)
    library.apply_rope_pos_ids(q, q, torch.zeros(1, dtype=torch.int64, device=tensors))
    return library, version


def has_fallback(library: Any) -> bool:
    """Whether its table and fp8 forms take a slower path for what is not aligned, and no longer fault."""
    return Version(library.__version__).release >= (0, 7, 8)


class _FlashInfer:
    CALLS: ClassVar[_Calls]

    def _load(self, device: str | None) -> str:
        self._library, self._version = load_flashinfer(tensors := nvidia_gpu(device))
        for name, (positional, keywords) in self.CALLS.items():
            for form in (name, f"{name}_inplace"):
                callable_with(self._library, form, positional, *keywords)
        return tensors

    def _function(self, name: str, case: Case) -> Any:
        return getattr(self._library, f"{name}_inplace" if case.inplace else name)

    def why_unsupported(self, case: Case) -> str | None:
        return why_not_plain_span(case) or why_not_rows_of_tokens(case) or self._why_unaligned(case)

    def _why_unaligned(self, case: Case) -> str | None:
        if case.head_dim % _VECTOR or any(view.storage_offset() % _VECTOR for view in placements(case)):
            return _UNALIGNED.format("every head")
        if case.pairing == "half" and case.rotary_dim // 2 % _VECTOR:
            return _UNALIGNED.format("both halves of the span")
        return None


class FlashInferTableBackend(_FlashInfer):
    CALLS: ClassVar[_Calls] = {"apply_rope_with_cos_sin_cache": (6, ())}

    def open(self, device: str | None) -> Profile:
        return Profile(
            tensors=self._load(device),
            axes=_AXES | {"source": ("position-table",), "table_dtype": ("float32",)},
            assumes=PACKED_AND_FLAT,
            library=self._version,
        )

    def why_unsupported(self, case: Case) -> str | None:
        if not merges(case, HEADS, CHANNELS):
            return "takes a token's heads as one dense row"
        return super().why_unsupported(case)

    def _why_unaligned(self, case: Case) -> str | None:
        if has_fallback(self._library):
            return None
        if case.rotary_dim % _VECTOR:
            return _UNALIGNED.format("a table's cosines and sines")
        return super()._why_unaligned(case)

    def prepare(self, job: Job) -> Launch:
        case = job.case
        q, k = (x.view(case.batch * case.seq, x.shape[HEADS] * case.head_dim) for x in (job.q, job.k))
        table = packed_table(job)
        apply = self._function("apply_rope_with_cos_sin_cache", case)
        is_neox = case.pairing == "half"
        return _launch(job, partial(apply, job.positions.flatten(), q, k, case.head_dim, table, is_neox))


class FlashInferAnglesBackend(_FlashInfer):
    CALLS: ClassVar[_Calls] = {
        "apply_rope_pos_ids": (3, _ANGLES),
        "apply_llama31_rope_pos_ids": (
            3,
            (*_ANGLES, "low_freq_factor", "high_freq_factor", "old_context_len"),
        ),
    }

    def open(self, device: str | None) -> Profile:
        return Profile(
            tensors=self._load(device),
            angles="fast",
            frequencies="scaled",
            axes=_AXES | {"source": ("angles",), "scaling": ("none", "linear", "llama3")},
            assumes=("dense-positions",),
            library=self._version,
        )

    def why_unsupported(self, case: Case) -> str | None:
        if case.head_dim not in (64, 128, 256, 512):
            return "takes heads of 64, 128, 256 or 512"
        return super().why_unsupported(case)

    def prepare(self, job: Job) -> Launch:
        case, config = job.case, rope_config(job.case)
        parameters = config["rope_parameters"]
        name, options = "apply_rope_pos_ids", dict[str, Any]()
        if case.scaling == "llama3":
            name = "apply_llama31_rope_pos_ids"
            options = {key: float(parameters[key]) for key in ("low_freq_factor", "high_freq_factor")}
            options["old_context_len"] = parameters["original_max_position_embeddings"]
        call = partial(
            self._function(name, case),
            *(tokens(job.q), tokens(job.k), job.positions.flatten()),
            rotary_dim=case.rotary_dim,
            interleave=case.pairing == "adjacent",
            rope_scale=1.0 if case.scaling == "none" else float(parameters["factor"]),
            rope_theta=float(case.base),
            **options,
        )
        return _launch(job, call)


def _launch(job: Job, call: Callable[[], Any]) -> Launch:
    if job.case.inplace:
        return call
    shapes = job.q.shape, job.k.shape
    return lambda: [result.view(shape) for result, shape in zip(call(), shapes, strict=True)]
