"""What a launch gave back, as tensors to judge or as a fault of form."""

import contextlib
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch

from rope_bench._bindings.job import Job
from rope_bench._errors import WrongShape
from rope_bench._results.records import Symptom


@dataclass
class Outcome:
    job: Job
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    returned: dict[str, torch.Tensor] = field(default_factory=dict)  # in place, beside the inputs
    fault: tuple[Symptom, str] | None = None  # if there are no outputs to judge
    error: BaseException | None = None  # if the fault is an exception


def collected(job: Job, results: object) -> Outcome:
    operation = job._operation
    try:
        results = job._restored(results)
    except WrongShape as wrong:
        return Outcome(job, fault=_deformed(job) or (Symptom.SHAPE, str(wrong)))
    if results is None:
        if job._memory.tensors.keys().isdisjoint(operation.results.values()):
            return Outcome(job, fault=(Symptom.NOTHING, "returned nothing, and takes no `out`"))
        outputs = {name: job._memory[result] for name, result in operation.results.items()}
        return Outcome(job, outputs, fault=_deformed(job))
    if not isinstance(results, tuple | list) or len(results) != len(operation.results):
        return Outcome(
            job, fault=(Symptom.SHAPE, f"returned a {type(results).__name__}, not the pair (q, k)")
        )
    for (name, holder), result in zip(operation.results.items(), results, strict=True):
        if not isinstance(result, torch.Tensor) or result.layout != torch.strided or result.is_nested:
            kind = "sparse or nested tensor" if isinstance(result, torch.Tensor) else type(result).__name__
            return Outcome(job, fault=(Symptom.SHAPE, f"returned a {kind}, not a tensor"))
        due = operation.operands[holder]
        for symptom, found, wanted in (
            (Symptom.SHAPE, list(result.shape), list(due.placement.shape)),
            (Symptom.DTYPE, result.dtype, due.dtype),
            (Symptom.DEVICE, result.device, operation.kernel_device.tensors),
        ):
            if found != wanted:
                return Outcome(job, fault=(symptom, f"returned {name} with {symptom} {found}, not {wanted}"))
    returned = {name: r.detach().resolve_neg() for name, r in zip(operation.results, results, strict=True)}
    if (fault := _deformed(job)) or not job.case.inplace:
        return Outcome(job, returned, fault=fault)
    apart = {name: r for name, r in returned.items() if not r.is_set_to(job._inputs[name]) and r.numel()}
    return Outcome(job, dict(job._inputs), apart)


def _deformed(job: Job) -> tuple[Symptom, str] | None:
    for name, tensor in job._memory.tensors.items():
        operand = job._memory.operands[name]
        if (tensor.shape, tensor.dtype) != (operand.placement.shape, operand.dtype):
            return Symptom.MODIFIED, f"changes the shape or dtype of {operand.label or operand.name}"
    return None


def described(error: BaseException) -> str:
    """The exception, and the last line of the kernel's own code that it passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != contextlib.__file__]
    own = [f for f in frames if not {"rope_bench", "site-packages"} & set(Path(f.filename).parts)] or frames
    message = " ".join(str(error).split())[:400]
    return f"{type(error).__name__}: {message} ({Path(own[-1].filename).name}, line {own[-1].lineno})"
