"""A wrong output, with right caches: is it the hidden q, the keys' rotation, or the attention itself?"""

from dataclasses import replace

from rope_bench._operands.memory import Guarding
from rope_bench._stages.append.probes import other_query_positions
from rope_bench._stages.attention.oracle import Attention
from rope_bench._stages.attention.probes.guesses import other_attention, still_pairs
from rope_bench._stages.attention.probes.hidden import in_the_hidden_q
from rope_bench._stages.explanation import Explanation, probe
from rope_bench._stages.observation import Observation, Probes
from rope_bench._stages.stage import Stage
from rope_reference._bound import FORMATS


def _explain(stage: Stage, seen: Observation) -> Explanation | None:
    if not isinstance(stage, Attention) or stage not in seen.result.path:
        return None
    return (
        _missing_values(seen)
        or _looser_contract(seen)
        or other_query_positions(stage.append, seen)
        or other_attention(stage, seen)
        or _overflow(seen)
        or still_pairs(stage, seen)
        or in_the_hidden_q(stage, seen)
        or _fewer_bits(seen)
        or seen.located(
            "attention", "wrong", "it is wrong in {where}, and no wrong rotation of q explains it"
        )
    )


PROBES = Probes(_explain)


@probe
def _missing_values(seen: Observation) -> Explanation | None:
    if not (missing := ~seen.got.isfinite()).any():
        return None
    if seen.rerun and seen.run(Guarding(zero_poison=True))[missing].isfinite().all():
        return seen.located("unwritten", "never-written", "it never writes {where}")
    if seen.rerun and seen.run(Guarding(zero_canaries=True))[missing].isfinite().all():
        sentence = "it computes {where} from memory outside the tensors that it was given"
        return seen.located("out-of-bounds", "reads-outside", sentence)
    return None


def _overflow(seen: Observation) -> Explanation | None:
    if seen.got.isfinite().all():
        return None
    why = ", where the scores are large" if seen.case.history == "large" else ""
    return Explanation("attention", "overflow", f"its output has NaN or infinity{why}")


def _looser_contract(seen: Observation) -> Explanation | None:
    if not seen.meets:
        return None
    term = "angles" if seen.meets.angles != seen.contract.angles else "arithmetic"
    sentence = f'its output is less exact than declared; here it meets {term}="{getattr(seen.meets, term)}"'
    return Explanation("angle-precision" if term == "angles" else "arithmetic-precision", "looser", sentence)


@probe
def _fewer_bits(seen: Observation) -> Explanation | None:
    own = seen.case.dtype
    for dtype in ("float32", "float16", "bfloat16"):
        narrower = replace(seen.contract, working_dtype=dtype)
        if (
            FORMATS[dtype].precision < FORMATS[own].precision
            and (seen.compared_under(narrower).ratio <= 1).all()
        ):
            hint = ", as with TF32" if (own, dtype) == ("float32", "float16") else ""
            sentence = f"{own} tensors get about the accuracy of {dtype}{hint}"
            return Explanation("arithmetic-precision", f"works-in-{dtype}", sentence)
    return None
