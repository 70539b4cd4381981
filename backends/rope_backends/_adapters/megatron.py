"""Megatron-core's fused split of QKV, norm and rotation, with its backward pass."""

import torch
from torch import Tensor

from rope_backends._adapters._importing import (
    existing_file,
    file_version,
    import_lone_file,
    installed_file,
    require,
)
from rope_backends._adapters._signatures import callable_with
from rope_bench import Case, Job, Launch, Profile, torch_device

_FILE = "core/fusions/fused_qkv_qknorm_rope.py"
_ADVICE = f"pip install 'megatron-core>=0.21', or give its {_FILE} as megatron:PATH"
_WITH_MAGNITUDE = ("yarn", "longrope", "factors")


class MegatronBackend:
    """It takes QKV in groups of some query heads, one key head and one value head.

    Only with one key head is that a layout of ours. Other cases are copied into it, and are never timed.
    """

    def __init__(self, path: str = "", timed: bool = False) -> None:
        self._path, self._timed = existing_file(path) if path else None, timed

    def open(self, device: str | None) -> Profile:
        require("triton", "pip install triton")
        path, tensors = self._path or installed_file("megatron", _FILE, _ADVICE), torch_device(device)
        module = import_lone_file(path, {"megatron.core.utils": {"null_decorator": None}})
        self._apply = callable_with(module, "fused_qkv_qknorm_rope", 8)
        if tensors == "cpu":
            vars(module)["_num_sms"] = lambda index: 1  # it would ask a GPU
        return Profile(
            tensors=tensors,
            norm_rounding="after-weight",
            axes={
                "dtype": ("bfloat16", "float16", "float32"),
                "source": ("table",),
                "table_of": ("angles",),
                "pairing": ("half",),
                "output_pairing": ("half",),
                "conjugate": (False,),
                "inplace": (False,),
                "out_layout": ("same",),
                "packed_v": (False, True),
                "norm": ("head",),
                "weights": ("random", "ones"),
                "norm_offset": (0.0, 1.0),
            },
            accepts=("norm-backward", "float32-weights"),
            assumes=("constant-tables",),  # they are widened in `prepare`
            for_timing=None if self._timed else MegatronBackend(str(path), timed=True),
            library=f"megatron-core {file_version(path)}",
            interpreted=tensors == "cpu",
        )

    def why_unsupported(self, case: Case) -> str | None:
        if case.partial or case.head_dim.bit_count() != 1:
            return "rotates whole heads of 2ⁿ channels"
        if case.scaling in _WITH_MAGNITUDE:
            return "takes angles, and no magnitude"
        if not (case.heads and case.k_heads) or case.heads % case.k_heads:
            return "needs as many query heads for each key head"
        if self._timed and not (case.k_heads == 1 and (case.backward or case.packed_v)):
            return "is timed only where nothing is copied for it: on packed QKV with one key head"
        return None

    def prepare(self, job: Job) -> Launch:
        case = job.case
        angles = job.constant("freqs", torch.cat([job.freqs, job.freqs], dim=-1))
        settings = case.heads // case.k_heads, case.eps, bool(case.norm_offset)
        if not case.backward:
            as_it_lies = _one_group(job.q) if case.packed_v and case.k_heads == 1 else None

            def forward() -> list[Tensor]:
                qkv = _grouped(job.q, job.k) if as_it_lies is None else as_it_lies
                q, k, _ = self._apply(qkv, angles, None, job.q_weight, job.k_weight, *settings)
                return [q.transpose(0, 1), k.transpose(0, 1)]

            return forward

        inputs = _grouped(job.q_input, job.k_input), job.q_weight, job.k_weight
        qkv, *weights = (x.detach().requires_grad_() for x in inputs)
        results = self._apply(qkv, angles, None, *weights, *settings)
        incoming = job.q.transpose(0, 1), job.k.transpose(0, 1), torch.zeros_like(results[2])

        def backward() -> list[Tensor]:
            of_qkv, *of_weights = torch.autograd.grad(results, [qkv, *weights], incoming, retain_graph=True)
            heads = of_qkv.transpose(0, 1).unflatten(3, (-1, case.head_dim))
            return [heads[:, :, :, :-2].flatten(2, 3), heads[:, :, :, -2], *of_weights]

        return backward


def _grouped(q: Tensor, k: Tensor) -> Tensor:
    """A new [seq, batch, groups, channels], in which k stands in for v too."""
    groups = q.unflatten(2, (k.shape[2], q.shape[2] // k.shape[2])).flatten(3)
    return torch.cat([x.transpose(0, 1) for x in (groups, k, k)], dim=3).contiguous()


def _one_group(q: Tensor) -> Tensor:
    """The same, as a view of the packed QKV that q is part of."""
    batch, seq, heads, width = q.shape
    row = (heads + 2) * width
    return q.as_strided((seq, batch, 1, row), (q.stride(1), q.stride(0), row, 1))
