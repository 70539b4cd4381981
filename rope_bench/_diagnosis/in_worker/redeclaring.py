"""The decorator line under which a function would pass, found by running it under others."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rope_bench._bindings.declaration import Declaration, as_flag
from rope_bench._bindings.function import FunctionBackend
from rope_bench._bindings.parameters import TABLES
from rope_bench._cases.case import CONSTANT_POSITIONS, Case
from rope_bench._cases.planning import plan
from rope_bench._cases.resolve import vary
from rope_bench._cases.suite import load_suite
from rope_bench._checks.subject import Subject
from rope_bench._checks.trial import run_trial
from rope_bench._diagnosis.assumptions import Advice
from rope_bench._diagnosis.in_worker.investigator import Investigator
from rope_bench._diagnosis.simplify import farther
from rope_bench._errors import Unsupported, UsageError
from rope_bench._results.records import Symptom
from rope_bench._stages.spec import Changes
from rope_bench._stages.specs import terms_of

_MOST_FAILURES_RERUN, _MOST_FAR_CASES = 24, 8


def right_declaration(
    subject: Subject, given: Mapping[str, Any], failing: Sequence[Case], causes: set[str], raises: bool
) -> Advice | None:
    """It is offered only once `smoke` and these failures pass under it. `given` is what `--declare` said."""
    if not isinstance(backend := subject.backend, FunctionBackend):
        return None
    # An assumption is a finding of its own, which shows once the rest is mended.
    rerun = [
        vary(case, arguments="plain") or case for case in failing[:: 1 + len(failing) // _MOST_FAILURES_RERUN]
    ]
    options = list(_options(subject, backend, failing, causes, raises))
    # A function of full tables may take 2-D ones too, by broadcasting, but they would test less of it.
    for changes in sorted(_combinations(options), key=lambda changes: changes.get("tables") == "full-2d"):
        if found := _passing(subject, backend, replace(backend.declared, **changes), rerun):
            return _advice(backend, found, given) if found != backend.declared else None
    return None


def declaration_assuming(subject: Subject, given: Mapping[str, Any], assumptions: Sequence[str]) -> Advice:
    assumes = tuple(dict.fromkeys((*subject.profile.assumes, *assumptions)))
    if isinstance(backend := subject.backend, FunctionBackend):
        return _advice(backend, replace(backend.declared, assumes=assumes), given)
    if subject.profile._function:
        return Advice(str(Declaration(assumes=assumes)))
    return Advice(f"rope_bench.Profile(..., assumes={json.dumps(assumes)})")


def _advice(backend: FunctionBackend, declared: Declaration, given: Mapping[str, Any]) -> Advice:
    changes = {
        name: value for name, value in vars(declared).items() if value != getattr(backend.declared, name)
    }
    return Advice(str(declared), as_flag({**given, **changes}))


def passes_with_constant_positions(subject: Subject, case: Case) -> bool:
    """Only a Backend may count on that: a function is handed its positions at every call."""
    if subject.profile._function or CONSTANT_POSITIONS in subject.profile.assumes:
        return False
    assumes = (*subject.profile.assumes, CONSTANT_POSITIONS)
    steady = subject.with_profile(replace(subject.profile, assumes=assumes))
    return not run_trial(steady, vary(case, calls="once") or case).symptoms


def _options(
    subject: Subject, backend: FunctionBackend, failing: Sequence[Case], causes: set[str], raises: bool
) -> Iterator[list[Changes]]:
    """The other values of each option. Other shapes are tried only on a function that rejects these."""
    declared, names = backend.declared, backend.signature.names
    if (raises or "pairing" in causes) and "interleaved" not in names and not backend.fixed:
        pairings = [("half", None), ("adjacent", None), ("adjacent", "half"), ("half", "adjacent")]
        pairings = [pair for pair in pairings if pair != (declared.pairing, declared.output_pairing)]
        yield [{"pairing": read, "output_pairing": written} for read, written in pairings]
    if (raises or "layout" in causes) and declared.order in (orders := ("bshd", "bhsd", "sbhd")):
        yield [{"order": order} for order in orders if order != declared.order]
    if raises and "cos" in names and len(names & TABLES) == 1:
        forms = ("pairs", "full", "broadcast", "full-2d")
        yield [{"tables": tables} for tables in forms if tables != declared.tables]
        if declared.table_dtype == "same":
            yield [{"table_dtype": "float32"}]
    if "input-modified" in causes and not names & {"out", "inplace"} and declared.arrays != "jax":
        yield [{"inplace": True}, {"inplace": "may"}]
    for spec in backend.stages:
        yield from spec.redeclared(declared, (causes | {Symptom.RAISED}) if raises else causes, failing)
    if raises and declared.backward is None and all(case.backward for case in failing):
        yield [{"backward": False}]
    # A function that names the span, or ever gets it right, means to support it.
    names_the_span = names & {"rotary_dim", "rotary_start"} or backend.fixed
    if any(case.partial for case in failing) and not names_the_span and not _rotates_a_part(subject):
        yield [{"partial": False}]


def _combinations(options: Sequence[list[Changes]]) -> Iterator[Changes]:
    """The fewest changes first."""
    for count in range(len(options) + 1):
        for chosen in itertools.combinations(options, count):
            for parts in itertools.product(*chosen):
                yield {key: value for part in parts for key, value in part.items()}


def _smoke(subject: Subject) -> list[Case]:
    cases = (planned.case for planned in plan(load_suite("smoke").grids, subject.scope))
    return [case for case in cases if case.arguments == "plain"]


def _rotates_a_part(subject: Subject) -> bool:
    try:
        return any(not run_trial(subject, case).symptoms for case in _smoke(subject) if case.partial)
    except Unsupported:
        return False


def _passing(
    subject: Subject, backend: FunctionBackend, declared: Declaration, failing: Sequence[Case]
) -> Declaration | None:
    """The declaration, with its contract loosened as far as needed, if everything then passes."""
    try:
        other = backend.redeclared(declared)
    except UsageError:  # its parameters do not go with that
        return None
    has_backward = True in subject.scope.axes["backward"]
    subject = replace(subject.with_profile(other.profile(subject.profile, has_backward)), backend=other)
    changed = {term: v for term, v in terms_of(declared).items() if v != getattr(backend.declared, term)}
    subject = replace(subject, contract=replace(subject.contract, **changed))
    passed = False
    for case in _checks(subject, failing):
        if case is None or not subject.scope.supports(case):
            continue
        try:
            trial = run_trial(subject, case, repeat=False)
        except Unsupported:
            continue
        if trial.meets and set(trial.symptoms) == {Symptom.VALUES} and _only_rounds(subject, case):
            subject = replace(subject, contract=trial.meets)
        elif trial.symptoms:
            return None
        passed = True
    return replace(declared, **terms_of(subject.contract)) if passed else None


def _only_rounds(subject: Subject, case: Case) -> bool:
    """A looser contract can hide a slight mistake, but does not mend it."""
    found = Investigator(subject).explain(case)
    return not found or found.cause in ("arithmetic-precision", "angle-precision")


def _checks(subject: Subject, failing: Sequence[Case]) -> Iterator[Case | None]:
    """The failures, fitted to the new declaration, which rule most out at once; then `smoke` and far out."""
    axes = subject.scope.axes.items()
    for case in failing:
        yield vary(case, **{axis: taken[0] for axis, taken in axes if getattr(case, axis) not in taken})
    yield from (smoke := _smoke(subject))
    if not subject.profile.interpreted:
        for case in [case for case in smoke if case.source == "angles"][:_MOST_FAR_CASES]:
            yield from farther(case)
