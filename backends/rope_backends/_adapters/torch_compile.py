"""The textbook formula under `torch.compile`.

Compiling takes seconds, so `verify` shares a few graphs with symbolic shapes among its cases. `perf`, and
`torch-compile:static`, compile each case for its own shapes, as a model's would be.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
import torch.fx.experimental._config

from rope_backends._adapters._preconditions import why_not_one_position, why_not_plain_span
from rope_backends._adapters._tensors import autograd_launch, token_table, whole_rows
from rope_backends._adapters._versions import Tested
from rope_backends._jobs import chain_of, operands_of
from rope_backends._operands import Chain, split_pairs
from rope_backends._torch_chain import scaled
from rope_bench import Case, Job, Launch, Profile, Unavailable, UsageError, torch_device

TESTED = Tested("torch", "2.11.0", "2.13.0")  # 2.9 does not share its symbolic graphs among layouts
_SHAPES = ("dynamic", "static")
_MOST_GRAPHS = 1024


class TorchCompileBackend:
    def __init__(self, shapes: str = "dynamic") -> None:
        if shapes not in _SHAPES:
            raise UsageError.unknown("kind of shapes", shapes, _SHAPES)
        self._static = shapes == "static"
        self._compiled_for: Case | None = None

    def open(self, device: str | None) -> Profile:
        library, tensors = TESTED.admit(torch.__version__), torch_device(device)
        # With fullgraph, a graph break or the recompile limit raises where it would fall back to eager.
        self._compiled = torch.compile(_rotate_both, fullgraph=True, dynamic=False)
        self._compiled_chain = torch.compile(_whole_chain, fullgraph=True, dynamic=False)
        self._symbolic = torch.compile(_joined, fullgraph=True, dynamic=True)
        self._try_compiler(tensors)
        axes: dict[str, Sequence[object]] = {
            "dtype": ("float32", "bfloat16", "float16"),
            "source": ("table", "batch-table", "position-table"),
            "conjugate": (False,),
            "inplace": (False,),
            "out_layout": ("same",),
        }
        if self._static:
            axes |= {"padding": ("none",), "cache_layout": ("dense", "heads-first", "v-then-k")}
        else:
            # Each further value would multiply the graphs.
            axes |= {"source": ("batch-table",), "table_dtype": ("same",), "backward": (False,)}
        return Profile(
            tensors=tensors,
            axes=axes,
            accepts=("norm", "norm-backward", "fp8", "store") if self._static else (),
            library=f"{library}, {_SHAPES[self._static]} shapes",
            for_timing=None if self._static else TorchCompileBackend("static"),
        )

    def _try_compiler(self, device: str) -> None:
        """The first compilation is far slower than the rest, and must not count against a case's time."""
        x, table = torch.zeros(1, 1, 1, 8, device=device), torch.zeros(1, 1, 4, device=device)
        try:
            with torch._inductor.config.patch(compile_threads=1):
                self._compiled(x, x, table, table, None, False)
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            needs = "a C++ compiler, such as g++" if device == "cpu" else "Triton"
            raise Unavailable(f"torch.compile failed ({reason}); it needs {needs}") from None

    def why_unsupported(self, case: Case) -> str | None:
        return why_not_plain_span(case) or why_not_one_position(case)

    def prepare(self, job: Job) -> Launch:
        case, adjacent = job.case, job.case.pairing == "adjacent"
        cos, sin = token_table(job, job.cos), token_table(job, job.sin)
        if not self._static:
            return partial(self._launch_symbolic, job, adjacent)
        if case != self._compiled_for:
            # Other cases' graphs would count towards the recompile limit, and their guards towards host time.
            torch._dynamo.reset()
            self._compiled_for = case
        positions = job.positions[0] if case.source == "position-table" else None
        if (chain := chain_of(job)) and case.backward:

            def differentiable(q: torch.Tensor, k: torch.Tensor, *weights: torch.Tensor) -> Any:
                own = chain._replace(q_weight=weights[0], k_weight=weights[1]) if weights else chain
                return self._compiled_chain(q, k, cos, sin, positions, adjacent, own, [])

            # The backward pass runs many times, so it may not reuse the memory of what was saved for it.
            with torch._functorch.config.patch(donated_buffer=False):
                return autograd_launch(job, differentiable)
        if chain:
            caches = [] if chain.slots is None else [operands_of(job).k_out]
            if chain.v_out is not None:
                shared = case.cache_layout == "v-then-k"
                caches = [whole_rows(chain.v_out)] if shared else [*caches, chain.v_out]
            rotation = job.q, job.k, cos, sin, positions, adjacent
            return partial(self._compiled_chain, *rotation, chain._replace(v_out=None), caches)

        def forward(q: torch.Tensor, k: torch.Tensor) -> Sequence[torch.Tensor]:
            return self._compiled(q, k, cos, sin, positions, adjacent)

        return autograd_launch(job, forward) if case.backward else partial(forward, job.q, job.k)

    @torch.inference_mode(False)  # which turns grad on too; each mode would need graphs of its own
    def _launch_symbolic(self, job: Job, adjacent: bool) -> Sequence[torch.Tensor]:
        """The views are taken outside the graph, as torch 2.11 cannot lower a slice at symbolic sizes."""

        def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
            # Detached, or the graph would also be guarded on the tensor that they are views of.
            u, v, *rest = (part.detach() for part in _parts(x, cos.shape[-1], adjacent))
            with _symbolic_shapes(empty=not x.numel()):
                return self._symbolic(u, v, rest, cos, sin, adjacent)

        # A graph specialises on any relation between its first inputs' strides and sizes; these have none.
        # Not in `prepare`: a graph is only reused under the torch function modes that it was made in.
        untied = job.q.new_empty_strided((2, 3, 5, 14), (1009, 211, 31, min(job.q.stride(3), 2))).zero_()
        pairs = 7 if job.case.rotary_dim == job.case.head_dim else 4
        rotate(untied, untied.new_zeros(2, 3, pairs), untied.new_zeros(2, 3, pairs))
        return [rotate(x, job.cos, job.sin) if x.shape[2] else x for x in (job.q, job.k)]


@contextlib.contextmanager
def _symbolic_shapes(empty: bool = False) -> Iterator[None]:
    """No new graph for a size of 1, or for two sizes that happen to be equal. A size of 0 needs its own."""
    shapes: Any = torch.fx.experimental._config
    with (
        torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS, accumulated_recompile_limit=_MOST_GRAPHS),
        torch._inductor.config.patch(compile_threads=1),
        shapes.patch(use_duck_shape=False, backed_size_oblivious=not empty),
    ):
        yield


def _rotate_both(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    positions: torch.Tensor | None,
    adjacent: bool,
) -> list[torch.Tensor]:
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    parts = [_parts(x, cos.shape[-1], adjacent) for x in (q, k)]
    return [_joined(u, v, rest, cos, sin, adjacent) for u, v, *rest in parts]


def _whole_chain(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    positions: torch.Tensor | None,
    adjacent: bool,
    c: Chain,
    caches: list[torch.Tensor],
) -> list[torch.Tensor]:
    """Where k and v share a cache, its rows are written whole, as two views of it would be copied."""
    turned = _rotate_both(_normed(q, c.q_weight, c), _normed(k, c.k_weight, c), cos, sin, positions, adjacent)
    results = [
        y.to(q.dtype) if scale is None else scaled(y, scale, c.multiplies).to(torch.float8_e4m3fn)
        for y, scale in zip([*turned, c.v], (c.q_scale, c.k_scale, c.v_scale), strict=True)
        if y is not None
    ]
    if c.slots is None:
        return results
    stored = results[1:] if len(caches) == len(results) - 1 else [torch.cat(results[:0:-1], dim=-1)]
    for cache, y in zip(caches, stored, strict=True):
        cache[c.slots // cache.shape[1], c.slots % cache.shape[1]] = y.flatten(0, 1)
    return results[:1]


def _normed(x: torch.Tensor, weight: torch.Tensor | None, c: Chain) -> torch.Tensor:
    """A new tensor, in float32 at least, even if the chain has no norm."""
    x = x.to(torch.promote_types(x.dtype, torch.float32), copy=True)
    if c.eps is None:
        return x
    x = x * torch.rsqrt(x.square().mean((2, 3) if c.by_token else 3, keepdim=True) + c.eps)
    return x if weight is None else x * (weight.view(-1, x.shape[3]).to(x.dtype) + c.norm_offset)


def _parts(x: torch.Tensor, pairs: int, adjacent: bool) -> list[torch.Tensor]:
    """Views of the pairs' first channels, of their second, and of any channels after the span."""
    rest = [x[..., 2 * pairs :]] if x.shape[-1] > 2 * pairs else []
    return [*split_pairs(x[..., : 2 * pairs], adjacent), *rest]


def _joined(
    u: torch.Tensor,
    v: torch.Tensor,
    rest: list[torch.Tensor],
    cos: torch.Tensor,
    sin: torch.Tensor,
    adjacent: bool,
) -> torch.Tensor:
    """u and v are [batch, seq, heads, pairs], and the tables [batch or 1, seq, pairs]."""
    if not torch.compiler.is_compiling():
        raise RuntimeError("it is running eagerly; unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE")
    cos, sin = cos.unsqueeze(2).float(), sin.unsqueeze(2).float()
    halves = [(u * cos - v * sin).to(u.dtype), (u * sin + v * cos).to(u.dtype)]
    rotated = [torch.stack(halves, dim=-1).flatten(-2)] if adjacent else halves
    return torch.cat(rotated + rest, dim=-1)
