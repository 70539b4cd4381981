"""What sets a group of failing cases apart from the passing ones."""

import json
from collections.abc import Callable, Iterator, Sequence

from rope_bench._cases.case import INDEXED_TABLES, Case, element_count, is_sparse
from rope_bench._cases.resolve import vary
from rope_bench._cases.scaling import context_length
from rope_bench._cases.spelling import CHOICES, axis_value
from rope_bench._diagnosis.in_parent.clauses import NAMED_AXES, SIZES, WORDED_AXES, Clause, clauses_true_of

_MOST_CASES = 5000
_MOST_CLAUSES = 3
_MOST_ROUNDS = 12
_PROBES_PER_CLAUSE = 8
_MORE_EXAMPLES, _LARGEST_VARIED = 6, 2**16
_FAR_POSITION = 20_000
_BY_CHANCE = 0.002
# Most faults cannot show in these, which is not worth saying.
_TRIVIAL: tuple[Callable[[Case], bool], ...] = (
    lambda case: not element_count(case),
    lambda case: case.rotary_dim == 2,
    lambda case: context_length(case) == 1 and case.source not in INDEXED_TABLES,
)

# Whether a case fails as the group does; None if it cannot be run.
Probe = Callable[[Case], bool | None]


def condition(
    failing: Sequence[Case], passing: Sequence[Case], example: Case, probe: Probe, shrunk: Sequence[Case] = ()
) -> str:
    """The words "only when ...", true of every failure and of few passes. Empty if nothing stands out.

    Each clause is put to the test: `example`, which fails, is changed so as to break it, and must then pass.
    `shrunk` are further failures that were made from it.
    """
    # Those made from one failure share its accidents, so they do not make a clause any likelier.
    drawn, failing = len(failing), [*shrunk, *failing, example]
    if not any(map(element_count, passing)) and all(map(element_count, failing)):
        return "in every case of this run"
    for trivial in _TRIVIAL:
        if not any(map(trivial, failing)):
            passing = [case for case in passing if not trivial(case)]
    if not passing:
        return "in nearly every case"
    nearly_all = len(passing) < len(failing) / 10
    passing, nearby = list(passing[:: 1 + len(passing) // _MOST_CASES]), list(_neighbours(example))
    # A clause must also hold up around failures that are unlike the example.
    others = [case for case in failing if element_count(case) <= _LARGEST_VARIED]
    farther = [list(_neighbours(case)) for case in others[:: 1 + len(others) // _MORE_EXAMPLES]]

    def tests_of(clause: Clause) -> list[Case]:
        breaking = [case for case in nearby if not clause.holds(case)][:_PROBES_PER_CLAUSE]
        for around in farther:
            breaking += [case for case in around if not clause.holds(case)][:2]
        # One that passes may only have moved a threshold, so it is tried further out too.
        further = filter(None, map(_further_out, breaking[:_PROBES_PER_CLAUSE]))
        return breaking + [case for case in further if not clause.holds(case)]

    def can_test(clause: Clause) -> bool:
        return any(probe(case) is not None for case in tests_of(clause))

    for _ in range(_MOST_ROUNDS):
        words, refuting = [], list[Case]()
        for clause in _chosen(failing, passing, drawn, can_test):
            refuting += filter(probe, tests_of(clause))
            refuting += _lower_threshold(clause, failing, probe)
            words.append(clause.words)
        if not refuting:
            if words:
                return f"only when {' and '.join(words)}"
            return "in nearly every case" if nearly_all else ""
        failing += refuting
    return ""


def _further_out(case: Case) -> Case | None:
    if case.source != "angles" or not case.max_position:
        return None
    return vary(case, max_position=min(max(8 * case.max_position, _FAR_POSITION), 2**31 - 1))


def _chosen(
    failing: Sequence[Case], passing: Sequence[Case], drawn: int, can_test: Callable[[Clause], bool]
) -> Iterator[Clause]:
    """A clause that `drawn` failures could share by accident is taken only if it can be put to the test."""
    clauses = clauses_true_of(failing)
    for _ in range(_MOST_CLAUSES):
        # The first of equals wins, and the plainest clauses come first.
        ranked = sorted(((list(filter(c.holds, passing)), c) for c in clauses), key=lambda x: len(x[0]))
        for kept, clause in ranked:
            ruled_out = len(passing) - len(kept)
            if ruled_out < 0.4 * len(passing) or ruled_out < len(failing) / 20:
                return
            share = (len(kept) + len(failing)) / (len(passing) + len(failing))
            if share**drawn <= _BY_CHANCE or can_test(clause):
                yield clause
                passing = kept
                break


def _lower_threshold(clause: Clause, failing: Sequence[Case], probe: Probe) -> list[Case]:
    """For "N or more": a failing case below N, as far below as bisection finds one."""
    if clause.amount is None:
        return []
    case = min(failing, key=clause.amount)
    axis = clause.axis or ("max_position" if case.max_position else "seq")
    step = 2 if axis.endswith("_dim") else 1
    low, high, found = 0, getattr(case, axis), list[Case]()
    # Faults of width come and go with the size, but first show just past a power of two.
    for edge in (2**power + step for power in range(4, high.bit_length()) if 2**power + step < high):
        if (other := vary(case, **{axis: edge})) and not clause.holds(other) and probe(other):
            return [other]
    middle = high - step
    while low < middle:
        other = vary(case, **{axis: middle})
        if other and clause.holds(other):
            high = middle
        elif other and probe(other):
            high, found = middle, [other]
        else:
            low = middle
        middle = (low + high) // (2 * step) * step
    return found


def _neighbours(case: Case) -> Iterator[Case]:
    """Cases that differ in one respect, or in how the same size is shared out."""
    changes: list[dict[str, object]] = [
        {axis: value} for axis in (*NAMED_AXES, "inplace", "conjugate", "backward") for value in CHOICES[axis]
    ]
    changes += [{"pairing": pairing, "output_pairing": pairing} for pairing in CHOICES["pairing"]]
    changes += [{"sections": "none"}, {"base": 10000.0}, {"spare_rows": 0}, {"spare_rows": 3}]
    changes += [{name: axis.default} for name, axis in WORDED_AXES.items()]
    changes += [{"rotary_start": 0}, {"head_dim": case.rotary_dim, "rotary_start": 0}]
    changes += [{"head_dim": case.head_dim + 8, "rotary_dim": case.rotary_dim}]
    given = json.loads(case.scaling_parameters or "{}")
    others = [{key: value for key, value in given.items() if key != dropped} for dropped in given]
    if case.scaling in ("yarn", "longrope"):
        others.append(given | {"attention_factor": 1.0})  # the same frequencies, with no magnitude
    changes[:0] = ({"scaling_parameters": axis_value("scaling_parameters", other)} for other in others)
    for one, other in (("heads", "seq"), ("batch", "seq"), ("batch", "heads")):
        changes.append({one: getattr(case, other), other: getattr(case, one)})
    for axis in (*SIZES, "max_position"):
        size, step = getattr(case, axis), 2 if axis.endswith("_dim") else 1
        sizes = (size + step, size - step, 2 * size, size + 2 * step, size + 4 * step, step, 4 * step)
        changes += [{axis: n} for n in sizes if step <= n < 2**31]
    varied = dict.fromkeys(vary(case, **change) for change in changes)
    return (other for other in varied if other and not is_sparse(other))
