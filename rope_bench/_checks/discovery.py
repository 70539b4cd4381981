"""What only a call can tell about a function, and planning must know."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from rope_bench._bindings.protocol import Discovery
from rope_bench._cases.case import Case, element_count
from rope_bench._cases.grid import Grid
from rope_bench._cases.planning import plan
from rope_bench._cases.resolve import vary
from rope_bench._cases.suite import load_suite
from rope_bench._checks.session import Session, launch_once
from rope_bench._checks.subject import Subject
from rope_bench._checks.trial import CONFIGS_PER_CASE
from rope_bench._errors import Unsupported
from rope_bench._interpreter import launch_count
from rope_bench._operands.memory import Guarding
from rope_bench._stages.operation import Operation

_CASES_TRIED, _REAL_CASES_DRAWN = 3, 24
_TRAINING_SIZE = {"batch": 2, "seq": 128, "heads": 8, "head_dim": 128, "rotary_dim": 1.0, "rotary_start": 0}
_UNREGISTERED = "no autograd formula was registered"  # torch's words for a custom op with no backward pass


def discovered(subject: Subject) -> Discovery | None:
    """None for a Backend, whose Profile says it all."""
    if (function := subject.profile._function) is None:
        return None
    launches, tunings = launch_count(), 0
    for case in _tried(subject, backward=False)[:1]:
        with contextlib.suppress(Unsupported):
            outcome = launch_once(subject, Operation(case, subject.device), Guarding())
            tunings = min(len(outcome.configs), CONFIGS_PER_CASE)
    interpreted = launch_count() > launches
    if function.differentiable is None:
        return Discovery(False, interpreted, tunings)
    wider = subject.with_profile(function.differentiable)
    cases = _with_a_large_one(wider, _tried(wider, backward=True), interpreted)
    # A backward pass that none of these cases reaches may serve other sizes.
    backward = function.source.has_backward
    for case in cases:
        if (found := _has_own_backward(wider, case)) is not None and (backward := found):
            break
    return Discovery(backward, interpreted, tunings)


def as_discovered(subject: Subject, found: Discovery) -> Subject:
    function = subject.profile._function
    if found.backward and function and function.differentiable:
        subject = subject.with_profile(function.differentiable)
    if found.interpreted:
        subject = replace(subject, profile=replace(subject.profile, interpreted=True))
    return subject


def _tried(subject: Subject, backward: bool) -> list[Case]:
    """The first few of a sample differ in their dtypes. A kernel may take only real models' sizes."""
    for suite, sample in (("smoke", _CASES_TRIED), ("special-paths", _REAL_CASES_DRAWN)):
        own = {"backward": (backward,), "layout": ("contiguous", "packed-qkv")}
        grid = Grid("discovery", {**load_suite(suite).grids[0].axes, **own}, sample)
        if cases := [planned.case for planned in plan([grid], subject.scope)]:
            return sorted(cases, key=element_count)[:_CASES_TRIED]
    return []


def _with_a_large_one(subject: Subject, cases: list[Case], interpreted: bool) -> Iterator[Case]:
    """A kernel may keep its own backward pass for the sizes of training."""
    yield from cases
    if not interpreted:
        larger = (vary(case, **_TRAINING_SIZE) for case in cases)
        yield from (case for case in larger if case and subject.scope.supports(case))


def _has_own_backward(subject: Subject, case: Case) -> bool | None:
    """None if this case does not tell."""
    with (
        contextlib.suppress(Unsupported),
        Session(subject, Operation(case, subject.device), Guarding()) as run,
    ):
        error = run.run().error
        missing = isinstance(error, NotImplementedError) or _UNREGISTERED in str(error)
        return None if run.launch is None else not missing
    return None
