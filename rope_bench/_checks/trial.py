"""Every check on one case: values, guards, inputs, a repeat, and the calls that came before."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch

from rope_bench._bindings.job import Job
from rope_bench._cases.case import Case, element_count
from rope_bench._cases.resolve import vary
from rope_bench._checks.launching import Outcome, launch_once
from rope_bench._checks.subject import Subject
from rope_bench._operands.memory import Guarding
from rope_bench._operands.workspace import checksum
from rope_bench._results.records import Symptom
from rope_bench._stages.judge import Errors, Judge, looser_contracts
from rope_bench._stages.operation import Operation
from rope_bench._stages.stage import Contract


@dataclass
class Trial:
    """What went wrong, by kind, the most basic first. No symptom is a pass."""

    symptoms: dict[Symptom, str] = field(default_factory=dict)
    errors: Errors | None = None
    meets: Contract | None = None  # a looser contract under which the values would pass


def run_trial(subject: Subject, case: Case, repeat: bool = True) -> Trial:
    # Earlier calls are made but not judged: their own faults belong to their own cases.
    earlier = [Operation(step, subject.device) for step in earlier_calls(subject, case)]
    held = [(operation, launch_once(subject, operation, Guarding()).outputs) for operation in earlier]
    before = [_checksums(*call) for call in held]
    operation = Operation(case, subject.device)
    outcome = launch_once(subject, operation, Guarding())
    if outcome.fault:
        if outcome.fault[0] == Symptom.NOTHING and (changed := _changed_input(outcome.job)):
            return Trial(
                {Symptom.MODIFIED: f"returned nothing and changes {changed}, but is not declared in place"}
            )
        return Trial(dict([outcome.fault]))
    if [_checksums(*call) for call in held] != before:
        return Trial({Symptom.OVERWRITTEN: "a later call overwrote the result of an earlier one"})
    checksums = _checksums(operation, outcome.outputs)
    trial = _inspected(subject, operation, outcome)
    del outcome
    if repeat and not trial.symptoms:
        trial.symptoms = _repeated(subject, operation, checksums)
    return trial


def _inspected(subject: Subject, operation: Operation, outcome: Outcome) -> Trial:
    judge = Judge(operation, subject.contract)
    trial = Trial(errors=(errors := judge.errors(outcome.outputs)))
    if outcome.returned:
        returned = judge.errors(outcome.returned)
        if errors.worst and not returned.worst:
            trial.symptoms[Symptom.NOT_IN_PLACE] = (
                "returns the right result, but does not leave it in its input"
            )
        elif returned.worst and not errors.worst:
            trial.errors = errors = returned
    if errors.worst:
        total = element_count(operation.case)
        trial.symptoms[Symptom.VALUES] = f"{errors.wrong:,} of {total:,} elements are wrong; {errors.worst}"
        if math.isfinite(errors.bound_ratio) and not outcome.returned:
            looser = looser_contracts(subject.contract, operation.case)
            trial.meets = next(
                (c for c in looser if not Judge(operation, c).errors(outcome.outputs).worst), None
            )
    if changed := _changed_input(outcome.job):
        trial.symptoms[Symptom.MODIFIED] = f"changes {changed}, which it may only read"
    if damage := outcome.job._memory.first_damage(operation.device):
        trial.symptoms[Symptom.WRAPPED_OFFSET if damage.wrapped else Symptom.GUARD] = f"writes {damage}"
    return trial


def _changed_input(job: Job) -> str | None:
    if not (changed := job._memory.first_changed()) or changed.name not in job._inputs:
        return changed.name if changed else None
    return f"the gradient of {changed.name}" if job.case.backward else f"its input {changed.name}"


def _repeated(subject: Subject, operation: Operation, checksums: list[list[int]]) -> dict[Symptom, str]:
    """Run again with every buffer flush against a forbidden page, where a read past its end faults."""
    outcome = launch_once(subject, operation, Guarding(fenced=True))
    if not outcome.fault and _checksums(operation, outcome.outputs) == checksums:
        return {}
    fenced = Trial(dict([outcome.fault])) if outcome.fault else _inspected(subject, operation, outcome)
    del outcome
    # The addresses differed, on which a library may rightly choose another order of summation.
    outcome = launch_once(subject, operation, Guarding())
    if outcome.fault or _checksums(operation, outcome.outputs) != checksums:
        return {Symptom.FLAKY: "gives different results when the same call is repeated"}
    if Symptom.RAISED in fenced.symptoms:
        return {Symptom.GUARD: f"reaches past the end of a buffer: {fenced.symptoms[Symptom.RAISED]}"}
    if fenced.symptoms:
        return {Symptom.FLAKY: "is right on some runs of the same call and wrong on others"}
    return {}


def _checksums(operation: Operation, outputs: Mapping[str, torch.Tensor]) -> list[list[int]]:
    return [checksum(output, operation.pieces(name), operation.device) for name, output in outputs.items()]


def earlier_calls(subject: Subject, case: Case) -> Iterator[Case]:
    """The calls that precede the case on the same instance, to expose state that outlives a call."""
    changes: dict[str, list[dict[str, object]]] = {
        "once": [],
        "longer": [{}, {"seq": 2 * case.seq + 17, "max_position": 64 * case.max_position % 2**31}],
        "shorter": [{"seq": case.seq // 2, "max_position": case.max_position // 4}],
        "other-base": [{"base": case.base * 50}],
        "other-positions": [{"max_position": case.max_position // 2 + 9}],
        "other-dtype": [{"dtype": dtype} for dtype in ("bfloat16", "float16") if dtype != case.dtype],
        "other-width": [{"head_dim": 2 * case.head_dim, "rotary_dim": 2 * case.rotary_dim}],
    }
    for change in changes[case.calls]:
        if (step := vary(case, calls="once", **change)) and subject.scope.supports(step):
            yield step
