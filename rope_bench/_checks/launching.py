"""One launch of a kernel on fresh, guarded tensors."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rope_bench._cases.case import is_sparse
from rope_bench._checks.capacity import is_small
from rope_bench._checks.subject import Subject
from rope_bench._errors import NoGradient, Unsupported
from rope_bench._inputs.allocations import GuardedAllocations
from rope_bench._inputs.job import Job
from rope_bench._inputs.memory import Guarding, without_overlap
from rope_bench._inputs.problem import Piece, Problem

_BUSY_CYCLES = 60_000_000  # about 30 ms


class DeviceLost(Exception):
    """The device keeps failing after an error, so this process can run nothing more."""


@dataclass
class Outcome:
    job: Job
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    returned: dict[str, torch.Tensor] = field(default_factory=dict)  # in place, beside the inputs
    fault: tuple[str, str] | None = None  # the kind and its description, if there are no outputs to judge


def launch_once(
    subject: Subject,
    problem: Problem,
    guarding: Guarding,
    values: Callable[[Piece], torch.Tensor] | None = None,
) -> Outcome:
    job = Job(problem, guarding, values)
    try:
        with _context(problem):
            launch = subject.backend.prepare(job)
            if problem.kernel_device.type == "cuda":
                _order_stream(job)
            with GuardedAllocations(job) if subject.guards_allocations else contextlib.nullcontext():
                results = launch()
        subject.runtime.finish()
    except Unsupported:
        raise
    except NoGradient:
        return Outcome(
            job, fault=("no-gradient", "no gradient reaches its input: it is cut off from autograd")
        )
    except (Exception, SystemExit) as error:
        exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError)
        # A sparse case is small on a CPU, but a kernel may rightly copy its whole span.
        sparse = is_sparse(problem.case)
        if exhausted and (sparse or not is_small(problem.case, subject.profile.tensors)):
            raise
        try:
            subject.runtime.finish()
        except Exception:
            raise DeviceLost(str(error).partition("\n")[0]) from None
        if subject.guards_allocations and type(error).__module__.startswith("torch._dynamo"):
            # torch.compile traces through that guard, and then cannot follow some of torch's own methods.
            subject.guards_allocations = False
            return launch_once(subject, problem, guarding, values)
        return Outcome(job, fault=("raised", _described(error)))
    finally:
        subject.runtime.release()
    return _collected(job, results)


def _collected(job: Job, results: Any) -> Outcome:
    if results is None:
        if not job.case.inplace and "_outputs" not in vars(job):
            return Outcome(job, fault=("nothing", "returned nothing, and takes no `out`"))
        return Outcome(job, dict(job._outputs))
    if not isinstance(results, tuple | list) or len(results) != 2:
        return Outcome(job, fault=("shape", f"returned a {type(results).__name__}, not the pair (q, k)"))
    for (name, given), result in zip(job._inputs.items(), results, strict=True):
        if not isinstance(result, torch.Tensor):
            return Outcome(job, fault=("shape", f"returned a {type(result).__name__}, not a tensor"))
        for kind in ("shape", "dtype", "device"):
            if (found := getattr(result, kind)) != (wanted := getattr(given, kind)):
                found, wanted = (list(v) if kind == "shape" else v for v in (found, wanted))
                return Outcome(job, fault=(kind, f"returned {name} with {kind} {found}, not {wanted}"))
    returned = {name: result.detach() for name, result in zip("qk", results, strict=True)}
    if not job.case.inplace:
        return Outcome(job, returned)
    apart = {name: r for name, r in returned.items() if not r.is_set_to(job._inputs[name]) and r.numel()}
    return Outcome(job, dict(job._inputs), apart)


def _described(error: BaseException) -> str:
    """The exception, and the last line of the kernel's own code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not {"rope_bench", "site-packages"} & set(Path(f.filename).parts)] or frames
    message = " ".join(str(error).split())[:400]
    return f"{type(error).__name__}: {message} ({Path(own[-1].filename).name}, line {own[-1].lineno})"


@contextlib.contextmanager
def _context(problem: Problem) -> Iterator[None]:
    case, before = problem.case, torch.get_float32_matmul_precision()
    # Under bfloat16 autocast, torch.cat itself raises on float16.
    lower = torch.float16 if case.dtype == "float16" else torch.bfloat16
    if case.context == "autocast":
        with torch.autocast(problem.kernel_device.type, dtype=lower):
            yield
    elif case.context == "tf32":
        torch.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)
    else:
        yield


def _order_stream(job: Job) -> None:
    """In a busy-stream case the inputs arrive late, so that only a launch on the current stream sees them."""
    late = [without_overlap(x) for x in (job.q, job.k)] if job.case.context == "busy-stream" else []
    saved = [tensor.clone() for tensor in late]
    for tensor in late:
        tensor.fill_(torch.nan)
    torch.cuda.synchronize()
    if late:
        torch.cuda._sleep(_BUSY_CYCLES)
    for tensor, values in zip(late, saved, strict=True):
        tensor.copy_(values)
