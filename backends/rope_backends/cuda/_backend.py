"""The `cuda` backend."""

from rope_backends._building import nvidia_gpu
from rope_backends._jobs import DIFFERENTIABLE_CHAINS, backward_launch_of, launch_of, why_no_backward
from rope_backends.cuda import rotate_, rotate_fused_
from rope_backends.cuda._build import extension
from rope_bench import Case, Job, Launch, Profile, __version__

_SHARED_BYTES = 48 * 1024


class CudaBackend:
    def open(self, device: str | None) -> Profile:
        tensors = nvidia_gpu(device)
        extension()
        return Profile(
            tensors=tensors, angles="exact", library=f"rope-bench {__version__}", **DIFFERENTIABLE_CHAINS
        )

    def why_unsupported(self, case: Case) -> str | None:
        fits = case.rotary_dim * (8 if case.dtype == "float64" else 4) <= _SHARED_BYTES
        return (
            why_no_backward(case) if fits else "the device has too little shared memory for this rotary_dim"
        )

    def prepare(self, job: Job) -> Launch:
        if job.case.norm_backward:
            return backward_launch_of(job, extension().launch_backward)
        return launch_of(job, extension().launch, rotate_, rotate_fused_)
