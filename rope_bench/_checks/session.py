"""A kernel prepared for one job, and what each launch of it gives."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Self

import torch
from torch.autograd.graph import increment_version

from rope_bench._bindings.allocations import GuardedAllocations
from rope_bench._bindings.job import Job, Rig
from rope_bench._cases.resolve import vary
from rope_bench._checks.capacity import excuses
from rope_bench._checks.outcome import Outcome, collected, described
from rope_bench._checks.subject import USUAL_THREADS, Subject, threads
from rope_bench._devices.blame import KernelRaised, kernel_code
from rope_bench._devices.runtime import Launch
from rope_bench._errors import NoGradient, NoOwnBackward, Unavailable, WrongShape
from rope_bench._interpreter.autotuning import tuned
from rope_bench._operands.memory import Guarding
from rope_bench._results.records import Symptom
from rope_bench._stages.operation import Operation
from rope_bench._stages.stage import Draw, Tensors

_GRAD_MODES: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "no-grad": torch.no_grad,
    "inference": torch.inference_mode,
}
_MOST_GRAPHS = 100_000
_KEPT_FROM_INFERENCE = "Inference tensors cannot be saved for backward"  # torch's words


class DeviceLost(KernelRaised):
    """The device keeps failing after an error, so this process can run nothing more."""


class Session:
    def __init__(
        self, subject: Subject, operation: Operation, guarding: Guarding, values: Tensors | None = None
    ) -> None:
        self.subject, self.case, self.rig = subject, operation.case, Rig(operation, guarding, values)
        self.guards = GuardedAllocations(self.rig)
        self.launch: Launch | None = None
        self.results: object = None
        self.configs: dict[int, str] = {}  # those that its autotuners had on offer in the last run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.subject.runtime.release()

    def prepare(self) -> Launch:
        if self.launch is None:
            with kernel_code(Unavailable):
                launch = self.subject.backend.prepare(Job(self.rig))
            # Around the launch alone: neither the job's tensors nor a graph's own state may be made in it.
            mode = _GRAD_MODES.get(self.case.context)
            self.launch = partial(_under, mode, launch) if mode else launch
        return self.launch

    def prepare_anew(self) -> Launch:
        self.launch = None
        return self.prepare()

    def changing(self) -> list[torch.Tensor]:
        """The tensors that get new contents from one launch to the next."""
        return self.rig.changing(self.subject.other_draw(self.case))

    def call(self) -> None:
        launch = self.prepare()
        with (
            kernel_code(Unavailable),
            self.guards if self.subject.guards_allocations else contextlib.nullcontext(),
        ):
            self.results = launch()

    def call_anew(self) -> None:
        """For a graph. A kernel that caches by its inputs' versions must do all of its work in it."""
        increment_version(self.changing())
        self.call()

    def run(self, how: Callable[[], object] | None = None) -> Outcome:
        """One call in the case's context, or whatever `how` makes of it; then wait, and collect."""
        subject = self.subject
        try:
            with case_context(self.rig.operation), self._under_test():
                (how or self.call)()
            with kernel_code():
                subject.runtime.finish()
        except KernelRaised as raised:
            return Outcome(self.rig, *self.symptom_of(raised.error), error=raised.error)
        return collected(self.rig, self.results)

    @contextlib.contextmanager
    def _under_test(self) -> Iterator[None]:
        case, subject = self.case, self.subject
        with contextlib.ExitStack() as stack:
            if dynamo := sys.modules.get("torch._dynamo"):
                # After 8 graphs torch.compile would run the function uncompiled, or raise.
                limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), _MOST_GRAPHS)
                stack.enter_context(dynamo.config.patch(limits))
            if not subject.timing:
                stack.enter_context(threads(case.threads or USUAL_THREADS))
                self.configs = stack.enter_context(tuned(case.tuning))
                stack.enter_context(subject.lines.watching())
            yield

    def refill(self, operation: Operation) -> None:
        self.rig.refill(operation)
        self.subject.runtime.refresh(list(self.rig.memory.tensors.values()))

    def symptom_of(self, error: BaseException, jobs: int = 1) -> tuple[Symptom, str]:
        if isinstance(error, NoGradient):
            return Symptom.NO_GRADIENT, "no gradient reaches its input: it is cut off from autograd"
        if isinstance(error, WrongShape):
            return Symptom.SHAPE, str(error)
        if excuses(self.rig.operation, error, jobs):
            raise error
        try:
            self.subject.runtime.finish()
        except Exception:
            raise DeviceLost(error) from None
        self.subject.device.forget_error()
        profile = self.subject.profile
        forward_only = profile._function and True not in profile.axes["backward"]
        refuses = isinstance(error, RuntimeError) and _KEPT_FROM_INFERENCE not in str(error)
        if forward_only and self.case.context == "autograd" and refuses:
            raise NoOwnBackward("it has no backward pass, and refuses inputs that require a gradient")
        refused = self.subject.device.cause_of(error) == "unwritten"
        return Symptom.LAUNCH_REFUSED if refused else Symptom.RAISED, described(error)


def _under(
    mode: Callable[[], AbstractContextManager[object]], launch: Launch
) -> Sequence[torch.Tensor] | None:
    with mode():
        return launch()


def launch_once(
    subject: Subject, operation: Operation, guarding: Guarding, values: Tensors | None = None
) -> Outcome:
    """On fresh tensors."""
    with Session(subject, operation, guarding, values) as session:
        if operation.case.calls == "overtaken":
            outcome = session.run(lambda: _overtaken(session))
        else:
            outcome = session.run()
        outcome.configs = session.configs
    if subject.guards_allocations and type(outcome.error).__module__.startswith("torch._dynamo"):
        # torch.compile traces through that guard, and then cannot follow some of torch's own methods.
        subject.guards_allocations = False
        return launch_once(subject, operation, guarding, values)
    return outcome


def _overtaken(session: Session) -> None:
    """As in a pipeline, another forward pass comes between a forward pass and its backward pass."""
    session.prepare()
    subject, case = session.subject, session.case
    rebased = vary(case, base=case.base * 50)
    other = Operation(
        rebased if rebased and subject.scope.supports(rebased) else case,
        subject.device,
        Draw(1, 1, forward=1),
    )
    later = Session(subject, other, Guarding())
    later.prepare()
    session.call()


@contextlib.contextmanager
def case_context(operation: Operation) -> Iterator[None]:
    """The case's settings of torch, undone afterwards."""
    case, precision = operation.case, torch.get_float32_matmul_precision()
    # Under bfloat16 autocast, torch.cat itself raises on float16.
    lower = torch.float16 if case.dtype == "float16" else torch.bfloat16
    with contextlib.ExitStack() as stack:
        if case.threads:
            stack.enter_context(threads(case.threads))
        if case.context == "autocast":
            stack.enter_context(torch.autocast(operation.kernel_device.tensors.type, dtype=lower))
        elif case.context == "tf32":
            torch.set_float32_matmul_precision("high")
            stack.callback(torch.set_float32_matmul_precision, precision)
        yield
