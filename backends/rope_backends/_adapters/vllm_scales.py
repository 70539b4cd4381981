"""vLLM's Triton kernels for DeepSeek V4, which rotate a tensor and compute its scales for fp8."""

import inspect
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar

import torch

from rope_backends._adapters._engines import (
    HALVES,
    PACKED_AND_FLAT,
    Axes,
    float32_table,
    packed_table,
    rows,
)
from rope_backends._adapters._importing import (
    existing_file,
    file_version,
    import_lone_file,
    installed_file,
    require,
)
from rope_backends._adapters._preconditions import why_not_rows_of_tokens
from rope_backends._adapters._signatures import callable_with
from rope_bench import Case, Job, Launch, Profile, Unavailable, torch_device

_FP8_LARGEST = 448.0
_AXES: Axes = {
    "source": ("position-table",),
    "pairing": ("adjacent",),
    "output_pairing": ("adjacent",),
    "rotary_start": ("end",),
    "backward": (False,),
    "inplace": (False,),
    "sections": ("none",),
    "out_layout": ("same",),
    "k_heads": (0,),
    "fp8": ("q",),
    "computed_scales": ("q",),
    "scale_rounding": ("power-of-two",),
}


class _ScalingKernel:
    FILE: ClassVar[str]
    AXES: ClassVar[Axes]

    def __init__(self, path: str = "") -> None:
        self._path = existing_file(path) if path else None

    def open(self, device: str | None) -> Profile:
        file, tensors = f"models/deepseek_v4/common/ops/{self.FILE}", torch_device(device)
        advice = f"pip install 'vllm>=0.36', or give its {self.FILE} after a colon"
        path = self._path or installed_file("vllm", file, advice)
        capability = (0, 0) if tensors == "cpu" else torch.cuda.get_device_capability(tensors)
        if tensors != "cpu" and capability < (8, 9):
            raise Unavailable("Triton has no float8_e4m3fn before sm_89")
        self._bind(import_lone_file(path, _stand_ins(dependent_launch=capability >= (9, 0))))
        return Profile(
            tensors=tensors,
            axes=_AXES | self.AXES,
            takes_k=False,
            assumes=PACKED_AND_FLAT,
            library=f"vllm {file_version(path)}",
            interpreted=tensors == "cpu",
        )

    def _bind(self, module: ModuleType) -> None:
        raise NotImplementedError

    def why_unsupported(self, case: Case) -> str | None:
        return why_not_rows_of_tokens(case)


class VllmInverse(_ScalingKernel):
    """Of attention's output. It stores its scales with the tokens innermost, so the adapter copies them."""

    FILE = "fused_inv_rope_fp8_quant.py"
    AXES: ClassVar[Axes] = {
        "dtype": HALVES,
        "table_dtype": ("float32",),
        "conjugate": (True,),
        "scale_floor": (1e-10,),
    }

    def _bind(self, module: ModuleType) -> None:
        self._apply = callable_with(module, "_fused_inv_rope_fp8_quant_kernel_impl", 16)

    def why_unsupported(self, case: Case) -> str | None:
        if case.head_dim.bit_count() != 1:
            return "takes heads of 2ⁿ channels"
        return super().why_unsupported(case) if float32_table(case) else "takes a float32 table"

    def prepare(self, job: Job) -> Launch:
        case, table = job.case, packed_table(job)
        tokens, group = case.batch * case.seq, case.group or case.head_dim
        width, aligned_tokens = case.heads * case.head_dim, -(-tokens // 4) * 4
        x, positions, scales = rows(job.q), job.positions.view(-1), job.q_scales

        def launch() -> list[torch.Tensor]:
            codes, found = self._apply(
                x, positions, table, case.heads, group, case.head_dim // group,
                case.rotary_start, case.rotary_dim // 2, False, _FP8_LARGEST,
                aligned_tokens, tokens, 1, width, width // group, True,
            )  # fmt: skip
            scales.view(found.shape).copy_(found)
            return [codes.view(job.q.shape), job.k]

        return launch


class VllmIndexer(_ScalingKernel):
    """Of the indexer's q. It multiplies each head's weight by its scale, so weights of 1 give the scales."""

    FILE = "fused_indexer_q.py"
    AXES: ClassVar[Axes] = {
        "dtype": ("bfloat16",),  # it rounds to that, whatever it is given
        "conjugate": (False,),
        "group": (0,),
        "scale_floor": (1e-4,),
    }

    def _bind(self, module: ModuleType) -> None:
        self._apply = callable_with(
            module, "_FUSED_INDEXER_Q_ROPE_QUANT_TRITON_KERNEL", 8, "fp8_max", "use_fnuz"
        )

    def why_unsupported(self, case: Case) -> str | None:
        if case.rotary_dim.bit_count() != 1 or case.rotary_start.bit_count() > 1:
            return "takes 2ⁿ channels in the span, and 2ᵐ or none before it"
        return super().why_unsupported(case)

    def prepare(self, job: Job) -> Launch:
        scales = job.q_scales.flatten(0, 1)[..., 0]
        ones = job.constant("ones", torch.ones(scales.shape, dtype=job.q.dtype))
        arguments = job.positions.view(-1), rows(job.q), packed_table(job), ones, 1.0, 1.0, rows(job.q_out)
        return lambda: self._apply(*arguments, scales, fp8_max=_FP8_LARGEST, use_fnuz=False)


class _Owner:
    """For vLLM's base class of a kernel, whose own work is to compile ahead of time."""

    def __class_getitem__(cls, key: object) -> type:
        return cls


def _launcher(describe: Callable[..., Any]) -> Callable[..., None]:
    """For vLLM's decorator. What `describe` leaves out of a launch comes from its arguments of that name."""
    signature = inspect.signature(describe)

    def launch(owner: Any, *arguments: Any, **keywords: Any) -> None:
        grid, stated = describe(owner, *arguments, **keywords)
        given = signature.bind(owner, *arguments, **keywords).arguments
        named = {
            name: given.get(name, given.get(name.removesuffix("_ptr"))) for name in owner.kernel.arg_names
        }
        owner.kernel[grid](**{name: x for name, x in named.items() if x is not None} | stated)

    vars(launch)["__signature__"] = signature
    return launch


def _stand_ins(dependent_launch: bool) -> dict[str, dict[str, object]]:
    triton = require("triton", "pip install triton")
    platform = SimpleNamespace(is_arch_support_pdl=lambda: dependent_launch, is_rocm=lambda: False)
    return {
        "vllm.model_executor.warmup.jit_warmup": {"kernel_launcher": _launcher, "WarmupChoices": None},
        "vllm.model_executor.warmup.jit_warmup_triton_helper": {
            "VllmTritonJitKernel": _Owner,
            "LaunchSpec": None,
            "TritonWarmupTensor": None,
        },
        "vllm.platforms": {"current_platform": platform},
        "vllm.triton_utils": {"triton": triton, "tl": triton.language},
        "vllm.utils.import_utils": {"has_cutedsl": None},
        "vllm.utils.torch_utils": {"direct_register_custom_op": lambda **operator: None},
    }
