"""The tensors that a backend is handed for one case."""

from collections.abc import Callable
from functools import cached_property

import torch

from rope_bench._cases.case import Case
from rope_bench._inputs import layouts
from rope_bench._inputs.layouts import Placement
from rope_bench._inputs.memory import Buffer, Guarding, bits, poison_bits, without_overlap
from rope_bench._inputs.problem import Piece, Problem


class Job:
    """One case's tensors, each between guards on the backend's device. The harness makes these.

    In a backward case `q` and `k` are the gradients of the outputs, and the job is the transposed rotation.
    """

    def __init__(
        self, problem: Problem, guarding: Guarding, values: Callable[[Piece], torch.Tensor] | None = None
    ) -> None:
        self._problem, self._guarding = problem, guarding
        self._buffers: list[Buffer] = []
        self._constants: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        self._inputs = self._allocate(problem.case.layout, "")
        for name, tensor in self._inputs.items():
            for piece in problem.pieces(name):
                target = without_overlap(tensor[piece.index])
                target.copy_((values or problem.values)(piece)[:, : target.shape[1]])

    @property
    def case(self) -> Case:
        return self._problem.case

    @property
    def q(self) -> torch.Tensor:
        """[batch, seq, heads, head_dim], with the case's strides and offset."""
        return self._inputs["q"]

    @property
    def k(self) -> torch.Tensor:
        """[batch, seq, k_heads, head_dim]; k_heads may be 0."""
        return self._inputs["k"]

    @property
    def q_out(self) -> torch.Tensor:
        """A poisoned destination; `q` itself in an in-place case."""
        return self._outputs["q"]

    @property
    def k_out(self) -> torch.Tensor:
        return self._outputs["k"]

    @cached_property
    def cos(self) -> torch.Tensor:
        """By `case.source`, with the magnitude included.

        table, one-row, position-table: [rows, pairs]. batch-table: [batch, seq, pairs].
        head-table: [batch, seq, heads, pairs]. full-table: [batch, seq, rotary_dim], by output channel.
        """
        return self.constant("cos", self._problem.tables[0])

    @cached_property
    def sin(self) -> torch.Tensor:
        return self.constant("sin", self._problem.tables[1])

    @cached_property
    def positions(self) -> torch.Tensor:
        """int64 [axes, batch, seq]."""
        return self.constant("positions", self._problem.positions)

    @cached_property
    def pair_axis(self) -> torch.Tensor:
        """int64 [pairs]: the axis of `positions` that drives each pair."""
        return self.constant("pair_axis", self._problem.pair_axis)

    @cached_property
    def inv_freq(self) -> torch.Tensor:
        """float64 [pairs], already scaled."""
        return self.constant("inv_freq", torch.tensor(self._problem.inv_freq))

    @property
    def magnitude(self) -> float:
        return self._problem.magnitude

    def constant(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous, guarded copy on the device, which the kernel must leave unchanged."""
        shape = tuple(tensor.shape)
        placed = self._buffer({name: Placement(shape, layouts.dense_strides(shape))}, tensor.dtype)[name]
        self._constants.append((name, placed.copy_(tensor), tensor))
        return placed

    @cached_property
    def _outputs(self) -> dict[str, torch.Tensor]:
        case = self.case
        if case.inplace:
            return self._inputs
        same = case.out_layout == "same" and case.layout != "expanded"
        outputs = self._allocate(case.layout if same else "contiguous", "the output for ")
        return {name: self._poisoned(tensor) for name, tensor in outputs.items()}

    def _spare_inputs(self) -> list[torch.Tensor]:
        """Copies of q and k in the same layout, which may be overwritten."""
        copies = self._allocate(self.case.layout, "a copy of ")
        for name, copy in copies.items():
            without_overlap(copy).copy_(without_overlap(self._inputs[name]))
        return [copies["q"], copies["k"]]

    def _allocate(self, layout: str, prefix: str) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        for views in layouts.place(self.case, layout):
            placed = self._buffer({prefix + name: view for name, view in views.items()}, self._problem.dtype)
            tensors |= {name: placed[prefix + name] for name in views}
        return tensors

    def _buffer(self, views: dict[str, Placement], dtype: torch.dtype) -> dict[str, torch.Tensor]:
        device = self._problem.kernel_device
        self._buffers.append(Buffer(views, dtype, device, self._guarding, len(self._buffers)))
        return self._buffers[-1].views

    def _poisoned(self, tensor: torch.Tensor) -> torch.Tensor:
        bits(tensor).fill_(0 if self._guarding.zero_poison else poison_bits(tensor.dtype))
        return tensor
