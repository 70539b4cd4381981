"""Finding the cause of one failure, in the worker that holds the kernel."""

from functools import lru_cache
from typing import Any

import torch

from rope_bench._cases.case import Case, element_count, is_partial
from rope_bench._cases.resolve import vary
from rope_bench._checks.subject import Subject
from rope_bench._checks.trial import Trial, run_trial
from rope_bench._diagnosis.explanation import Explanation
from rope_bench._diagnosis.observation import Observation
from rope_bench._diagnosis.simplify import reduced
from rope_bench._diagnosis.values import explain_values
from rope_bench._errors import Unsupported

_REMEMBERED = 4096
_FLAKY = "it gives different results when the same call is repeated"


class Investigator:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._scope = subject, subject.scope
        self.trial = lru_cache(_REMEMBERED)(self._trial)
        self.explain = lru_cache(_REMEMBERED)(self._explain)

    def _trial(self, case: Case) -> Trial | None:
        try:
            return run_trial(self._subject, case) if self._scope.supports(case) else None
        except (Unsupported, torch.OutOfMemoryError):
            return None

    def reduce(self, case: Case) -> Case:
        original = self.trial(case)

        def fails(candidate: Case) -> bool:
            if element_count(candidate) > max(element_count(case), 2**16):
                return False
            trial = self.trial(candidate)
            # Extra rounding elsewhere is not the fault that a gross failure has.
            return bool(trial and trial.symptoms and (not trial.meets or (original and original.meets)))

        return reduced(case, self._scope.supports, fails)

    def _explain(self, case: Case) -> Explanation | None:
        """None if the case does not fail."""
        if not (trial := self.trial(case)) or not (symptoms := trial.symptoms):
            return None

        def passes_with(**changes: Any) -> bool:
            other = vary(case, **changes)
            return bool(other and other != case and (found := self.trial(other)) and not found.symptoms)

        if case.context == "busy-stream" and passes_with(context="plain"):
            return Explanation(
                "state", "it does not run on torch's current stream, so it reads its inputs too early"
            )
        if "overwritten" in symptoms:
            return Explanation("state", f"{symptoms['overwritten']}: the output buffer is reused")
        if "flaky" in symptoms:
            return self._flaky(case, passes_with(inplace=False))
        if "no-gradient" in symptoms:
            return Explanation("unwritten", symptoms["no-gradient"])
        guards_only = set(symptoms) <= {"guard", "modified"} or "32-bit" in symptoms.get("guard", "")
        if not guards_only and not trial.meets and passes_with(layout="contiguous"):
            return _layout(case, symptoms)
        if "guard" in symptoms:
            return Explanation("out-of-bounds", f"it {symptoms['guard']}")
        if "modified" in symptoms:
            return Explanation("input-modified", f"it {symptoms['modified']}")
        if "not-in-place" in symptoms:
            return Explanation("unwritten", f"in place, it {symptoms['not-in-place']}")
        if trial.errors and trial.errors.worst:
            seen = Observation(self._subject, case, trial.errors.worst)
            if case.calls != "once" and not seen.wrong.any():
                return Explanation("state", "its result depends on the calls that came before")
            if not seen.wrong.any() or not torch.allclose(seen.run(), seen.output, 0, 0, equal_nan=True):
                return self._flaky(case, passes_with(inplace=False))
            found = explain_values(seen, trial.meets, passes_with)
            if case.context != "plain" and passes_with(context="plain"):
                cause = "angle-precision" if case.source == "angles" else "arithmetic-precision"
                return Explanation(
                    cause, f"{case.context} lowers the precision of a matrix product: {found.sentence}"
                )
            return found
        ((kind, text),) = symptoms.items()
        sentence = f"it raises {text}" if kind == "raised" else f"it {text}"
        if kind == "dtype":
            return Explanation("arithmetic-precision", sentence)
        if is_partial(case) and passes_with(head_dim=case.rotary_dim, rotary_start=0):
            return Explanation("span", f"when only part of the head rotates, {sentence}")
        if kind == "raised" and case.positions == "negative" and passes_with(positions="scattered"):
            return Explanation("position", f"on negative positions {sentence}")
        if kind == "raised" and passes_with(sections="none"):
            return Explanation("axis", f"with several position axes {sentence}")
        return Explanation("layout" if kind == "shape" else "unknown", sentence)

    @staticmethod
    def _flaky(case: Case, passes_out_of_place: bool) -> Explanation:
        if passes_out_of_place:
            return Explanation("aliasing", f"in place, {_FLAKY}: a store races with its partner's load")
        return Explanation("state", f"{_FLAKY}: a race, or state kept between calls")


def _layout(case: Case, symptoms: dict[str, str]) -> Explanation:
    assumption = {
        "heads-first": "heads come before tokens in memory",
        "packed-qkv": "the tensor is a slice of a packed QKV buffer",
        "padded": "rows are padded",
        "strided": "the channel stride is 2",
        "misaligned": "the data does not start on a 16-byte boundary",
        "expanded": "a stride is 0",
    }.get(case.layout, "offsets pass 2^31")
    if case.out_layout != "same":
        assumption = "the output's strides differ from the input's"
    if "raised" in symptoms:
        return Explanation("layout", f"when {assumption} it raises {symptoms['raised']}")
    if "not-in-place" in symptoms:
        return Explanation("layout", f"when {assumption} it rotates a copy, and the input stays as it was")
    advice = (
        "compute them in 64 bits" if case.layout.startswith("sparse") else "it ignores a stride or the offset"
    )
    return Explanation("layout", f"it is right on contiguous tensors, but wrong when {assumption}: {advice}")
