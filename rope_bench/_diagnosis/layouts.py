"""A kernel that is right on contiguous tensors: which of their properties does it count on?"""

from collections.abc import Mapping

from rope_bench._cases.case import Case, is_sparse
from rope_bench._results.records import Symptom
from rope_bench._stages.explanation import Explanation, PassesWith

_TRAITS = {
    "heads-first": "heads come before tokens in memory",
    "packed-qkv": "the tensor is a slice of a packed QKV buffer",
    "padded": "rows are padded",
    "strided": "the channel stride is 2",
    "misaligned": "the data does not start on a 16-byte boundary",
    "expanded": "a stride is 0",
}


def explain_layout(
    case: Case, symptoms: Mapping[Symptom, str], untouched: bool, passes_with: PassesWith
) -> Explanation:
    trait = layout_trait(case)
    if Symptom.RAISED in symptoms:
        return Explanation("layout", f"when {trait}, it raises {symptoms[Symptom.RAISED]}")
    if Symptom.NOT_IN_PLACE in symptoms or (untouched and case.inplace):
        return Explanation("layout", f"when {trait}, it rotates a copy, and the input stays as it was")
    if is_sparse(case):
        advice = "compute them in 64 bits"
    elif case.out_layout != "same":
        advice = "it uses one tensor's strides for both"
    elif case.layout == "strided" and passes_with(layout="padded"):
        advice = "it takes that stride to be 1"
    elif case.layout == "misaligned":
        advice = "it counts on alignment, or drops the view's offset"
    else:
        advice = "it works a stride out from the shape, instead of reading it"
    return Explanation("layout", f"it is right on contiguous tensors, but wrong when {trait}: {advice}")


def layout_trait(case: Case) -> str:
    if case.out_layout != "same":
        return "the output's strides differ from the input's"
    return _TRAITS.get(case.layout, "offsets pass 2^31")
