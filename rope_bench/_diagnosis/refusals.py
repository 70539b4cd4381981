"""A kernel that raises, or returns something of the wrong form: what about the case does it stumble on?"""

from collections.abc import Callable

from rope_bench._cases.case import Case
from rope_bench._results.records import EXCEPTIONS, Cause, Symptom
from rope_bench._stages.explanation import Explanation, PassesWith

_GRID_AXIS_LIMIT = 65_535


def explain_refusal(
    case: Case, kind: Symptom, text: str, passes_with: PassesWith, runs_with: Callable[..., bool]
) -> Explanation:
    sentence = f"it raises {text}" if kind in EXCEPTIONS else f"it {text}"
    if kind == Symptom.DTYPE:
        return Explanation("arithmetic-precision", sentence)
    if kind in (Symptom.NO_GRADIENT, Symptom.NOTHING):
        return Explanation("unwritten", text if kind == Symptom.NO_GRADIENT else sentence)
    for axis in ("batch", "seq", "heads"):
        if (
            getattr(case, axis) > _GRID_AXIS_LIMIT
            and kind == Symptom.LAUNCH_REFUSED
            and passes_with(**{axis: 2})
        ):
            return Explanation("unwritten", f"its launch fails when {axis} is this large: {sentence}")
    remedies: list[tuple[Cause, str, dict[str, object]]] = [
        ("span", "when only part of the head rotates", {"head_dim": case.rotary_dim, "rotary_start": 0}),
        ("axis", "with several position axes", {"sections": "none"}),
        ("frequency", f"under {case.scaling} scaling", {"scaling": "none"}),
        ("pairing", "with adjacent pairs", {"pairing": "half", "output_pairing": "half"}),
        ("aliasing", "in place", {"inplace": False}),
        ("position", "at these positions", {"positions": "scattered", "max_position": 40}),
        ("position", "when the table has spare rows", {"spare_rows": 0}),
    ]
    for cause, words, changes in remedies:
        if passes_with(**changes):
            return Explanation(cause, f"{words}, {sentence}")
    if case.heads > 1 and case.seq > 1 and _swaps_heads_and_tokens(case, passes_with, runs_with):
        return Explanation(
            "layout", f"it takes the heads for the tokens: unless they are as many, {sentence}"
        )
    return Explanation("layout" if kind == Symptom.SHAPE else "unknown", sentence)


def _swaps_heads_and_tokens(case: Case, passes_with: PassesWith, runs_with: Callable[..., bool]) -> bool:
    square = {"heads": case.seq, "k_heads": case.seq if case.k_heads else 0}
    return runs_with(**square) and not passes_with(**square)
