"""A function's backward pass, run through autograd as a training step runs it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from rope_bench._bindings.source import Source
from rope_bench._errors import NoGradient

INPUTS = ("q_input", "k_input")


def trained_together(context: str, weights: Sequence[str]) -> list[Sequence[str]]:
    """The leaves that require grad in each pass. Every leaf is in one, so every gradient is judged."""
    if context == "frozen-weights":
        return [INPUTS, weights]
    if context == "one-gradient":
        return [(name,) for name in (*INPUTS, *weights)]
    return [(*INPUTS, *weights)]


@dataclass
class Graph:
    """What one forward pass has left for autograd."""

    leaves: Mapping[str, torch.Tensor]  # those that require grad
    results: Any  # q and k, if the function is right

    def holds_own_backward(self, source: Source) -> bool:
        """Whether it has a step of an autograd.Function or a custom op, in Python or in C++."""
        written = (n for n in self._nodes() if isinstance(n, BackwardCFunction) or "CppNode" in n.name())
        # torch.compile derives its own, from any that the source has.
        return any(node.name() != "CompiledFunctionBackward" or source.has_backward for node in written)

    def gradients(self, incoming: Sequence[torch.Tensor]) -> dict[str, torch.Tensor | None]:
        # The loss uses only the results that these leaves lead to, so the other may get no gradient.
        reached = {name[0] for name in self.leaves}
        used = [number for number, name in enumerate("qk") if name in reached and incoming[number].numel()]
        tracked = [number for number in used if self.results[number].requires_grad]
        found: dict[str, torch.Tensor | None] = dict.fromkeys(self.leaves)
        if tracked:
            outputs, given = ([tensors[number] for number in tracked] for tensors in (self.results, incoming))
            found = dict(zip(self.leaves, self._backward(outputs, given), strict=True))
        if any(INPUTS[number] in found and found[INPUTS[number]] is None for number in used):
            raise NoGradient
        return found

    def _backward(
        self, outputs: list[torch.Tensor], given: list[torch.Tensor]
    ) -> Sequence[torch.Tensor | None]:
        leaves = list(self.leaves.values())
        if not self._is_reentrant:
            # It hands the gradients on as they are, where `backward` may copy them in the timed launch.
            return torch.autograd.grad(outputs, leaves, given, retain_graph=True, allow_unused=True)
        for leaf in leaves:
            leaf.grad = None
        torch.autograd.backward(outputs, given, retain_graph=True)
        return [leaf.grad for leaf in leaves]

    @cached_property
    def _is_reentrant(self) -> bool:
        """Such a checkpoint runs a backward pass within its own, which `grad` does not allow."""
        return any("Checkpoint" in node.name() for node in self._nodes())

    def _nodes(self) -> Iterator[Any]:
        tensors = self.results if isinstance(self.results, tuple | list) else [self.results]
        waiting, seen = [getattr(tensor, "grad_fn", None) for tensor in tensors], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                yield node
                waiting += [earlier for earlier, _ in node.next_functions]
