"""What a launch gave back, as tensors to judge or as a symptom."""

import contextlib
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rope_bench._bindings.job import Rig
from rope_bench._errors import WrongShape
from rope_bench._results.records import Symptom
from rope_bench._stages.judge import judge
from rope_bench._stages.operation import Operation
from rope_bench._stages.stage import Contract


@dataclass
class Outcome:
    rig: Rig
    symptom: Symptom | None = None  # if there are no outputs to judge
    words: str = ""  # for that symptom
    error: BaseException | None = None  # if it is an exception
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    returned: dict[str, torch.Tensor] = field(default_factory=dict)  # in place, beside the inputs
    configs: dict[int, str] = field(default_factory=dict)  # of its autotuners, by number

    def what_is_wrong(self, operation: Operation, contract: Contract) -> str:
        """Words for its symptom or its worst element. Empty if it is right."""
        if self.symptom:
            return f"it raises {self.words}" if self.error else f"it {self.words}"
        return str(judge(operation, operation.evidence(contract, self.outputs)).worst or "")

    def side_effects(self, contract: Contract) -> dict[Symptom, str]:
        operation, found = self.rig.operation, dict[Symptom, str]()
        for stage in operation.stages:
            evidence = operation.evidence(contract, self.outputs)
            found |= stage.side_effects(self.rig.memory.tensors, operation.results, evidence)
        return found


def collected(rig: Rig, results: Any) -> Outcome:
    operation = rig.operation
    try:
        results = rig.restored(rig, results)
    except WrongShape as wrong:
        return Outcome(rig, *_deformed(rig) or (Symptom.SHAPE, str(wrong)))
    own = [operation.results[name].holder for name in operation.returned]
    if results is None:
        if rig.memory.tensors.keys().isdisjoint(own):
            return Outcome(rig, Symptom.NOTHING, "returned nothing, and takes no `out`")
        results = [rig.memory[holder] for holder in own]
    elif len(own) == 1 and not isinstance(results, tuple | list):
        results = [results]
    if found := _deformed(rig) or _misshapen(operation, results):
        return Outcome(rig, *found)
    kept = {
        name: rig.memory[result.holder] for name, result in operation.results.items() if not result.returned
    }
    returned = {name: r.detach().resolve_neg() for name, r in zip(operation.returned, results, strict=True)}
    if not operation.in_place:
        return Outcome(rig, outputs=operation.gathered(returned | kept))
    held = {name: rig.memory[holder] for name, holder in zip(operation.returned, own, strict=True)}
    apart = {name: r for name, r in returned.items() if not r.is_set_to(held[name]) and r.numel()}
    return Outcome(rig, outputs=operation.gathered(held | kept), returned=operation.gathered(apart))


def _misshapen(operation: Operation, results: object) -> tuple[Symptom, str] | None:
    if not isinstance(results, tuple | list) or len(results) != len(operation.returned):
        wanted = {1: "q alone", 2: "the pair (q, k)"}.get(
            len(operation.returned), ", ".join(operation.returned)
        )
        return Symptom.SHAPE, f"returned a {type(results).__name__}, not {wanted}"
    for name, result in zip(operation.returned, results, strict=True):
        if not isinstance(result, torch.Tensor) or result.layout != torch.strided or result.is_nested:
            kind = "sparse or nested tensor" if isinstance(result, torch.Tensor) else type(result).__name__
            return Symptom.SHAPE, f"returned a {kind}, not a tensor"
        due = operation.operands[operation.results[name].holder]
        for symptom, found, right in (
            (Symptom.SHAPE, list(result.shape), list(due.placement.shape)),
            (Symptom.DTYPE, result.dtype, due.dtype),
            (Symptom.DEVICE, result.device, operation.kernel_device.tensors),
        ):
            if found != right:
                return symptom, f"returned {name} with {symptom} {found}, not {right}"
    return None


def _deformed(rig: Rig) -> tuple[Symptom, str] | None:
    for name, tensor in rig.memory.tensors.items():
        operand = rig.memory.operands[name]
        if (tensor.shape, tensor.dtype) != (operand.placement.shape, operand.dtype):
            return Symptom.MODIFIED, f"changes the shape or dtype of {operand.label or operand.name}"
    return None


def described(error: BaseException) -> str:
    """The exception, and the last line of the kernel's own code that it passed through."""
    return f"{type(error).__name__}: {' '.join(_message(error).split())[:400]} ({place_of(error)})"


def place_of(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != contextlib.__file__]
    own = [f for f in frames if not {"rope_bench", "site-packages"} & set(Path(f.filename).parts)] or frames
    return f"{Path(own[-1].filename).name}, line {own[-1].lineno}"


def _message(error: Any) -> str:
    """Triton's compiler raises an error for each calling function, and quotes source before the cause."""
    if type(error).__module__ != "triton.compiler.errors":
        return str(error)
    while type(error.__cause__).__module__ == type(error).__module__:
        error = error.__cause__
    line = (
        error.src.splitlines()[error.node.lineno - 1] if error.src and hasattr(error.node, "lineno") else ""
    )
    return f"{error.error_message or error.__cause__}, in `{line.strip()}`" if line else str(error)
