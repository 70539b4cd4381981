"""What a kernel counts on, when it is right on plain tensors and wrong on others."""

from collections.abc import Mapping
from typing import NamedTuple

from rope_bench._cases.case import SPELLINGS, Case
from rope_bench._results.records import Cause, Symptom
from rope_bench._stages.explanation import Explanation, PassesWith

_TRAITS = {
    "heads-first": "heads come before tokens in memory",
    "seq-first": "tokens come before batch rows in memory",
    "seq-slice": "the tensor is a slice of longer sequences",
    "packed-qkv": "the tensor is a slice of a packed QKV buffer",
    "padded": "rows are padded",
    "strided": "the channel stride is 2",
    "misaligned": "the data does not start on a 16-byte boundary",
    "expanded": "a stride is 0",
    "q-dense": "q is contiguous and k is a slice of a packed QKV buffer",
    "k-dense": "k is contiguous and q is a slice of a packed QKV buffer",
    "q-heads-first": "k is contiguous and q has its heads before its tokens",
    "k-heads-first": "q is contiguous and k has its heads before its tokens",
}
_BROKEN_WHEN: dict[str, tuple[Cause, str]] = {
    "dense-tables": ("layout", "cos and sin are the two halves of one cache"),
    "dense-positions": (
        "layout",
        "the positions are sliced, transposed or expanded, or a cache's lengths or block table are sliced",
    ),
    "constant-tables": ("state", "cos and sin are rewritten in place between two calls"),
    "constant-weights": ("state", "weights or scales are rewritten between two calls, as by .data.copy_"),
    "constant-positions": ("state", "positions or slots change between two launches of one job"),
}
EARLIER_CALLS = {
    "longer": "a longer call",
    "other-base": "a call with another base",
    "other-positions": "a call with other positions",
    "shorter": "a shorter call",
    "other-dtype": "a call in another dtype",
    "other-width": "a call with another width",
    "other-request": "another request's prefill and decoding",
    "same-config": "another instance was built from the same config object",
    "inference": "a first call under torch.inference_mode",
    "decoding": "the earlier steps of a decoding loop",
}
_SPELLED = {
    "old": "rope_theta and rope_scaling at the top of the config",
    "mixed": "rope_theta at the top of the config, beside rope_parameters",
}


class Advice(NamedTuple):
    """A declaration under which a kernel would pass."""

    line: str  # for its source
    flag: str = ""  # the same for the command line, if it can be given there


def explain_layout(
    case: Case, symptoms: Mapping[Symptom, str], untouched: bool, passes_with: PassesWith
) -> Explanation:
    trait = layout_trait(case)
    if Symptom.RAISED in symptoms:
        sentence = f"when {trait}, it raises {symptoms[Symptom.RAISED]}"
        return Explanation("layout", "raises", sentence, Symptom.RAISED)
    if Symptom.NOT_IN_PLACE in symptoms or (untouched and case.inplace):
        return Explanation("layout", "untouched", f"when {trait}, it leaves its input as it was")
    sentence = f"it is right on contiguous tensors, but wrong when {trait}"
    if case.layout == "strided" and passes_with(layout="padded"):
        sentence += "; other strides do no harm"
    return Explanation("layout", "strides", sentence)


def explain_assumption(assumption: str) -> Explanation:
    cause, words = _BROKEN_WHEN[assumption]
    return Explanation(cause, assumption, f"it assumes {assumption}: it is wrong only when {words}")


def explain_history(case: Case, symptoms: Mapping[Symptom, str]) -> Explanation:
    """For a module that is right when the case's call is its first."""
    words = f"after {EARLIER_CALLS[case.calls]}"
    if case.calls in ("other-base", "other-width"):
        words = f"beside a second instance with another {case.calls.removeprefix('other-')}"
    key, sentence = f"after-{case.calls}", "its first call is right, but it"
    if Symptom.RAISED in symptoms:
        return Explanation(
            "state", key, f"{sentence} raises {words}: {symptoms[Symptom.RAISED]}", Symptom.RAISED
        )
    return Explanation("state", key, f"{sentence} is wrong {words}")


def with_its_occasion(found: Explanation, case: Case, passes_with: PassesWith) -> Explanation:
    """Says so, if it takes a cast or a certain spelling of the config to show the mistake."""
    if case.arguments == "cast" and passes_with(arguments="plain"):
        return found.qualified("cast", before=f"once the module is cast with .to({case.dtype}), ")
    if case.arguments == "default-dtype" and passes_with(arguments="plain"):
        return found.qualified(case.arguments, before=f"built while torch's default dtype is {case.dtype}, ")
    if case.arguments in SPELLINGS and passes_with(arguments="plain"):
        return found.qualified(case.arguments, before=f"with {_SPELLED[SPELLINGS[case.arguments]]}, ")
    if case.arguments == "plain" and found.cause != "state" and passes_with(arguments="old-config"):
        return found.qualified("new-config", after=f"; it is right with {_SPELLED['old']}")
    return found


def layout_trait(case: Case) -> str:
    if case.out_layout != "same":
        return "the output's strides differ from the input's"
    return _TRAITS.get(case.layout, "offsets pass 2^31")
