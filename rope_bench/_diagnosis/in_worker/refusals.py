"""A kernel that raises, or returns something of the wrong form: what about the case does it stumble on?"""

import math
from collections.abc import Callable

from rope_bench._cases.case import Case
from rope_bench._checks.trial import Trial
from rope_bench._results.records import EXCEPTIONS, Symptom
from rope_bench._stages.explanation import Explanation, PassesWith
from rope_bench._stages.observation import Remedy

_GRID_AXIS_LIMIT = 65_535
_CAUSES = {
    Symptom.DTYPE: "arithmetic-precision",
    Symptom.NOTHING: "unwritten",
    Symptom.NO_GRADIENT: "unwritten",
}


def explain_refusal(
    case: Case, trial: Trial, passes_with: PassesWith, runs_with: Callable[..., bool]
) -> Explanation:
    kind, text = next(iter(trial.symptoms.items()))
    sentence = (
        f"it raises {text}" if kind in EXCEPTIONS else text if kind == Symptom.NO_GRADIENT else f"it {text}"
    )
    found = Explanation(
        "layout" if kind == Symptom.SHAPE else "unknown", trial.raised or kind, sentence, kind
    )
    if kind in _CAUSES:
        return Explanation(_CAUSES[kind], kind, sentence, kind)
    vast = _needed_vast_axis(case, runs_with) if kind in EXCEPTIONS else None
    if vast and kind == Symptom.LAUNCH_REFUSED:
        return found.qualified(vast, f"its launch fails when {vast} is this large: ", cause="unwritten")
    remedies = [
        Remedy(
            "span", "when only part of the head rotates", {"head_dim": case.rotary_dim, "rotary_start": 0}
        ),
        Remedy("axis", "with several position axes", {"sections": "none"}),
        Remedy("frequency", f"under {case.scaling} scaling", {"scaling": "none"}),
        Remedy("pairing", "with adjacent pairs", {"pairing": "half", "output_pairing": "half"}),
        Remedy("aliasing", "in place", {"inplace": False}),
        Remedy("position", "at these positions", {"positions": "scattered", "max_position": 40}),
        Remedy("position", "when the table has spare rows", {"spare_rows": 0}),
    ]
    if remedy := next((remedy for remedy in remedies if passes_with(**remedy.changes)), None):
        found = found.qualified(remedy.key, f"{remedy.words}, ", cause=remedy.cause)
    elif kind in EXCEPTIONS and not vast and runs_with(spare_rows=case.spare_rows + case.seq + 8):
        # With longer tables it runs, and is wrong: its positions are too far.
        return found.qualified("past-the-tables", "it looks past the tables' last row: ", cause="position")
    if vast:
        return found.qualified(vast, f"when {vast} is this large, ", cause="" if remedy else "unwritten")
    square, oblong = (_resized(case, "heads", count) for count in (case.seq, case.seq + 1))
    if remedy or min(case.heads, case.seq) < 2:
        return found
    if runs_with(**square) and not passes_with(**square) and not runs_with(**oblong):
        swapped = "it takes the heads for the tokens: unless they are as many, "
        return found.qualified("swapped", swapped, cause="layout")
    return found


def _needed_vast_axis(case: Case, runs_with: Callable[..., bool]) -> str | None:
    """The longest axis of a vast case, if the kernel runs once that is short. It may still be wrong there."""
    sizes = {"batch": case.batch, "seq": case.seq, "heads": case.heads + case.k_heads}
    axis = max(sizes, key=sizes.__getitem__)
    vast = math.prod(sizes.values()) > _GRID_AXIS_LIMIT
    return axis if vast and all(runs_with(**_resized(case, axis, size)) for size in (2, 4)) else None


def _resized(case: Case, axis: str, size: int) -> dict[str, int]:
    return {"heads": size, "k_heads": size} if axis == "heads" and case.k_heads else {axis: size}
