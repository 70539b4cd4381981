"""A dump against one RoPE: the tightest contract that it meets, or its mistake; and what it cannot show."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rope_bench._cases import scaling
from rope_bench._cases.case import BY_LENGTH
from rope_bench._operands.operand import Piece
from rope_bench._recordings.dump import Dump
from rope_bench._results.records import Worst
from rope_bench._stages.explanation import Explanation, numbered
from rope_bench._stages.judge import Errors, judge, tightest_met
from rope_bench._stages.observation import Observation
from rope_bench._stages.operation import Operation
from rope_bench._stages.probing import explain_values
from rope_bench._stages.rotation.probes.frequencies import misreadings
from rope_bench._stages.rotation.probes.ladders import TOO_NOISY, Angles
from rope_bench._stages.rotation.probes.pairs import Pairs, Turns
from rope_bench._stages.stage import Comparison, Contract
from rope_reference._layer import Layer

TIGHTEST = Contract(arithmetic="wide", angles="exact", frequencies="scaled")
LOOSEST = Contract(arithmetic="native", angles="fast", frequencies="scaled")
_FIRST = Worst(tensor="q", index=(0, 0, 0, 0), got="", expected="", bound="")
_WRONG_TOKENS_KEPT = 8


def passes(excerpt: Dump, layer: Layer) -> bool:
    return not judge(excerpt.operation(layer), excerpt.evidence(LOOSEST)).worst


def turns_of(excerpt: Dump, layer: Layer, contract: Contract = LOOSEST) -> Turns:
    seen = Observation(excerpt.operation(layer), excerpt.evidence(contract), _FIRST, ())
    return Turns(Pairs(seen))


def _met(excerpt: Dump, layer: Layer, contract: Contract) -> Contract | None:
    """This contract or the next looser one."""
    operation, evidence = excerpt.operation(layer), excerpt.evidence(contract)
    return tightest_met(operation, evidence) if judge(operation, evidence).worst else contract


def judged(dump: Dump, layer: Layer) -> "Judgement":
    """Every element is judged. A sample picks the contract, so that this mostly takes one pass."""
    # The error of a fit would hide the rounding of 16-bit arithmetic.
    tightest = replace(TIGHTEST, arithmetic="native") if dump.angle_error else TIGHTEST
    contract = _met(dump.sample, layer, tightest) or LOOSEST
    while True:
        found = _judged_under(dump, layer, contract)
        if not found.errors.worst or contract == LOOSEST:
            return found
        looser = _met(found.excerpt, layer, contract)
        contract = looser if looser and looser != contract else LOOSEST


def _judged_under(dump: Dump, layer: Layer, contract: Contract) -> "Judgement":
    ratios = torch.zeros(dump.before.shape[:2], dtype=torch.float64)

    def watch(piece: Piece, found: Comparison) -> None:
        ratios[piece.index[:2]] = ratios[piece.index[:2]].maximum(found.ratio.amax((2, 3)))

    operation = dump.operation(layer)
    return Judgement(
        dump, layer, operation, contract, judge(operation, dump.evidence(contract), watch), ratios
    )


@dataclass(frozen=True, eq=False)
class Judgement:
    dump: Dump
    layer: Layer
    operation: Operation
    contract: Contract
    errors: Errors
    ratios: torch.Tensor  # [batch, seq]: each token's worst error ÷ bound

    @cached_property
    def wrong_tokens(self) -> torch.Tensor:
        """[count, 2]: batch row and token, the earliest token first."""
        return (self.ratios.T > 1).nonzero().flip(1)

    @cached_property
    def excerpt(self) -> Dump:
        if not (worst := self.errors.worst):
            return self.dump.sample
        some = self.wrong_tokens[:: -(-len(self.wrong_tokens) // _WRONG_TOKENS_KEPT)].tolist()
        return self.dump.around([(worst.index[0], worst.index[1]), *some], head=worst.index[2])

    @cached_property
    def angles(self) -> Angles:
        return turns_of(self.excerpt, self.layer, self.contract).angles

    def mistake(self) -> Explanation:
        operation, evidence = self.excerpt.operation(self.layer), self.excerpt.evidence(self.contract)
        at = judge(operation, evidence).clearest or _FIRST
        known: dict[str, Any] = {"excerpt": self.excerpt.numbers, "is_decoding": self.dump.is_decoding}
        return explain_values(Observation(operation, evidence, at, ("q",), **known))

    def why_unsettled(self) -> str:
        """For a pass that any RoPE might have had."""
        nearest = int(self.dump.positions.abs().amax(0).min())
        if nearest >= (blind := self.operation.rotation.blind_from(self.contract)):
            return f"from position {blind:,.0f} on, float32 angles hide any mistake; dump nearer tokens"
        if self._shown.any():
            return ""
        if not self.dump.positions.any():
            return "every token is at position 0, where no RoPE turns; dump later tokens, or give --positions"
        return "its values are zero, not finite or turn too little; dump real activations at later positions"

    @cached_property
    def _shown(self) -> NDArray[np.bool]:
        """The pairs that would have failed if they had stood still."""
        shown: NDArray[np.bool] = self.angles.doubts() < self.operation.rotation.inv_freq
        return shown

    def slow_pairs(self) -> Iterator[str]:
        rotation, angles = self.operation.rotation, self.angles
        noise = angles.noise.min(0)
        dead = (noise > TOO_NOISY) & (np.abs(angles.position * rotation.inv_freq).min(0) < 2**16)
        if dead.any():
            pairs = numbered("pair", np.flatnonzero(dead).tolist())
            yield f"The input is zero in {pairs}, so nothing was judged there."
        if (slow := ~self._shown & ~dead & (rotation.inv_freq > 0)).any():
            pairs = numbered("pair", np.flatnonzero(slow).tolist()).capitalize()
            needed = float(f"{1.1 * (noise[slow] / rotation.inv_freq[slow]).max():.2g}")
            wider = ", or a run in float32," if self.dump.dtype.itemsize == 2 else ""
            advice = f"Tokens past position {needed:,.0f}{wider} would show them."
            yield f"{pairs} turned too little to be judged. {advice}"

    def unjudged(self) -> Iterator[str]:
        """What a pass leaves open."""
        rotation, angles, case = self.operation.rotation, self.angles, self.operation.case
        yield from self.slow_pairs()
        unscaled = (scaling.frequencies(other) for other, key, _ in misreadings(case) if key == "unscaled")
        if case.scaling in BY_LENGTH and self.dump.length <= (threshold := _threshold(self.layer)):
            yield f"The {case.scaling} scaling changes past {threshold:,} tokens, so dump later ones too."
        elif any(magnitude == rotation.magnitude and angles.fit(omega) for omega, magnitude in unscaled):
            yield f"The {case.scaling} scaling does not show yet, so it could be missing."
        if len(self.layer.sections) > 1 and (rotation.positions == rotation.positions[0]).all():
            yield "The position axes agree, so the sections were not judged. Dump an image's tokens."
        if self.dump.positions.abs().max() >= (blind := rotation.blind_from(self.contract)):
            yield f"From position {blind:,.0f} on, float32 angles could hide an offset of one."


def _threshold(layer: Layer) -> int:
    return int(layer.rope_parameters.get("original_max_position_embeddings", layer.max_position_embeddings))
