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
import torch._inductor.config
import torch.fx.experimental._config

from rope_backends._adapters._preconditions import why_not_plain_span
from rope_backends._adapters._tensors import autograd_launch, token_table
from rope_bench import Case, Job, Profile, Unavailable
from rope_bench._errors import unknown_name
from rope_bench._plugin.devices import torch_device
from rope_bench._plugin.protocol import Launch

_SHAPES = ("dynamic", "static")
_MOST_GRAPHS = 1024


class TorchCompileBackend:
    def __init__(self, shapes: str = "dynamic") -> None:
        if shapes not in _SHAPES:
            raise unknown_name("kind of shapes", shapes, _SHAPES)
        self._static = shapes == "static"
        self._compiled_for: Case | None = None

    def open(self, device: str | None) -> Profile:
        tensors = torch_device(device)
        # With fullgraph, a graph break or the recompile limit raises where it would fall back to eager.
        self._compiled = torch.compile(_rotate_both, fullgraph=True, dynamic=not self._static)
        self._compiled_one = torch.compile(_rotate, fullgraph=True, dynamic=True)
        self._try_compiler(tensors)
        axes: dict[str, Sequence[object]] = {
            "dtype": ("float32", "bfloat16", "float16"),
            "source": ("table", "batch-table", "position-table"),
            "conjugate": (False,),
            "inplace": (False,),
            "out_layout": ("same",),
        }
        if not self._static:
            # Each further value would multiply the graphs.
            axes |= {"source": ("batch-table",), "table_dtype": ("same",), "backward": (False,)}
        return Profile(
            tensors=tensors,
            axes=axes,
            library=f"torch {torch.__version__}, {_SHAPES[self._static]} shapes",
            for_timing=None if self._static else TorchCompileBackend("static"),
        )

    def _try_compiler(self, device: str) -> None:
        """The first compilation is far slower than the rest, and must not count against a case's time."""
        try:
            self._compile_for_any_strides(device, torch.float32, 1, False, False)
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            needs = "a C++ compiler, such as g++" if device == "cpu" else "Triton"
            raise Unavailable(
                f"torch.compile failed ({reason}); this is tested on torch 2.13, with {needs}"
            ) from None

    def _compile_for_any_strides(
        self, device: str, dtype: torch.dtype, step: int, adjacent: bool, leading: bool
    ) -> None:
        """A graph assumes whatever ties its first input's strides to its sizes, so give it no such tie."""
        x = torch.empty_strided((2, 3, 5, 12), (1009, 211, 31, step), dtype=dtype, device=device).zero_()
        cos, sin = (x.new_zeros(2, 3, 4 if leading else 6) for _ in range(2))
        with _symbolic_shapes():
            self._compiled_one(x, cos, sin, adjacent, leading)

    def why_unsupported(self, case: Case) -> str | None:
        if reason := why_not_plain_span(case):
            return reason
        if case.source == "position-table" and case.sections != "none":
            return "takes one position for each token"
        return None

    def prepare(self, job: Job) -> Launch:
        case = job.case
        cos, sin = token_table(job, job.cos), token_table(job, job.sin)
        form = case.pairing == "adjacent", case.rotary_dim != case.head_dim
        if not self._static:
            return partial(self._launch_symbolic, job, *form)
        if case != self._compiled_for:
            # Other cases' graphs would count towards the recompile limit, and their guards towards host time.
            torch._dynamo.reset()
            self._compiled_for = case
        positions = job.positions[0] if case.source == "position-table" else None

        def forward(q: torch.Tensor, k: torch.Tensor) -> Sequence[torch.Tensor]:
            return self._compiled(q, k, cos, sin, positions, *form)

        return autograd_launch(job, forward) if case.backward else partial(forward, job.q, job.k)

    def _launch_symbolic(self, job: Job, adjacent: bool, leading: bool) -> Sequence[torch.Tensor]:
        # Not in `prepare`: a graph is only reused under the torch function modes that it was made in.
        self._compile_for_any_strides(
            str(job.q.device), job.q.dtype, min(job.q.stride(3), 2), adjacent, leading
        )
        with _symbolic_shapes(empty=not job.q.numel()):
            return [
                self._compiled_one(x, job.cos, job.sin, adjacent, leading) if x.shape[2] else x
                for x in (job.q, job.k)
            ]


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
    leading: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    return _rotate(q, cos, sin, adjacent, leading), _rotate(k, cos, sin, adjacent, leading)


def _rotate(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, adjacent: bool, leading: bool
) -> torch.Tensor:
    """x is [batch, seq, heads, head_dim], and the tables [batch or 1, seq, pairs]."""
    if not torch.compiler.is_compiling():
        raise RuntimeError("it is running eagerly; unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE")
    pairs = cos.shape[-1]
    cos, sin, span = cos[:, :, None].float(), sin[:, :, None].float(), x[..., : 2 * pairs].float()
    u, v = (span[..., 0::2], span[..., 1::2]) if adjacent else (span[..., :pairs], span[..., pairs:])
    halves = [(u * cos - v * sin).to(x.dtype), (u * sin + v * cos).to(x.dtype)]
    rotated = torch.stack(halves, dim=-1).flatten(-2) if adjacent else torch.cat(halves, dim=-1)
    return torch.cat([rotated, x[..., 2 * pairs :]], dim=-1) if leading else rotated
