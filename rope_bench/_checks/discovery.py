"""What only a call can tell about a function, and planning must know."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from rope_bench._bindings.protocol import Discovery, Form
from rope_bench._cases.case import ROPE_AXES, Case, element_count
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
from rope_bench._results.records import Symptom
from rope_bench._stages.operation import Operation

_CASES_TRIED, _REAL_CASES_DRAWN = 3, 24
_TRAINING_SIZE = {"batch": 2, "seq": 128, "heads": 8, "head_dim": 128, "rotary_dim": 1.0, "rotary_start": 0}
_TOKENS = 5  # more than the heads, so that a table with a row for each head is too short
_ROPES_TRIED: list[dict[str, object]] = [{"scaling": "none", "rotary_dim": 1.0}, {}]
_UNREGISTERED = "no autograd formula was registered"  # torch's words for a custom op with no backward pass


def discovered(subject: Subject) -> Discovery | None:
    """None for a Backend, whose Profile says it all."""
    form = _form_of(subject)
    if (function := (subject := _in_form(subject, form)).profile._function) is None:
        return None
    launches, tunings = launch_count(), 0
    for case in _tried(subject)[:1]:
        with contextlib.suppress(Unsupported):
            outcome = launch_once(subject, Operation(case, subject.device), Guarding())
            tunings = min(len(outcome.configs), CONFIGS_PER_CASE)
    interpreted = launch_count() > launches
    if function.differentiable is None:
        return Discovery(False, interpreted, tunings, form)
    wider = subject.with_profile(function.differentiable)
    cases = _with_a_large_one(wider, _tried(wider, backward=True), interpreted)
    # A backward pass that none of these cases reaches may serve other sizes.
    backward = function.source.has_backward
    for case in cases:
        if (found := _has_own_backward(wider, case)) is not None and (backward := found):
            break
    return Discovery(backward, interpreted, tunings, form)


def as_discovered(subject: Subject, found: Discovery) -> Subject:
    subject = _in_form(subject, found.form)
    function = subject.profile._function
    if found.backward and function and function.differentiable:
        subject = subject.with_profile(function.differentiable)
    if found.interpreted:
        subject = replace(subject, profile=replace(subject.profile, interpreted=True))
    return subject


def _in_form(subject: Subject, form: Form | None) -> Subject:
    if form is None or subject.binding is None:
        return subject
    return subject.with_profile(subject.binding.take_form(form, subject.profile))


def _form_of(subject: Subject) -> Form | None:
    """The one in which the most calls give a result of the right shape. No value is looked at.

    None if its names leave no choice, or if no call does.
    """
    if (binding := subject.binding) is None:
        return None
    (forms, spellings), at_first = binding.possible_forms(), binding.form
    if len(forms) == len(spellings) == 1:
        return None
    found = None
    for number, spelling in enumerate(spellings):
        shares: dict[Form, float] = {}
        for form in (replace(form, spellings=(spelling,)) for form in forms):
            shares[form] = _share_that_runs(_in_form(subject, form))
            if shares[form] == 1:
                break
        if shares[best := max(shares, key=shares.__getitem__)]:
            others = (replace(best, spellings=(other,)) for other in spellings[number + 1 :])
            read = [other.spellings[0] for other in others if _share_that_runs(_in_form(subject, other))]
            found = replace(best, spellings=(spelling, *read))
            break
    _in_form(subject, at_first)
    return None if found == at_first else found


def _share_that_runs(subject: Subject) -> float:
    """Of its ways of being called."""

    def runs(case: Case) -> bool:
        with contextlib.suppress(Unsupported):
            subject.begin([case])
            symptom = launch_once(subject, Operation(case, subject.device), Guarding()).symptom
            return symptom not in (Symptom.RAISED, Symptom.SHAPE)
        return False

    stated = subject.binding.stated[:1] if subject.binding else ()
    ropes = [
        *({axis: getattr(rope, axis) for axis in (*ROPE_AXES, "sections")} for rope in stated),
        *_ROPES_TRIED,
    ]

    def can_be_called(omitted: str) -> bool:
        return any(
            runs(case) for rope in ropes for case in _tried(subject, omitted=omitted, seq=_TOKENS, **rope)
        )

    variants = (subject.scope.omitted, *subject.scope.variants)
    return sum(map(can_be_called, variants)) / len(variants)


def _tried(subject: Subject, **chosen: object) -> list[Case]:
    """The first few of a sample differ in their dtypes. A kernel may take only real models' sizes."""
    for suite, sample in (("smoke", _CASES_TRIED), ("special-paths", _REAL_CASES_DRAWN)):
        own: dict[str, tuple[object, ...]] = {"backward": (False,), "layout": ("contiguous", "packed-qkv")}
        own |= {axis: (value,) for axis, value in chosen.items()}
        general = next(grid for grid in load_suite(suite).grids if not grid.only)
        grid = Grid("discovery", {**general.axes, **own}, sample)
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
