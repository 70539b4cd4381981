"""A kernel that raises, or returns something of the wrong form: what about the case does it stumble on?"""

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
    for axis in ("batch", "seq", "heads"):
        vast = getattr(case, axis) > _GRID_AXIS_LIMIT
        if kind == Symptom.LAUNCH_REFUSED and vast and passes_with(**{axis: 2}):
            return found.qualified(axis, f"its launch fails when {axis} is this large: ", cause="unwritten")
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
    for remedy in remedies:
        if passes_with(**remedy.changes):
            return found.qualified(remedy.key, f"{remedy.words}, ", cause=remedy.cause)
    square = {"heads": case.seq, "k_heads": case.seq if case.k_heads else 0}
    if case.heads > 1 and case.seq > 1 and runs_with(**square) and not passes_with(**square):
        return found.qualified(
            "swapped", "it takes the heads for the tokens: unless they are as many, ", cause="layout"
        )
    return found
