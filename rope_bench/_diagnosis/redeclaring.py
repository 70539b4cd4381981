"""The decorator line under which a function would pass, found by running it under others."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from rope_bench._cases.case import Case, is_partial
from rope_bench._cases.planning import plan
from rope_bench._cases.suite import load_suite
from rope_bench._checks.subject import Subject
from rope_bench._checks.trial import run_trial
from rope_bench._errors import Unsupported
from rope_bench._plugin.declaration import Declaration
from rope_bench._plugin.function import FunctionBackend

_MOST_FAILURES_RERUN = 12


def right_declaration(subject: Subject, failing: Sequence[Case], causes: set[str], raises: bool) -> str:
    """Empty if there is none. A line is offered only once `smoke` and these failures pass under it."""
    if not isinstance(backend := subject.backend, FunctionBackend):
        return ""
    rerun = list(failing[:: 1 + len(failing) // _MOST_FAILURES_RERUN])
    for changes in _alternatives(backend, failing, causes, raises):
        declared = replace(backend.declared, **changes)
        if found := _passing(subject, backend, declared, rerun):
            return str(found) if found != backend.declared else ""
    return ""


def _alternatives(
    backend: FunctionBackend, failing: Sequence[Case], causes: set[str], raises: bool
) -> Iterator[dict[str, Any]]:
    """The fewest changes first. Other shapes are tried only on a function that rejects its present ones."""
    declared, options = backend.declared, list[list[dict[str, Any]]]()
    if (raises or "pairing" in causes) and "interleaved" not in backend.signature.names:
        same = [{"pairing": pairing, "output_pairing": None} for pairing in ("half", "adjacent")]
        mixed = [{"pairing": a, "output_pairing": b} for a, b in itertools.permutations(("adjacent", "half"))]
        options.append(same + mixed)
    if raises or "layout" in causes:
        options.append([{"order": "bhsd" if declared.order == "bshd" else "bshd"}])
    if raises and "cos" in backend.signature.names:
        options.append([{"tables": tables} for tables in ("pairs", "full", "broadcast")])
    if "input-modified" in causes or raises:
        options.append([{"inplace": True}])
    if raises or any(map(is_partial, failing)):
        options.append([{"partial": False}])
    yield {}
    for count in range(1, len(options) + 1):
        for chosen in itertools.combinations(options, count):
            for parts in itertools.product(*chosen):
                changes = {key: value for part in parts for key, value in part.items()}
                # Giving up partial rotation mends nothing unless that is what fails.
                if "partial" not in changes or "span" in causes or count > 1:
                    yield changes


def _passing(
    subject: Subject, backend: FunctionBackend, declared: Declaration, failing: Sequence[Case]
) -> Declaration | None:
    """The declaration, with its contract loosened as far as needed, if everything then passes."""
    other = FunctionBackend(backend.function, declared)
    subject = replace(subject, backend=other, profile=replace(subject.profile, axes=other.signature.axes()))
    scope = subject.scope
    smoke = [planned.case for planned in plan(load_suite("smoke").grids, scope)]
    changed = {"pairing": declared.pairing, "output_pairing": declared.output_pairing or declared.pairing}
    retried = [case if scope.supports(case) else msgspec.structs.replace(case, **changed) for case in failing]
    for case in filter(scope.supports, smoke + retried):
        try:
            trial = run_trial(subject, case, repeat=False)
        except Unsupported:
            continue
        if trial.meets and set(trial.symptoms) == {"values"}:
            subject = replace(subject, contract=trial.meets)
        elif trial.symptoms:
            return None
    return replace(declared, arithmetic=subject.contract.arithmetic, angles=subject.contract.angles)
