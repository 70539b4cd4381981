"""One launch of a kernel on fresh, guarded tensors."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rope_bench._bindings.allocations import GuardedAllocations
from rope_bench._bindings.job import Job
from rope_bench._cases.case import is_sparse
from rope_bench._checks.capacity import is_small
from rope_bench._checks.subject import Subject
from rope_bench._devices.blame import EXHAUSTED, KernelRaised, kernel_code
from rope_bench._errors import NoGradient
from rope_bench._operands.memory import Guarding, without_overlap
from rope_bench._operands.operand import Piece
from rope_bench._results.records import Symptom
from rope_bench._stages.operation import Operation


class DeviceLost(KernelRaised):
    """The device keeps failing after an error, so this process can run nothing more."""


@dataclass
class Outcome:
    job: Job
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    returned: dict[str, torch.Tensor] = field(default_factory=dict)  # in place, beside the inputs
    fault: tuple[Symptom, str] | None = None  # if there are no outputs to judge


def launch_once(
    subject: Subject,
    operation: Operation,
    guarding: Guarding,
    values: Callable[[Piece], torch.Tensor] | None = None,
) -> Outcome:
    job = Job(operation, guarding, values)
    guards = GuardedAllocations(job) if subject.guards_allocations else contextlib.nullcontext()
    late = [without_overlap(x) for x in job._inputs.values() if job.case.context == "busy-stream"]
    try:
        with _context(operation):
            with kernel_code():
                launch = subject.backend.prepare(job)
            subject.device.deliver(late)
            with kernel_code(), guards:
                results = launch()
        with kernel_code():
            subject.runtime.finish()
    except KernelRaised as raised:
        fault = _fault(subject, operation, raised.error)
        if subject.guards_allocations and type(raised.error).__module__.startswith("torch._dynamo"):
            # torch.compile traces through that guard, and then cannot follow some of torch's own methods.
            subject.guards_allocations = False
            return launch_once(subject, operation, guarding, values)
        return Outcome(job, fault=fault)
    finally:
        subject.runtime.release()
    return _collected(job, results)


def _fault(subject: Subject, operation: Operation, error: BaseException) -> tuple[Symptom, str]:
    if isinstance(error, NoGradient):
        return Symptom.NO_GRADIENT, "no gradient reaches its input: it is cut off from autograd"
    # A sparse case is small on a CPU, but a kernel may rightly copy its whole span.
    if isinstance(error, EXHAUSTED) and (is_sparse(operation.case) or not is_small(operation)):
        raise error
    try:
        subject.runtime.finish()
    except Exception:
        raise DeviceLost(error) from None
    refused = subject.device.cause_of(error) == "unwritten"
    return Symptom.LAUNCH_REFUSED if refused else Symptom.RAISED, described(error)


def _collected(job: Job, results: Any) -> Outcome:
    operation = job._operation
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


@contextlib.contextmanager
def _context(operation: Operation) -> Iterator[None]:
    """The case's settings of torch. Afterwards the harness has its own again, whatever the kernel set."""
    case, precision, dtype = operation.case, torch.get_float32_matmul_precision(), torch.get_default_dtype()
    # Under bfloat16 autocast, torch.cat itself raises on float16.
    lower = torch.float16 if case.dtype == "float16" else torch.bfloat16
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, dtype)
        if case.context == "autocast":
            stack.enter_context(torch.autocast(operation.kernel_device.tensors.type, dtype=lower))
        elif case.context == "tf32":
            torch.set_float32_matmul_precision("high")
            stack.callback(torch.set_float32_matmul_precision, precision)
        yield
