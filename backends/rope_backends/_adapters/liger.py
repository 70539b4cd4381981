"""Liger-Kernel's RoPE, in one named implementation; and for a chain, its RMSNorm before that.

`liger_rotary_pos_emb` chooses one by the shape and by what is installed, so one label could mean two kernels.
"""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

import torch

from rope_backends._adapters._importing import require
from rope_backends._adapters._signatures import callable_with
from rope_backends._adapters._tensors import autograd_launch, doubled_tables, norm_weights, placements
from rope_backends._adapters._versions import Tested
from rope_bench import Case, Job, Launch, Profile, Unavailable, torch_device

TESTED = Tested("liger-kernel", "0.8.5", "0.8.7")  # 0.8.4 always rotates the whole head
_ADVICE = "pip install liger-kernel"


class LigerBackend:
    def __init__(self, implementation: str = "nvidia-triton") -> None:
        self._implementation = implementation

    def open(self, device: str | None) -> Profile:
        require("liger_kernel", _ADVICE)
        library = TESTED.admit(version("liger-kernel"))
        require("liger_kernel.transformers.rope", _ADVICE)  # which registers the implementations
        backends = require("liger_kernel.backends", _ADVICE)
        try:
            chosen = callable_with(backends, "resolve_impl", 2)("rope", self._implementation)
        except backends.ImplNotAvailableError as error:
            raise Unavailable(str(error)) from None
        callable_with(chosen, "call", 4)
        self._apply = partial(callable_with(backends, "dispatch", 5, "impl"), "rope", impl=chosen.impl_name)
        self._norm = require("liger_kernel.ops.rms_norm", _ADVICE).LigerRMSNormFunction
        return Profile(
            tensors=(tensors := torch_device(device)),
            arithmetic="native",  # it computes in the tables' dtype
            norm_rounding="each",
            accepts=("norm", "norm-backward"),
            axes={
                "dtype": ("float32", "bfloat16", "float16"),
                "source": ("table", "batch-table"),
                "pairing": ("half",),
                "output_pairing": ("half",),
                "conjugate": (False,),
                "inplace": (True, False),
                "out_layout": ("same",),
                "weights": ("random", "ones"),
            },
            assumes=("constant-tables",),  # they are widened in `prepare`
            library=f"{library}, {chosen.impl_name}",
            interpreted=tensors == "cpu",
        )

    def why_unsupported(self, case: Case) -> str | None:
        if case.rotary_start:
            return "rotates a leading span only"
        if not case.k_heads:
            return "needs key heads"
        if case.backward:
            return "autograd does not return gradients in place" if case.inplace else None
        if case.norm != "none":
            return "its norm makes new tensors" if case.inplace else None
        if any(x.is_contiguous() != case.inplace for x in placements(case)):
            return "overwrites a contiguous tensor, and copies any other"
        return None

    def prepare(self, job: Job) -> Launch:
        cos, sin = doubled_tables(job)

        def forward(q: torch.Tensor, k: torch.Tensor, *weights: torch.Tensor) -> Sequence[torch.Tensor]:
            if weights:
                q, k = self._normed(q, weights[0], job.case), self._normed(k, weights[1], job.case)
            q, k = self._apply(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
            return q.transpose(1, 2), k.transpose(1, 2)

        if not job.case.backward:
            return partial(forward, job.q, job.k, *norm_weights(job))
        # A contiguous gradient is overwritten too, as for any kernel that declares `inplace`.
        return autograd_launch(job, forward, job.spare_inputs())

    def _normed(self, x: torch.Tensor, weight: torch.Tensor, case: Case) -> torch.Tensor:
        rows, casting = x.flatten(2) if case.norm == "token" else x, "gemma" if case.norm_offset else "llama"
        normed: torch.Tensor = self._norm.apply(rows, weight, case.eps, case.norm_offset, casting)
        return normed.view(x.shape)
