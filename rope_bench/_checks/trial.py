"""Every check on one case: values, guards, inputs, a repeat, and the calls that came before."""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from msgspec import structs

from rope_bench._bindings.job import Rig
from rope_bench._cases.case import Case, digest
from rope_bench._cases.resolve import vary
from rope_bench._cases.scaling import context_length
from rope_bench._checks.capacity import refuse_if_too_large
from rope_bench._checks.outcome import Outcome, place_of
from rope_bench._checks.serving import Serving, wrong_while_decoding
from rope_bench._checks.session import Session, launch_once
from rope_bench._checks.subject import Subject
from rope_bench._devices.blame import EXHAUSTED
from rope_bench._errors import Unsupported
from rope_bench._operands.memory import Guarding
from rope_bench._results.records import MISUSES, Symptom
from rope_bench._stages.judge import Errors, judge, tightest_met
from rope_bench._stages.operation import Operation
from rope_bench._stages.stage import Contract

_NOW_AND_THEN = "is right on some runs of the same call and wrong on others"
_OVERWRITES = "a later call overwrote the result of an earlier one"
_THREAD_SECONDS = 0.02
_TOLERANCE = 1e-2  # of allclose
_RECURRENCES, _MISSES = 4, 2  # whichever comes first says if a kind of use is to blame
CONFIGS_PER_CASE = 8


@dataclass
class Trial:
    """What went wrong, by kind, the most basic first. No symptom is a pass."""

    symptoms: dict[Symptom, str] = field(default_factory=dict)
    errors: Errors | None = None
    meets: Contract | None = None  # a looser contract under which the values would pass
    raised: str = ""  # the type and the place of its exception
    uncaptured: bool = False  # it could not be captured in a graph
    configs: dict[int, str] = field(default_factory=dict)  # of its autotuners, by number
    wrong_step: int = 0  # of a decoding loop, counted back from its end
    tuning: int = 0  # the one under which it failed, if it passes under the one that it takes by itself


def run_trial(subject: Subject, case: Case, repeat: bool = True) -> Trial:
    trial = _as_tuned(subject, case, repeat)
    if trial.symptoms or case.tuning:
        return trial
    for number in _configs_to_try(case, list(trial.configs)):
        if number == 1 and subject.device.kind == "cpu":
            continue  # the interpreter has just taken it
        if (other := _as_tuned(subject, structs.replace(case, tuning=number), repeat=False)).symptoms:
            other.tuning = number
            return other
    return trial


def _configs_to_try(case: Case, numbers: list[int]) -> list[int]:
    """All, or of many a run that starts elsewhere for each case."""
    if len(numbers) < 2:
        return []
    first = int(digest(case), 16) % len(numbers) if len(numbers) > CONFIGS_PER_CASE else 0
    return (numbers[first:] + numbers[:first])[:CONFIGS_PER_CASE]


def _as_tuned(subject: Subject, case: Case, repeat: bool) -> Trial:
    # Earlier calls are made but not judged: their own faults belong to their own cases.
    held = make_earlier_calls(subject, case)
    before = [earlier.checksums(outputs) for earlier, outputs in held]
    operation = Operation(case, subject.device)
    # The loop comes first, so that whatever the kernel keeps has to grow with the positions.
    in_the_loop = wrong_while_decoding(subject, operation) if case.calls == "decoding" else None
    outcome = launch_once(subject, operation, Guarding())
    configs = outcome.configs
    if outcome.symptom == Symptom.NOTHING and (changed := _changed_input(outcome.rig)):
        words = f"returned nothing and changes {changed}, but is not declared in place"
        return Trial({Symptom.MODIFIED: words}, configs=configs)
    if outcome.symptom:
        raised = f"{type(outcome.error).__name__} in {place_of(outcome.error)}" if outcome.error else ""
        return Trial({outcome.symptom: outcome.words}, raised=raised, configs=configs)
    if [earlier.checksums(outputs) for earlier, outputs in held] != before:
        return Trial({Symptom.OVERWRITTEN: _OVERWRITES})
    checksums = _fingerprint(subject, outcome)
    trial = _inspected(subject, operation, outcome, checksums)
    trial.configs = configs
    del outcome
    if in_the_loop and not trial.symptoms:
        trial.wrong_step, trial.symptoms[Symptom.STALE] = in_the_loop
    if repeat and not trial.symptoms:
        reuse = partial(_reused, subject, operation, checksums, trial)
        trial.symptoms = reuse()
        if trial.symptoms.keys() & MISUSES and not _recurs(lambda: reuse().keys() & MISUSES):
            trial.symptoms = {Symptom.FLAKY: _NOW_AND_THEN}
    return trial


def _recurs(fails: Callable[[], object]) -> bool:
    """A race can strike in any call, and must not be blamed on the stream or the graph that it struck in."""
    outcomes = Counter[bool]()
    while outcomes[True] < _RECURRENCES and outcomes[False] < _MISSES:
        outcomes[bool(fails())] += 1
    return outcomes[True] == _RECURRENCES


def _fingerprint(subject: Subject, outcome: Outcome) -> list[int]:
    """Equal for two right calls: the bits of each result, or whether it is right if its bits may vary."""
    operation, outputs = outcome.rig.operation, outcome.outputs
    evidence = operation.evidence(subject.contract_for(operation.case), outputs)
    prints = operation.checksums(
        {name: x for name, x in outputs.items() if operation.results[name].repeatable}
    )
    for result in (result for result in operation.results.values() if not result.repeatable):
        prints += (
            bool(result.compare(piece, evidence).ratio.max() <= 1) for piece in operation.pieces(result.name)
        )
    return prints


def _reused(subject: Subject, operation: Operation, checksums: list[int], trial: Trial) -> dict[Symptom, str]:
    case = operation.case
    if subject.profile.interpreted and (case.calls, case.arguments) == ("once", "plain"):
        return _repeated(subject, operation, checksums)  # interpreted launches are slow, so make fewer

    def agrees(outcome: Outcome) -> bool:
        return not outcome.symptom and _fingerprint(subject, outcome) == checksums

    def what_is_wrong(outcome: Outcome) -> str:
        return "" if agrees(outcome) else outcome.what_is_wrong(operation, subject.contract_for(case))

    serving = Serving(subject, operation, what_is_wrong)
    with serving.session:
        outcome, how = serving.called_again()
        if agrees(outcome):
            del outcome
            if serving.reuses_its_result:
                return {Symptom.OVERWRITTEN: _OVERWRITES}
            symptoms = serving.on_a_stream()
            trial.uncaptured = serving.uncaptured
            return symptoms
        # A backward pass may free what it saved, and then refuse to run on the same graph again.
        refuses = case.backward and subject.binding and outcome.error
        wrong = "" if refuses else what_is_wrong(outcome)
    del outcome, serving
    return _repeated(subject, operation, checksums) or (
        {Symptom.STALE: f"is wrong when {how}: {wrong}"} if wrong else {}
    )


def _inspected(subject: Subject, operation: Operation, outcome: Outcome, at_first: list[int]) -> Trial:
    contract = subject.contract_for(operation.case)
    evidence = operation.evidence(contract, outcome.outputs)
    trial = Trial(errors=(errors := judge(operation, evidence)))
    if errors.worst:
        if threading.active_count() > 1:
            time.sleep(_THREAD_SECONDS)
        if _fingerprint(subject, outcome) != at_first:
            return Trial({Symptom.LATE: "is still writing its result after it has returned"})
    if outcome.returned:
        returned = judge(operation, operation.evidence(contract, outcome.outputs | outcome.returned))
        if errors.worst and not returned.worst:
            trial.symptoms[Symptom.NOT_IN_PLACE] = (
                "returns the right result, but does not leave it in its input"
            )
        elif returned.worst and not errors.worst:
            trial.errors = errors = returned
    if errors.worst:
        total = sum(output.numel() for output in outcome.outputs.values())
        trial.symptoms[Symptom.VALUES] = f"{errors.wrong:,} of {total:,} elements are wrong; {errors.worst}"
        if math.isfinite(errors.bound_ratio) and not outcome.returned:
            trial.meets = tightest_met(operation, evidence)
    if changed := _changed_input(outcome.rig):
        trial.symptoms[Symptom.MODIFIED] = f"changes {changed}, which it may only read"
    trial.symptoms |= outcome.side_effects(contract)
    if errors.worst:
        trial.symptoms.pop(Symptom.LIVE_KEYS, None)  # it follows from the wrong values
    if damage := outcome.rig.memory.first_damage(operation.device):
        trial.symptoms[Symptom.WRAPPED_OFFSET if damage.wrapped else Symptom.GUARD] = f"writes {damage}"
    return trial


def _changed_input(rig: Rig) -> str:
    if not (changed := rig.memory.first_changed()):
        return ""
    if changed.name not in rig.inputs:
        return changed.label or changed.name
    return f"the gradient of {changed.name}" if rig.operation.case.backward else f"its input {changed.name}"


def _repeated(subject: Subject, operation: Operation, checksums: list[int]) -> dict[Symptom, str]:
    """Run again with every buffer flush against a forbidden page, where a read past its end faults."""
    outcome = launch_once(subject, operation, Guarding(fenced=True))
    if outcome.symptom:
        fenced = Trial({outcome.symptom: outcome.words})
    elif (found := _fingerprint(subject, outcome)) == checksums:
        return {}
    else:
        fenced = _inspected(subject, operation, outcome, found)
    del outcome
    # The addresses differed, on which a library may rightly choose another order of summation.
    outcome = launch_once(subject, operation, Guarding())
    if outcome.symptom or _fingerprint(subject, outcome) != checksums:
        return {Symptom.FLAKY: "gives different results when the same call is repeated"}
    if Symptom.RAISED in fenced.symptoms:
        return {Symptom.GUARD: f"reaches past the end of a buffer: {fenced.symptoms[Symptom.RAISED]}"}
    if fenced.symptoms:
        return {Symptom.FLAKY: _NOW_AND_THEN}
    return {}


def make_earlier_calls(subject: Subject, case: Case) -> list[tuple[Operation, dict[str, torch.Tensor]]]:
    """Those that precede the case on the same instance, to expose state that outlives a call."""
    changes: dict[str, list[dict[str, object]]] = {
        "once": [],
        "longer": [{}, {"seq": 2 * case.seq + 17, "max_position": 64 * case.max_position % 2**31}],
        "shorter": [{"seq": max(case.seq // 2, 1), "max_position": case.max_position // 4}],
        "other-base": [{"base": case.base * 50}],
        "other-positions": [{"max_position": case.max_position // 2 + 9}],
        "other-dtype": [{"dtype": dtype} for dtype in ("bfloat16", "float16") if dtype != case.dtype],
        "other-width": [{"head_dim": 2 * case.head_dim, "rotary_dim": 2 * case.rotary_dim}],
        "other-request": [{}, {"seq": 1, "positions": "offset", "max_position": context_length(case) + 9}],
        "same-config": [],
        "overtaken": [],
        "decoding": [{"seq": 19, "positions": "sequence"}],
        "inference": [
            {"backward": False, "context": "plain", "inplace": inplace} for inplace in (False, True)
        ],
    }
    varied = (vary(case, calls="once", **change) for change in changes[case.calls])
    steps = [step for step in varied if step and subject.scope.supports(step)]
    subject.begin([*steps, case])
    made = []
    for step in steps:
        operation = Operation(step, subject.device)
        # A module that cannot be built for a step has not made it.
        with contextlib.suppress(Unsupported), Session(subject, operation, Guarding()) as session:
            # As in a validation step before training. The caller's tensors are ordinary ones.
            under = torch.inference_mode() if case.calls == "inference" else contextlib.nullcontext()
            made.append((operation, session.run(partial(_call_under, under, session)).outputs))
    return made


def _call_under(context: contextlib.AbstractContextManager[object], session: Session) -> None:
    session.prepare()
    with context:
        session.call()


def allclose_rejects(subject: Subject, case: Case) -> bool:
    """The usual kernel test, for comparison: one launch, and a fixed tolerance on its result.

    An element within the bound does not count: allclose rejects those in correct kernels too.
    """
    try:
        refuse_if_too_large(operation := Operation(case, subject.device))
        make_earlier_calls(subject, case)
        outcome = launch_once(subject, operation, Guarding())
    except (Unsupported, *EXHAUSTED):
        return False
    if outcome.symptom:
        return True
    evidence = operation.evidence(subject.contract_for(case), outcome.outputs)
    for name, result in operation.results.items():
        for found in (result.compare(piece, evidence) for piece in operation.pieces(name)):
            close = torch.isclose(found.got, found.expected, _TOLERANCE, _TOLERANCE, equal_nan=True)
            if ((found.ratio > 1) & ~close).any():
                return True
    return False
