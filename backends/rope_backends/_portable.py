"""`rotate` and `rotate_fused` on any device, each by the best kernel that runs there."""

import contextlib
import importlib
import importlib.util
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from rope_backends._torch_function import rotate_in_torch
from rope_bench import Unavailable

KERNELS = ("cuda", "triton", "torch")  # the best first: CUDA's takes the least host time
_OLDEST_FOR_TRITON = (8, 0)
_loaded: dict[str, ModuleType] = {}


def rotate(
    q: Tensor,
    k: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    positions: Tensor | None = None,
    frequencies: Tensor | None = None,
    pair_axis: Tensor | None = None,
    magnitude: float = 1.0,
    pairing: str = "half",
    output_pairing: str | None = None,
    rotary_start: int = 0,
    conjugate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return q and k, both [batch, seq, heads, head_dim], rotated. It is differentiable in q and k."""
    return run(
        _best_for(q), q, k, cos, sin,
        positions=positions, frequencies=frequencies, pair_axis=pair_axis, magnitude=magnitude,
        pairing=pairing, output_pairing=output_pairing, rotary_start=rotary_start, conjugate=conjugate,
    )  # fmt: skip


def rotate_fused(
    q: Tensor,
    k: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    eps: float,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    norm: str = "head",
    norm_offset: float = 0.0,
    positions: Tensor | None = None,
    frequencies: Tensor | None = None,
    pair_axis: Tensor | None = None,
    magnitude: float = 1.0,
    pairing: str = "half",
    output_pairing: str | None = None,
    rotary_start: int = 0,
    conjugate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return q and k normed and rotated. It is differentiable in q, k and the weights."""
    if eps is None or not eps >= 0:
        raise ValueError("a norm takes eps, which must be 0 or more")
    return run(
        _best_for(q), q, k, cos, sin,
        eps=eps, q_weight=q_weight, k_weight=k_weight, norm=norm, norm_offset=norm_offset,
        positions=positions, frequencies=frequencies, pair_axis=pair_axis, magnitude=magnitude,
        pairing=pairing, output_pairing=output_pairing, rotary_start=rotary_start, conjugate=conjugate,
    )  # fmt: skip


def _best_for(q: Tensor) -> str:
    if not isinstance(q, Tensor):
        raise TypeError(f"q must be a tensor, not {type(q).__name__}")
    return kernel_for(q.device, None) or "torch"


def run(
    kernel: str, q: Tensor, k: Tensor, cos: Tensor | None, sin: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    """`kernel` comes from `kernel_for`. With `eps` among the options, it norms first."""
    if kernel == "torch":
        return rotate_in_torch(q, k, cos, sin, **options)
    module = _loaded[kernel]
    if _needs_an_operator(q, k, cos, sin, options.get("q_weight"), options.get("k_weight")):
        function = module.rotate_fused if "eps" in options else module.rotate
        results: tuple[Tensor, Tensor] = function(q, k, cos, sin, **options)
        return results
    # In decoding, the dispatch of an operator would take longer than the launch.
    q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    module.rotate_fused_(q, k, cos, sin, q_out=q_out, k_out=k_out, **options)
    return q_out, k_out


def _needs_an_operator(*tensors: Tensor | None) -> bool:
    """Whether autograd, a compiler or a tracer has to see the call."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or is_in_torch_dispatch_mode():
        return True
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors)


def kernel_for(device: torch.device, wanted: str | None) -> str | None:
    """The wanted kernel if it runs there, or without a wish the best one but plain torch."""
    return _chosen(device, wanted) or None


def _chosen(device: torch.device, wanted: str | None) -> str:
    return _first_that_runs(device, wanted)


# As torch.compiler.assume_constant_result marks it, which would import the compiler to do so.
vars(_chosen)["_dynamo_marked_constant"] = True


@cache
def _first_that_runs(device: torch.device, wanted: str | None) -> str:
    on_a_gpu = ("cuda", "triton") if device.type == "cuda" else ()
    for name in [wanted] if wanted else on_a_gpu:
        with contextlib.suppress(Unavailable):
            load(name, device)
            return name
    return ""


def load(name: str, device: torch.device) -> None:
    """Raises Unavailable with the reason, if that kernel does not run there."""
    if name == "torch":
        return
    if name == "cuda":
        _build_cuda(device)
    else:
        _require_triton(device)
    _loaded[name] = importlib.import_module(f"rope_backends.{name}")


def _build_cuda(device: torch.device) -> None:
    if device.type != "cuda":
        raise Unavailable("it needs an NVIDIA GPU")
    importlib.import_module("rope_backends.cuda._build").extension()


def _require_triton(device: torch.device) -> None:
    if not importlib.util.find_spec("triton"):
        raise Unavailable("Triton is not installed")
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) < _OLDEST_FOR_TRITON:
            raise Unavailable("it needs compute capability {}.{} or later".format(*_OLDEST_FOR_TRITON))
    elif device.type != "cpu" or not importlib.import_module("triton").knobs.runtime.interpret:
        raise Unavailable("it needs a GPU, or TRITON_INTERPRET=1 on a CPU")
