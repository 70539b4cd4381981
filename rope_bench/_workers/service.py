"""What a worker does when the parent asks."""

import gc
import logging
import logging.handlers
import os
import pickle
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import torch

from rope_bench._bindings.files import Version
from rope_bench._bindings.function import FunctionBackend
from rope_bench._bindings.loading import load_with_origin, user_traceback
from rope_bench._bindings.protocol import Discovery
from rope_bench._bindings.source import Source, python_source
from rope_bench._bindings.version import version_of
from rope_bench._cases.case import Case
from rope_bench._cases.coverage import flags_to_run, not_tested, unmet_needs
from rope_bench._cases.grid import Grid
from rope_bench._cases.planning import Planned, plan
from rope_bench._cases.scaling import context_length
from rope_bench._cases.selection import Selection
from rope_bench._checks.capacity import refuse_if_too_large
from rope_bench._checks.discovery import as_discovered, discovered
from rope_bench._checks.outcome import described
from rope_bench._checks.serving import never_served, step_is_wrong_alone
from rope_bench._checks.session import launch_once
from rope_bench._checks.subject import USUAL_THREADS, Subject, open_subject
from rope_bench._checks.trial import allclose_rejects, run_trial
from rope_bench._devices.blame import EXHAUSTED, KernelRaised, kernel_code
from rope_bench._devices.choosing import runs_on_cpu
from rope_bench._diagnosis.assumptions import Advice
from rope_bench._diagnosis.in_worker import redeclaring
from rope_bench._diagnosis.in_worker.investigator import Investigator
from rope_bench._errors import HarnessFault, Unavailable, Unsupported, UsageError
from rope_bench._interpreter import interpret_triton, launch_count
from rope_bench._operands.memory import Guarding
from rope_bench._results.records import EXCEPTIONS, BackendRecord, Symptom
from rope_bench._stages.activations import normal_values
from rope_bench._stages.explanation import TRACE
from rope_bench._stages.operation import Operation
from rope_bench._stages.specs import ROTATION, SPECS
from rope_bench._timing.bench import Bench
from rope_bench._timing.sets import WrongWhileTimed
from rope_bench._timing.summary import TimingSetup
from rope_bench._wording import ITS_OWN_CHOICE
from rope_bench._workers.leaks import keeps_more_each_time
from rope_bench._workers.messages import Failed, Opening, Result, Survey, WorkerLost
from rope_bench._workers.segfault import report_overruns

_Answer = TypeVar("_Answer")
_ERROR_COLUMNS = ("max_abs_error", "max_ulp", "nmse", "bound_ratio", "precision_ratio")


class Service:
    def __init__(self, opening: Opening) -> None:
        if opening.threads:
            torch.set_num_threads(opening.threads)
            # For a runtime of OpenMP other than torch's, which a kernel may yet load.
            os.environ["OMP_NUM_THREADS"] = str(USUAL_THREADS)
        if runs_on_cpu(opening.device):
            interpret_triton()
        try:
            with kernel_code(Unavailable, UsageError):
                backend, self._origin = load_with_origin(opening.spec, opening.stated)
            how = opening.device, opening.arithmetic, opening.angles, opening.timing
            # A backend that is known by name is a library's, and no file of the user's.
            own = not isinstance(backend, FunctionBackend) and not opening.spec.is_registered
            subject = open_subject(backend, *how, python_source(backend) if own else Source())
            self._library = subject.profile.library
            if opening.timing and (timed := subject.profile.for_timing):
                subject = open_subject(timed, *how)
        except (KernelRaised, Unsupported) as raised:
            error = raised.error if isinstance(raised, KernelRaised) else raised
            raise Unavailable(f"it failed to open:\n{user_traceback(error)}") from None
        self._opening = opening
        self._take(subject, opening.discovery)
        self._bench: Bench | None = None

    def _take(self, subject: Subject, found: Discovery) -> None:
        self._subject = as_discovered(subject, found)
        self.investigator = Investigator(self._subject, self._opening.keeps_frequencies)

    def answer(self, request: Callable[["Service"], _Answer]) -> _Answer:
        try:
            return request(self)
        except WrongWhileTimed as wrong:
            if wrong.raised:
                raise Failed(Result("error", str(wrong), "unknown", symptom=Symptom.TIMED)) from None
            raise Failed(Result("fail", str(wrong), "state", symptom=Symptom.TIMED)) from None
        except (KernelRaised, torch.AcceleratorError) as raised:
            # A device may report a kernel's error late, to the harness.
            error = raised.error if isinstance(raised, KernelRaised) else raised
            reason = described(error) if type(raised) is KernelRaised else str(error).partition("\n")[0]
            cause = self._subject.device.cause_of(error) or "unknown"
            raise WorkerLost(Result("crash", reason, cause)) from None
        except (Unsupported, *EXHAUSTED) as error:
            raise WorkerLost(Result("unsupported", str(error).partition(". ")[0])) from None

    def discover(self) -> Discovery | None:
        if found := discovered(self._subject):
            self._take(self._subject, found)
        return found

    def describe(self) -> BackendRecord:
        profile, contract, scope = self._subject.profile, self._subject.contract, self._subject.scope
        accepted = {feature for variant in (scope, *scope.variants.values()) for feature in variant.accepts}
        specs = (spec for spec in SPECS if spec is ROTATION or spec.name in accepted)
        return BackendRecord(
            backend=self._opening.spec.label,
            named=self._opening.spec.named,
            device=profile.device,
            driver=profile.driver,
            library=profile.library,
            interpreted=profile.interpreted,
            untested=list(profile.untested),
            file=Path(self._subject.source.file).name,
            **{term: getattr(contract, term) for spec in specs for term in spec.precision},
        )

    def version(self) -> Version:
        return version_of(self._origin, self._library)

    def plan(self, grids: Sequence[Grid]) -> list[Planned]:
        return plan(grids, self._subject.scope, every_variant=not self._subject.timing)

    def survey(self, selection: Selection) -> Survey:
        subject, scope, planned = self._subject, self._subject.scope, self.plan(selection.grids)
        gaps: dict[str, list[str]] = {}
        lacking = [*not_tested(selection.grids, planned, scope), *never_served(subject)]
        for why, what in dict.fromkeys(lacking):
            gaps.setdefault(why, []).append(what)
        if limits := subject.declared_limits(own.case for own in planned if not own.unsupported):
            gaps[ITS_OWN_CHOICE] = limits
        idle = all(case.unsupported for case in planned) and not selection.ids
        remedy = flags_to_run(selection.grids, planned, scope) if idle else ""
        return Survey(planned, unmet_needs(selection.layers, planned, scope), gaps, remedy)

    def check(self, case: Case, repeat: bool = True) -> Result:
        if reason := self._subject.scope.why_unsupported(case):
            return Result("unsupported", reason)
        result = self._checked(case, repeat)
        result.unseen_lines = frozenset(self._subject.lines.unseen)
        return result

    def _checked(self, case: Case, repeat: bool) -> Result:
        launches, operation = launch_count(), Operation(case, self._subject.device)
        contract = self._subject.contract_for(case)
        try:
            refuse_if_too_large(operation)
            trial = run_trial(self._subject, case, repeat)
        except Unsupported as error:
            return Result("unsupported", str(error))
        except EXHAUSTED as error:
            reason = f"needs more memory: {'. '.join(str(error).split('. ')[:2])}"
            return Result("unsupported", reason, no_room=True)
        result = Result("pass", "; ".join(trial.symptoms.values()), interpreted=launch_count() > launches)
        result.uncaptured, result.wrong_step = trial.uncaptured, trial.wrong_step
        if trial.symptoms:
            result.symptom = next(iter(trial.symptoms))
            result.status = "error" if result.symptom in EXCEPTIONS else "fail"
            self.investigator.remember(case, trial)
        elif context_length(case) > (end := operation.rotation.blind_from(contract)):
            result.status, result.symptom = "unsupported", Symptom.PAST_THE_BOUND
            result.reason = (
                f"from position {end:,.0f} on, angles={contract.angles} lets a wrong position pass"
            )
        if trial.errors:
            result.columns = {name: getattr(trial.errors, name) for name in _ERROR_COLUMNS}
            result.worst = trial.errors.worst
        return result

    def leaks(self, case: Case) -> bool:
        operation = Operation(case, self._subject.device)
        return keeps_more_each_time(lambda: launch_once(self._subject, operation, Guarding()))

    def right_declaration(self, failing: Sequence[Case], causes: set[str], raises: bool) -> Advice | None:
        given = dict(self._opening.spec.declared)
        return redeclaring.right_declaration(self._subject, given, failing, causes, raises)

    def declaration_assuming(self, assumptions: Sequence[str]) -> Advice:
        return redeclaring.declaration_assuming(self._subject, dict(self._opening.spec.declared), assumptions)

    def passes_with_constant_positions(self, case: Case) -> bool:
        return redeclaring.passes_with_constant_positions(self._subject, case)

    def step_is_wrong_alone(self, case: Case, back: int) -> bool:
        return step_is_wrong_alone(self._subject, case, back)

    def allclose_rejects(self, case: Case) -> bool:
        return allclose_rejects(self._subject, case)

    def start_timing(self, case: Case, cache: str) -> TimingSetup:
        if self._subject.returns_only_tables:
            raise Failed(Result("unsupported", "it makes only tables, so there is no rotation to time"))
        try:
            self._bench = Bench(self._subject, case, cache)
        except (Unsupported, *EXHAUSTED) as error:
            reason = f"could not be timed: {str(error).partition('. ')[0]}"
            raise Failed(Result("unsupported", reason)) from None
        return self._bench.setup

    @property
    def bench(self) -> Bench:
        assert self._bench is not None
        return self._bench

    def release(self) -> None:
        self._bench = None
        self._subject.runtime.release()
        self._subject.device.give_back_memory()


def prepare_for_workers() -> None:
    """What every worker would do, done once for them to inherit. It opens no device."""
    normal_values()
    if torch.accelerator.current_accelerator() is None:  # a build of torch for the CPU alone
        interpret_triton()


def serve_requests(connection: Connection) -> None:
    """The first request is an Opening; each later one is a function. Each reply is (raised, value, trace)."""
    service, trace = None, logging.handlers.BufferingHandler(capacity=2**31)
    TRACE.addHandler(trace)
    # Whatever the fork server imported never dies, so collections need not walk it.
    gc.freeze()
    while True:
        request = connection.recv()
        try:
            if service is None:
                TRACE.setLevel(logging.DEBUG if request.traced else logging.WARNING)
                service = Service(request)
                report_overruns()
                reply: tuple[bool, object] = (False, None)
            else:
                reply = (False, service.answer(request))
        except (UsageError, Unavailable, Failed, HarnessFault) as error:
            reply = (True, error)
        except Exception:
            reply = (True, HarnessFault(traceback.format_exc()))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        connection.send_bytes(pickle.dumps((*reply, [record.getMessage() for record in trace.buffer])))
        trace.flush()
