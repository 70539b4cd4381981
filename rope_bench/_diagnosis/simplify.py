"""Simpler cases that still fail: one that is easy to measure, and one that is easy to read."""

from collections.abc import Callable, Iterable, Sequence

from rope_bench._cases.case import AXES, COUNTED, MIXED_LAYOUTS, Case, element_count, stages_of
from rope_bench._cases.resolve import vary
from rope_bench._stages.spec import Changes
from rope_bench._stages.specs import OPTIONAL

Test = Callable[[Case], bool]
_Step = Callable[[Case], list[Changes]]
_STAGES_OFF = {spec.name: "none" for spec in OPTIONAL}
_PLAINEST_STAGES = {
    name: axis.default if axis.plainest is None else axis.plainest
    for name, axis in AXES.items()
    if axis.stage and name != axis.stage
}
_LARGEST_WIDENED = 2**19  # elements
_POSITION_LADDER = (40, 300, 1500, 5000, 70_000, 2**20 + 1, 2**24 + 5)


def _to(*options: Changes) -> _Step:
    return lambda _: list(options)


def _width(case: Case) -> list[Changes]:
    whole = {"head_dim": 32, "rotary_dim": 32, "rotary_start": 0}
    starts = (0, 8, 16) if case.rotary_start else (0,)
    parts = [whole | {"rotary_dim": 16, "rotary_start": start} for start in starts if case.partial]
    same_span = {"head_dim": case.rotary_dim, "rotary_start": 0}
    return [whole, *parts, whole | {"head_dim": 64, "rotary_dim": 64}, same_span, {"rotary_start": 0}]


def _positions(case: Case) -> list[Changes]:
    reach = [largest for largest in _POSITION_LADDER if largest <= max(case.max_position, 40)]
    kinds = dict.fromkeys(("scattered", "shared", case.positions))
    return [{"positions": kind, "max_position": largest} for kind in kinds for largest in reach]


# Each step lists its options, the plainest first. Sizes are not minimal: a measurement needs several tokens.
_STEPS: tuple[_Step, ...] = (
    *(_to({stage: off}) for stage, off in _STAGES_OFF.items()),
    _to({"data": "normal", "calls": "once"}, {"data": "normal"}, {"calls": "once"}),
    _to({"context": "plain"}, {"context": "no-grad"}),
    _to({"arguments": "plain"}),
    _to({"threads": 0}),
    *(_to({name: value}) for name, value in reversed(_PLAINEST_STAGES.items())),
    _to({"position_dtype": "int64"}),
    _to({"dtype": "float32"}),
    _to({"layout": "contiguous"}, {"layout": "padded", "out_layout": "same"}, {"out_layout": "same"}),
    lambda case: [{"layout": layout} for layout in MIXED_LAYOUTS.get(case.layout, ())],
    _to({"inplace": False}),
    _to({"backward": False}, {"backward": False, "inplace": True}),
    _to({"conjugate": False}),
    _to({"pairing": "half", "output_pairing": "half"}, {"output_pairing": "same"}),
    _to({"scaling": "none", "base": 10000.0}, {"scaling": "none"}, {"base": 10000.0}),
    _to({"sections": "none"}),
    _to(*({"source": source} for source in ("position-table", "batch-table", "table"))),
    _to({"spare_rows": 8}),
    _to({"batch": 2}),
    _to({"seq": 7}, {"seq": 300}),
    lambda case: [{"heads": 4, "k_heads": 2 if case.k_heads else 0}, {"heads": 4}],
    _width,
    _positions,
)


def _apply(case: Case, steps: Iterable[_Step], acceptable: Test) -> Case:
    for step in steps:
        for changes in step(case):
            if (candidate := vary(case, **changes)) == case:
                break
            if candidate and acceptable(candidate):
                case = candidate
                break
    return case


def same_frequencies(case: Case, other: Case) -> bool:
    axes = ("base", "scaling", "scaling_parameters", "rotary_dim")
    return all(getattr(case, axis) == getattr(other, axis) for axis in axes)


def farther(case: Case) -> list[Case]:
    """With positions at which an error in the angle stands out from the rounding of a result."""
    axis = "seq" if case.positions in COUNTED else "max_position"
    others = (vary(case, **{axis: far}) for far in _POSITION_LADDER[:3] if far > getattr(case, axis))
    return list(filter(None, others))


def widened(case: Case) -> Case | None:
    """With three more pairs, and with fewer tokens if it would be too large to search."""
    axis = "seq" if case.seq >= case.batch else "batch"
    length = max(1, getattr(case, axis) // (element_count(case) // _LARGEST_WIDENED + 1))
    return vary(case, head_dim=case.head_dim + 6, rotary_dim=case.rotary_dim + 6, **{axis: length})


def without_optional_stages(case: Case, variants: Iterable[str]) -> list[Case]:
    """For a function whose stages have defaults: the plain rotation, under each way of calling it."""
    if len(stages_of(case)) == 1:
        return []
    return list(filter(None, (vary(case, omitted=omitted, **_STAGES_OFF) for omitted in variants)))


def plainest(case: Case, supported: Test) -> Case:
    return _apply(case, _STEPS, supported)


def reduced(case: Case, supported: Test, fails: Test) -> Case:
    """The plainest case that still fails. What is left of the original is what the fault needs.

    Many failures reduce through the same few cases, so `fails` should remember its answers.
    """
    for kept in (None, *_STEPS):
        if fails(start := _apply(case, (step for step in _STEPS if step is not kept), supported)):
            case = start
            break
    return _apply(case, _STEPS, lambda candidate: supported(candidate) and fails(candidate))


def shrunk(case: Case, holds: Test) -> Case:
    """The case with each size made as small as it can be while `holds` does."""
    case = _first(case, holds, [{"spare_rows": 0}])
    for axis, smallest in (("batch", 1), ("k_heads", 0), ("heads", 1), ("seq", 1)):
        size = getattr(case, axis)
        case = _first(case, holds, [{axis: n} for n in range(smallest, min(size, 6))])
        low = 5
        while (size := getattr(case, axis)) - low > max(1, size // 2**14):
            middle = (size + low) // 2
            case = _first(case, holds, [{axis: middle}])
            low = low if getattr(case, axis) == middle else middle
    scales = [
        scale for scale in (4, 2) if case.rotary_dim % (2 * scale) == 0 and case.rotary_dim >= 8 * scale
    ]
    widths = ("head_dim", "rotary_dim", "rotary_start")
    return _first(case, holds, [{axis: getattr(case, axis) // scale for axis in widths} for scale in scales])


def _first(case: Case, holds: Test, options: Sequence[Changes]) -> Case:
    candidates = (vary(case, **changes) for changes in options)
    return next((c for c in candidates if c and c != case and holds(c)), case)
