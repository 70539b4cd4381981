"""Every check on one case: values, guards, inputs, a repeat, and the calls that came before."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch

from rope_bench._cases.case import Case, element_count
from rope_bench._cases.resolve import vary
from rope_bench._checks.accuracy import Contract, Errors, Judge, looser_contracts
from rope_bench._checks.launching import Outcome, launch_once
from rope_bench._checks.subject import Subject
from rope_bench._inputs.job import Job
from rope_bench._inputs.memory import Guarding, bits
from rope_bench._inputs.problem import Problem


@dataclass
class Trial:
    """What went wrong, by kind, the most basic first. No symptom is a pass."""

    symptoms: dict[str, str] = field(default_factory=dict)
    errors: Errors | None = None
    meets: Contract | None = None  # a looser contract under which the values would pass


def run_trial(subject: Subject, case: Case, repeat: bool = True) -> Trial:
    # Earlier calls are made but not judged: their own faults belong to their own cases.
    earlier = [Problem(step, subject.profile.tensors) for step in earlier_calls(subject, case)]
    held = [(problem, launch_once(subject, problem, Guarding()).outputs) for problem in earlier]
    before = [_checksums(*call) for call in held]
    problem = Problem(case, subject.profile.tensors)
    outcome = launch_once(subject, problem, Guarding())
    if outcome.fault:
        if outcome.fault[0] == "nothing" and (changed := _changed_input(problem, outcome.job)):
            return Trial(
                {"modified": f"returned nothing and changes {changed}, but is not declared in place"}
            )
        return Trial(dict([outcome.fault]))
    if [_checksums(*call) for call in held] != before:
        return Trial({"overwritten": "a later call overwrote the result of an earlier one"})
    checksums = _checksums(problem, outcome.outputs)
    trial = _inspected(subject, problem, outcome)
    del outcome
    if repeat and not trial.symptoms:
        trial.symptoms = _repeated(subject, problem, checksums)
    return trial


def _inspected(subject: Subject, problem: Problem, outcome: Outcome) -> Trial:
    judge = Judge(problem, subject.contract)
    trial = Trial(errors=(errors := judge.errors(outcome.outputs)))
    if outcome.returned:
        returned = judge.errors(outcome.returned)
        if errors.worst and not returned.worst:
            trial.symptoms["not-in-place"] = "returns the right result, but does not leave it in its input"
        elif returned.worst and not errors.worst:
            trial.errors = errors = returned
    if errors.worst:
        total = element_count(problem.case)
        trial.symptoms["values"] = f"{errors.wrong:,} of {total:,} elements are wrong; {errors.worst}"
        if math.isfinite(errors.bound_ratio) and not outcome.returned:
            looser = looser_contracts(subject.contract, problem.case)
            trial.meets = next(
                (c for c in looser if not Judge(problem, c).errors(outcome.outputs).worst), None
            )
    if changed := _changed_input(problem, outcome.job):
        trial.symptoms["modified"] = f"changes {changed}, which it may only read"
    for buffer in outcome.job._buffers:
        if place := buffer.first_damage(problem.device):
            trial.symptoms["guard"] = f"writes {place}"
            break
    return trial


def _changed_input(problem: Problem, job: Job) -> str | None:
    for name, placed, original in job._constants:
        if not torch.equal(bits(placed).to(original.device), bits(original)):
            return name
    for name, tensor in () if job.case.inplace else job._inputs.items():
        for piece in problem.pieces(name):
            if not torch.equal(bits(tensor[piece.index]).to(problem.device), bits(problem.values(piece))):
                return f"the gradient of {name}" if job.case.backward else f"its input {name}"
    return None


def _repeated(subject: Subject, problem: Problem, checksums: list[int]) -> dict[str, str]:
    """Run again with every buffer flush against a forbidden page, where a read past its end faults."""
    outcome = launch_once(subject, problem, Guarding(fenced=True))
    if not outcome.fault and _checksums(problem, outcome.outputs) == checksums:
        return {}
    fenced = Trial(dict([outcome.fault])) if outcome.fault else _inspected(subject, problem, outcome)
    del outcome
    # The addresses differed, on which a library may rightly choose another order of summation.
    outcome = launch_once(subject, problem, Guarding())
    if outcome.fault or _checksums(problem, outcome.outputs) != checksums:
        return {"flaky": "gives different results when the same call is repeated"}
    if "raised" in fenced.symptoms:
        return {"guard": f"reaches past the end of a buffer: {fenced.symptoms['raised']}"}
    if fenced.symptoms:
        return {"flaky": "is right on some runs of the same call and wrong on others"}
    return {}


def _checksums(problem: Problem, outputs: Mapping[str, torch.Tensor]) -> list[int]:
    """A weighted sum of each piece's bits, so that a huge result need not be kept for comparison."""
    sums = []
    for name, output in outputs.items():
        for piece in problem.pieces(name):
            values = output[piece.index].to(problem.device)
            words = bits(values.masked_fill(values.isnan(), torch.nan)).flatten().long()
            sums.append(int((words * torch.arange(1, 2 * len(words), 2, device=words.device)).sum()))
    return sums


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
