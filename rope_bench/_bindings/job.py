"""One case's tensors: as the harness holds them, and as a backend sees them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from rope_bench._cases.case import Case
from rope_bench._devices.blame import own_code
from rope_bench._operands.layouts import place
from rope_bench._operands.memory import Guarding
from rope_bench._operands.operand import Operand, Role, constant
from rope_bench._operands.workspace import Workspace
from rope_bench._stages.operation import Operation
from rope_bench._stages.stage import Draw, Tensors

_Recipe = Callable[[Operation], Operand]


class Rig:
    """An operation's operands in guarded memory. `values` replaces the inputs that become results."""

    def __init__(self, operation: Operation, guarding: Guarding, values: Tensors | None = None) -> None:
        self.operation, self._values, self._recipes = operation, values, dict[str, _Recipe]()
        # From what a launch returns to what a Backend would return. A binding may set its own,
        # which must not hold the rig: its buffers would then wait for the garbage collector.
        self.restored: Callable[[Rig, object], object] = lambda rig, results: results
        operands = {name: self._as_given(operand) for name, operand in operation.operands.items()}
        self.memory = Workspace(operands, operation.kernel_device, guarding, operation.room)
        self.inputs = {name: self.memory[name] for name in ("q", "k")}

    @own_code()
    def derived(self, recipes: Mapping[str, _Recipe]) -> dict[str, torch.Tensor]:
        """Operands that are made from the operation's own, and made again when those change."""
        self._recipes |= recipes
        self.memory.operands |= {name: self._as_given(make(self.operation)) for name, make in recipes.items()}
        return {name: self.memory[name] for name in recipes}

    def _as_given(self, operand: Operand) -> Operand:
        replaced = self._values and operand.name in self.operation.results and Role.READ in operand.role
        return replace(operand, values=self._values) if replaced else operand

    def refill(self, operation: Operation) -> None:
        """New contents for the same buffers. What stays the same is not rewritten: a kernel may keep it."""
        changed = {"data", *self.operation.draw.differences(operation.draw)}
        self.operation = operation
        operands = operation.operands | {name: make(operation) for name, make in self._recipes.items()}
        self.memory.operands |= {name: o for name, o in operands.items() if o.follows not in changed}
        self.memory.refill({name: o for name, o in operands.items() if o.follows in changed})

    def changing(self, draw: Draw) -> list[torch.Tensor]:
        """The inputs that would hold something else under that draw."""
        changed = Draw().differences(draw)
        return self._tensors(lambda operand: Role.READ in operand.role and operand.follows in changed)

    def written(self) -> list[torch.Tensor]:
        return self._tensors(lambda operand: Role.WRITTEN in operand.role)

    def _tensors(self, chosen: Callable[[Operand], bool]) -> list[torch.Tensor]:
        return [x for name, x in self.memory.tensors.items() if chosen(self.memory.operands[name])]


def _operand(name: str) -> "cached_property[torch.Tensor]":
    return cached_property(lambda job: job._tensor(name))


class Job:
    """One case's tensors, each between guards on the backend's device. docs/backends.md describes them.

    In a backward case `q` and `k` are the gradients of the outputs, and the job is the backward pass.
    """

    q, k, q_out, k_out = map(_operand, ("q", "k", "q_out", "k_out"))
    cos, sin = map(_operand, ("cos", "sin"))
    positions, pair_axis, inv_freq = map(_operand, ("positions", "pair_axis", "inv_freq"))

    def __init__(self, rig: Rig) -> None:
        self._rig = rig

    def __getattr__(self, name: str) -> Any:
        """The operands and settings of the case's other stages."""
        if not name.startswith("_") and name in self._rig.operation.settings:
            return self._rig.operation.settings[name]
        if name.startswith("_") or name not in self._rig.memory.operands:
            raise AttributeError(f"a Job has no {name!r} in this case")
        return self._tensor(name)

    @property
    def case(self) -> Case:
        return self._rig.operation.case

    @property
    def magnitude(self) -> float:
        return self._rig.operation.rotation.magnitude

    def constant(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous, guarded copy on the device, which the kernel must leave unchanged."""
        kept = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        with own_code():
            operand = constant(name, kept.dtype, tuple(kept.shape), lambda: kept)
            # Under the name of a layer's own operand, it is that layer's own too.
            return self._rig.memory.add(
                replace(operand, shared=self._rig.memory.operands.get(name, operand).shared)
            )

    def spare_inputs(self) -> list[torch.Tensor]:
        """Guarded copies of q and k in the same layout, which the kernel may overwrite."""
        spares = self._rig.derived({f"spare {name}": partial(_spare, name) for name in self._rig.inputs})
        return list(spares.values())

    @own_code()
    def _tensor(self, name: str) -> torch.Tensor:
        result = self._rig.operation.results.get(name.removesuffix("_out")) if name.endswith("_out") else None
        return self._rig.memory[result.holder if result else name]


def rig_of(job: Job) -> Rig:
    """For the harness's own bindings, which a Backend may hand its job on to."""
    return job._rig


def _spare(name: str, operation: Operation) -> Operand:
    own = operation.operands[name]
    return replace(own, role=Role.BOTH, buffer=f"spare {own.buffer}", label=f"a copy of {name}")


def meta_tensors(case: Case) -> list[torch.Tensor]:
    """q and k with no memory, but with their shapes, strides and offsets: for use in `why_unsupported`."""
    empty = torch.empty(2**58, dtype=getattr(torch, case.dtype), device="meta")
    return [empty.as_strided(*view) for _, view in place(case, case.layout).values()]
