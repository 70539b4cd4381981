"""The q that would give the kernel's output, handed to the probes of the stages that made it."""

import copy
from dataclasses import replace

import torch

from rope_bench._operands.operand import Piece
from rope_bench._stages.attention.oracle import Attention, by_key_head, by_token
from rope_bench._stages.attention.probes.guesses import WrongRow
from rope_bench._stages.attention.spec import showing_length
from rope_bench._stages.explanation import Explanation, numbered, probe
from rope_bench._stages.judge import worst_of
from rope_bench._stages.observation import Observation
from rope_bench._stages.probing import explain_values
from rope_bench._stages.stage import Bounded, Evidence, Stage, rounded_once
from rope_reference._attention import softmax

_FIRST_STEPS, _MOST_STEPS = 24, 12
_LEAST, _FLOOR = 1e-3, 0.1  # of an element of the output, whose usual size is 1
_MOST_PRODUCTS = 2**31  # in one step
_USUAL_SHARE = 1 / 3  # of a bound: what rounding errors come to, as they do not all go one way
# Any q has some such fault, so these say nothing of how it was made.
_VAGUE = ("unknown", "loses-bits", "works-in", "factors-in", "rest-", "zeros")


class _Blur(Stage):
    """It takes attention's place, and leaves q as uncertain as it is known."""

    name = "attention"
    casts = True
    noise: torch.Tensor

    def step(self, piece: Piece, given: Bounded, evidence: Evidence) -> Bounded:
        return Bounded(given.value, self.noise if given.error is None else given.error + self.noise)


@probe
def in_the_hidden_q(stage: Attention, seen: Observation) -> Explanation | None:
    case, row = seen.case, WrongRow(stage, seen)
    shows = case.history == "pairs" and not case.v_dim and row.start >= showing_length(case.head_dim)
    products = row.right.q.numel() * case.head_dim * (len(row.places) + case.head_dim)
    if not shows or products > _MOST_PRODUCTS or not (recovered := _recovered(row)):
        return None
    (q, noise), due = recovered, row.right.q
    gain = float((q * due).sum() / due.square().sum())
    if ((q - gain * due).abs() <= 2 * noise).all() and abs(gain - 1) > float(noise.mean()):
        magnitude = stage.rotation.magnitude
        if min(abs(gain * magnitude**power - 1) for power in (1, 2, -1)) > abs(gain - 1) / 10:
            return Explanation("attention", "other-scale", f"the scores are {gain:.4g} times the right ones")
    if not (found := _explained(row, q, noise)):
        return None
    # Whatever keeps the length of each head is some rotation.
    turns = ((q.norm(dim=-1) - due.norm(dim=-1)).abs() <= noise.norm(dim=-1) / 4).all()
    if found.key.startswith(_VAGUE) and not (turns and found.cause == "span"):
        found = _other_angles(row, q, noise)
    return found and found.qualified("hidden", before="judging by the output, ")


def _other_angles(row: WrongRow, q: torch.Tensor, noise: torch.Tensor) -> Explanation | None:
    """Pairs that are clearly wrong in every head, in a way that only a rotation would be."""
    got, due, blur = (
        torch.complex(*(x[..., part] for part in row.stage.rotation.writes)) for x in (q, row.right.q, noise)
    )
    size = (miss := (got - due).abs()).mean((0, 1))
    by_head = (miss > (4 * blur.abs()).clamp(min=float(size.amax()) / 2)).any(0)
    off = by_head.all(0)
    if row.of_keys:
        # Wrong keys change the lengths too. But no fault of attention tells a fast pair from a slow one.
        turns = size.amin() < size.amax() / 8 and 2 * off.sum() >= by_head.any(0).sum()
    else:
        turns = ((got.abs() - due.abs()).abs() <= 2 * blur.abs()).all()
    if not (turns and off.any()):
        return None
    pairs = numbered("pair", off.nonzero()[:, 0].tolist())
    sentence = f"angles are wrong, most of all in {pairs} of {'q or the keys' if row.of_keys else 'q'}"
    return Explanation("position" if off[0] else "frequency", "other-angles", sentence)


def _recovered(row: WrongRow) -> tuple[torch.Tensor, torch.Tensor] | None:
    """By Newton's method, with how far off each channel may be. None if no q gives that output."""
    right, (tokens, heads), key_heads = row.right, row.output.shape[:2], row.case.k_heads
    found = rounded_once(Bounded(*row.stage.attended(right, row.seen.contract)), row.output)
    q, got, due, allowed = (by_key_head(x, key_heads) for x in (right.q, *found[:3]))
    keys, values = right.keys.transpose(0, 1) * right.scale, right.values.transpose(0, 1)
    seen = right.seen.repeat_interleave(heads // key_heads, 0)
    # The history's part of an output channel is nearly an exponential of q's channel: a first guess.
    shown = values * (row.places < row.stage.append.lengths[row.index])[:, None]
    slope = (keys * shown).sum(1, keepdim=True) / shown.sum(1, keepdim=True)
    for _ in range(_FIRST_STEPS):
        weights = softmax(torch, q @ keys.mT, seen)
        wanted = (got - weights @ (values - shown)).clamp(min=_LEAST)
        q = q + (wanted / (weights @ shown)).log() / slope
    for _ in range(_MOST_STEPS):
        weights = softmax(torch, q @ keys.mT, seen)
        output = weights @ values
        centred = values[:, None] - output[:, :, None]
        inverse, singular = torch.linalg.inv_ex((weights[..., None] * centred).mT @ keys[:, None])
        if singular.any():
            return None
        # The bound is nearly a share of each element, above a floor that the new tokens set.
        own = allowed * ((output.abs() + _FLOOR) / (due.abs() + _FLOOR))
        if ((got - output).abs() <= own / 16).all():
            noise = _USUAL_SHARE * (inverse.square() @ own.square()[..., None])[..., 0].sqrt()
            return by_token(q, tokens), by_token(noise, tokens)
        q = q + (inverse @ (got - output)[..., None])[..., 0].clamp(-1, 1)
    return None


def _explained(row: WrongRow, q: torch.Tensor, noise: torch.Tensor) -> Explanation | None:
    """As if a kernel without attention had returned that q."""
    seen, case, operation = row.seen, row.case, copy.copy(row.seen.operation)
    blur = _Blur(case, row.stage.append.oracle, operation.draw)
    blur.noise, output = noise[None], q[None].to(row.output.dtype)
    result = replace(seen.result, path=(*seen.result.path[:-1], blur), label="q", shape=tuple(output.shape))
    operation.stages, operation.results = [*operation.stages[:-1], blur], operation.results | {"q": result}
    operation.pieces = lambda name, room=None: iter([row.piece])  # type: ignore[method-assign]
    evidence = seen.evidence._replace(outputs=lambda piece: output)
    if not ((found := result.compare(row.piece, evidence)).ratio > 1).any():
        return None
    return explain_values(Observation(operation, evidence, worst_of(row.piece, found), ("q",)))
