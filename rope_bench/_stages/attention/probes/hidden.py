"""What is wrong with the q that would give the kernel's output."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from rope_bench._operands.operand import Piece
from rope_bench._stages.attention.oracle import Attention
from rope_bench._stages.attention.probes.guesses import WrongRow
from rope_bench._stages.attention.probes.recovery import Recovered, recovered_q
from rope_bench._stages.explanation import Explanation, numbered, probe
from rope_bench._stages.judge import worst_of
from rope_bench._stages.observation import Observation
from rope_bench._stages.operation import Operation
from rope_bench._stages.probing import explain_values
from rope_bench._stages.stage import Bounded, Evidence, Stage

# Any recovered q has some such fault, so these say nothing of how it was made.
_VAGUE = ("unknown", "loses-bits", "works-in", "factors-in", "rest-", "zeros")


@probe
def in_the_hidden_q(stage: Attention, seen: Observation) -> Explanation | None:
    row = WrongRow(stage, seen)
    if not (recovered := recovered_q(row)):
        return None
    if scaled := _other_scale(row, recovered):
        return scaled
    if not (found := _as_if_returned(row, recovered)):
        return None
    has_other_span = found.cause == "span" and _keeps_lengths(row, recovered)
    if found.key.startswith(_VAGUE) and not has_other_span:
        found = _other_angles(row, recovered)
    return found and found.qualified("hidden", before="judging by the output, ")


def _other_scale(row: WrongRow, recovered: Recovered) -> Explanation | None:
    """A q that is a multiple of the right one means scores that are that multiple."""
    (q, noise), right = recovered, row.right.q
    gain = float((q * right).sum() / right.square().sum())
    is_multiple = ((q - gain * right).abs() <= 2 * noise).all() and abs(gain - 1) > float(noise.mean())
    if not is_multiple:
        return None
    # A scaling's magnitude that is left out of q, or of q and k, or applied twice, is the rotation's fault.
    magnitude = row.stage.rotation.magnitude
    if any(abs(gain * magnitude**power - 1) <= abs(gain - 1) / 10 for power in (1, 2, -1)):
        return None
    return Explanation("attention", "other-scale", f"the scores are {gain:.4g} times the right ones")


def _keeps_lengths(row: WrongRow, recovered: Recovered) -> bool:
    """Whatever keeps the length of each head is some rotation."""
    change = recovered.q.norm(dim=-1) - row.right.q.norm(dim=-1)
    return bool((change.abs() <= recovered.noise.norm(dim=-1) / 4).all())


def _other_angles(row: WrongRow, recovered: Recovered) -> Explanation | None:
    """Pairs that are clearly wrong in every head, in a way that only a rotation would be."""

    def as_pairs(x: torch.Tensor) -> torch.Tensor:
        first, second = row.stage.rotation.writes
        return torch.complex(x[..., first], x[..., second])

    got, right, noise = as_pairs(recovered.q), as_pairs(row.right.q), as_pairs(recovered.noise).abs()
    miss = (got - right).abs()  # [tokens, heads, pairs]
    mean_miss = miss.mean((0, 1))
    wrong = (miss > (4 * noise).clamp(min=float(mean_miss.amax()) / 2)).any(0)
    in_all_heads, in_some_head = wrong.all(0), wrong.any(0)
    if row.of_keys:
        # Wrong keys change the lengths too. But no fault of attention tells a fast pair from a slow one.
        spares_some_pairs = mean_miss.amin() < mean_miss.amax() / 8
        is_rotation = spares_some_pairs and 2 * in_all_heads.sum() >= in_some_head.sum()
    else:
        is_rotation = ((got.abs() - right.abs()).abs() <= 2 * noise).all()
    if not (is_rotation and in_all_heads.any()):
        return None
    pairs = numbered("pair", in_all_heads.nonzero()[:, 0].tolist())
    sentence = f"angles are wrong, most of all in {pairs} of {'q or the keys' if row.of_keys else 'q'}"
    return Explanation("position" if in_all_heads[0] else "frequency", "other-angles", sentence)


def _as_if_returned(row: WrongRow, recovered: Recovered) -> Explanation | None:
    """What the probes of the earlier stages say of a kernel that returns this q."""
    operation = _WithoutAttention(row, recovered)
    output = recovered.q[None].to(row.output.dtype)
    evidence = row.seen.evidence._replace(outputs=lambda piece: output)
    compared = operation.results["q"].compare(row.piece, evidence)
    if not (compared.ratio > 1).any():
        return None
    return explain_values(Observation(operation, evidence, worst_of(row.piece, compared), ("q",)))


class _WithoutAttention(Operation):
    """The row's operation up to the rotated q, of which only the row's own piece is known."""

    def __init__(self, row: WrongRow, recovered: Recovered) -> None:
        vars(self).update(vars(row.seen.operation))
        blur = _Blur(self.case, row.stage.append.oracle, self.draw)
        blur.noise = recovered.noise[None]
        path = (*row.seen.result.path[:-1], blur)
        result = replace(row.seen.result, path=path, label="q", shape=tuple(blur.noise.shape))
        self.stages = [*self.stages[:-1], blur]
        self.results = self.results | {"q": result}
        self._known = row.piece

    def pieces(self, name: str, room: int | None = None) -> Iterator[Piece]:
        yield self._known


class _Blur(Stage):
    """It takes attention's place, and leaves q as uncertain as it is known."""

    name = "attention"
    casts = True
    noise: torch.Tensor

    def step(self, piece: Piece, given: Bounded, evidence: Evidence) -> Bounded:
        return Bounded(given.value, self.noise if given.error is None else given.error + self.noise)
