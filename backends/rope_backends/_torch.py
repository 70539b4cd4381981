"""Plain eager PyTorch: the baseline that runs anywhere."""

from functools import partial

import torch

from rope_backends._jobs import DIFFERENTIABLE_CHAINS, chain_of, operands_of
from rope_backends._torch_attention import TorchAppend
from rope_backends._torch_chain import TorchChain
from rope_backends._torch_rotation import rotate_eagerly
from rope_bench import Case, Job, Launch, Profile, torch_device

_RARER_STAGES = ("centred-norm", "biases", "norm-after", "computed-scales")
_CACHES = ("append", "attention", "block-table", "one-row-queries", "unrotated-cache")


class TorchBackend:
    def open(self, device: str | None) -> Profile:
        return Profile(
            tensors=torch_device(device),
            angles="exact",
            library=f"torch {torch.__version__}",
            accepts=(*DIFFERENTIABLE_CHAINS["accepts"], *_RARER_STAGES, *_CACHES),
            keys="cache",
        )

    def why_unsupported(self, case: Case) -> str | None:
        return None

    def prepare(self, job: Job) -> Launch:
        if job.case.append != "none":
            return TorchAppend(job).forward
        if chain_of(job):
            return TorchChain(job).backward if job.case.backward else TorchChain(job).forward
        return partial(rotate_eagerly, operands_of(job))
