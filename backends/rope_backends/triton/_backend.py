"""The `triton` backend: compiled on a GPU, and in Triton's interpreter elsewhere."""

import torch
import triton

from rope_backends._jobs import DIFFERENTIABLE_CHAINS, backward_launch_of, launch_of, why_no_backward
from rope_backends.triton import rotate_, rotate_fused_
from rope_backends.triton._launch import launch, launch_backward
from rope_bench import Case, Job, Launch, Profile, __version__, torch_device


class TritonBackend:
    def open(self, device: str | None) -> Profile:
        tensors, library = torch_device(device), f"rope-bench {__version__} on Triton {triton.__version__}"
        self._has_fp8 = not tensors.startswith("cuda") or torch.cuda.get_device_capability(tensors) >= (8, 9)
        return Profile(
            tensors=tensors,
            angles="exact",
            library=library,
            interpreted=tensors == "cpu",
            **DIFFERENTIABLE_CHAINS,
        )

    def why_unsupported(self, case: Case) -> str | None:
        if case.fp8 != "none" and not self._has_fp8:
            return "Triton has no float8_e4m3fn before sm_89"
        return why_no_backward(case)

    def prepare(self, job: Job) -> Launch:
        if job.case.norm_backward:
            return backward_launch_of(job, launch_backward)
        return launch_of(job, launch, rotate_, rotate_fused_)
