"""Pairs that turn by a wrong angle: is it the axis, the position, the frequency, or rounding?"""

import math
from collections.abc import Iterator

import torch

from rope_bench._cases.case import INDEXED_TABLES
from rope_bench._stages.explanation import Explanation, numbered, probe
from rope_bench._stages.rotation.probes.frequencies import other_frequencies, other_scaling
from rope_bench._stages.rotation.probes.ladders import unwrapped, wrapped
from rope_bench._stages.rotation.probes.pairs import ROUNDED, Turns

_SHORT_FLOATS = ("bfloat16", "float16", "float32")
_LEAST_SHIFT = 0.01  # of a position; less is an error in the angle


def explain_angles(turns: Turns) -> Explanation | None:
    seen, case = turns.seen, turns.seen.case
    if not turns.off.any():
        return _rounded_angles(turns)
    if not turns.heads_agree and case.source == "head-table":
        return seen.located("layout", "other-head", "it turns {where} by another head's row of the table")
    found = _other_axis(turns) or _other_positions(turns) or other_scaling(turns) or other_frequencies(turns)
    found = found or _rounded_angles(turns)
    if not turns.heads_agree and (found is None or found.cause == "position"):
        return Explanation("layout", "heads-disagree", "the heads of one token turn by different angles")
    return found


@probe
def _other_axis(turns: Turns) -> Explanation | None:
    rotation, piece = turns.seen.rotation, turns.seen.piece
    coordinates = rotation.positions[:, *piece.index[:2]].flatten(1).cpu()[:, turns.token]
    if len(coordinates) == 1:
        return None
    due, wrong = rotation.pair_axis.cpu(), turns.off.any(0)
    # [axes, pairs]: whether the pair turns as it would if it followed that axis.
    fitting = turns.fits((coordinates[:, :, None] - coordinates[due].T) * turns.omega).all(1)
    if not fitting.any(0)[wrong].all():
        return None
    in_blocks = "it lays the sections out in blocks, where the right axes take turns"
    fits_blocks = not turns.seen.rerun and bool(fitting[due.sort().values, torch.arange(len(due))].all())
    if (everywhere := fitting.all(1)).any():
        sentence = (
            f"it turns every pair by position axis {int(everywhere.long().argmax())}, whatever its section"
        )
        # In a recording of 16 bits, the slow pairs of the later blocks fit any axis.
        return Explanation("axis", "one-axis", f"{in_blocks}; or {sentence}" if fits_blocks else sentence)
    if fits_blocks:
        return Explanation("axis", "in-blocks", in_blocks)
    followed, pair = fitting.long().argmax(0), int(wrong.long().argmax())
    alike = wrong & (followed == followed[pair]) & (due == due[pair])
    pairs = numbered("pair", alike.nonzero()[:, 0].tolist())
    return Explanation(
        "axis", "other-axis", f"it turns {pairs} by position axis {followed[pair]}, not {due[pair]}"
    )


@probe
def _rounded_angles(turns: Turns) -> Explanation | None:
    angle, miss = (turns.position * turns.omega).abs(), turns.miss.abs()
    if not turns.seen.rotation.makes_sines or not (miss <= 2 * ROUNDED * (angle + 0.25) + turns.noise).all():
        return None
    row, pair = divmod(int(miss.argmax()), miss.shape[1])
    sentence = (
        f"angles are computed with too few bits: pair {pair} is off by {miss[row, pair]:.2g} rad "
        f"at position {turns.position[row, pair]:z,.0f}"
    )
    return Explanation("angle-precision", "rounded-angles", sentence)


@probe
def _other_positions(turns: Turns) -> Explanation | None:
    if int((turns.omega > 0).sum()) < 3:
        return None
    used, wrong = _measured(turns), turns.off.any(1)
    if used[wrong].isnan().any() or (used - turns.position[:, 0])[wrong].abs().max() < _LEAST_SHIFT:
        return None
    # A table by sequence index starts past position 0, which the reader need not know.
    by_row = turns.seen.case.source in INDEXED_TABLES
    word, first = ("row", turns.seen.rotation.first_row) if by_row else ("position", 0.0)
    used, due = used - first, turns.position[:, 0] - first
    row = int(due.abs().masked_fill(~wrong, math.inf).argmin())
    example = f"{turns.name(row)} gets {word} {used[row]:z,.10g} instead of {due[row]:z,.10g}"
    shift = (used - due)[wrong]
    several = len(due[wrong].unique()) > 1
    is_steady = bool((shift - shift.median()).abs().max() < 0.01)
    shifted = Explanation("position", "shifted", f"its {word}s are off by {shift.median():+,.10g}: {example}")
    if several and wrong.all() and is_steady:
        return shifted
    # A lone token that is one off looks rounded half of the time.
    for name in _SHORT_FLOATS if len(due.unique()) > 1 or turns.seen.rerun or shift.abs().max() > 1 else ():
        if torch.equal(used[wrong], due[wrong].to(getattr(torch, name)).double()):
            return Explanation(
                "angle-precision", f"positions-in-{name}", f"positions are rounded to {name}: {example}"
            )
    # Where positions count from 0, several rules give the same turns.
    rules = [rule for guess, *rule in _rules_of_place(turns) if (guess == used).all()]
    rules = rules or [rule for guess, *rule in _rules_of_value(due, used) if (guess == used).all()][:1]
    if rules and len(due) > 2:
        keys, words = zip(*rules, strict=True)
        return Explanation("position", "+".join(keys), f"{', or '.join(words)}: {example}")
    if several and is_steady and wrong[due >= due[row]].all():
        return shifted.qualified("later", before=f"from {word} {due[row]:z,.10g} on, ")
    if not by_row:
        if (shift.abs() <= ROUNDED * due[wrong].abs()).all() and several and (used == used.round()).all():
            return Explanation("angle-precision", "low-bits", f"positions lose their low bits: {example}")
        ratio = (used / due)[due.abs().masked_fill(~wrong, -1).argmax()]
        is_near = (used == used.round()).all() and abs(ratio - 1) < 0.02
        if (
            several
            and ratio > 0
            and not is_near
            and torch.allclose(used[wrong], ratio * due[wrong], 0.02, 0.02)
        ):
            return None  # a constant ratio is better explained as a wrong frequency
    return Explanation("position", "elsewhere", f"tokens turn by the wrong {word}: {example}")


def _rules_of_place(turns: Turns) -> Iterator[tuple[torch.Tensor, str, str]]:
    """What each token's position would be under a rule that a kernel may wrongly follow."""
    (batch, seq), (row, index), case = turns.places, turns.numbers, turns.seen.case
    given = turns.seen.rotation.positions[0].cpu().double()
    if not torch.equal(given[batch, seq], index.double()):
        yield index.double(), "by-index", "it turns each token by its index in the sequence"
        yield given[0, seq], "row-0", "the positions of batch row 0 serve every row"
        yield given[batch, 0] + index, "counts-on", "it counts on from each row's first position"
    if case.batch > 1:
        length = turns.seen.excerpt[1][-1] + 1 if turns.seen.excerpt else case.seq
        yield (
            (row * length + index).double(),
            "across-rows",
            "its count runs on from one batch row to the next",
        )


def _rules_of_value(due: torch.Tensor, used: torch.Tensor) -> Iterator[tuple[torch.Tensor, str, str]]:
    yield due.abs(), "unsigned", "it drops the sign of a position"
    yield due.clamp(min=0), "not-negative", "negative positions count as 0"
    if used.max() > 64:
        yield due.clamp(max=used.max()), "clamped", f"positions are clamped at {used.max():,.0f}"
    # Of the moduli that fit, the largest is the one that the right tokens below it leave possible.
    for bits in range(31, 7, -1):
        yield due % 2**bits, "wrapped", f"positions wrap around at {2**bits:,}"
        yield _signed(due, bits), "overflowed", f"positions wrap around as {bits}-bit integers do"


def _signed(values: torch.Tensor, bits: int) -> torch.Tensor:
    half: int = 2 ** (bits - 1)
    return (values + half) % (2 * half) - half


def _measured(turns: Turns) -> torch.Tensor:
    """The position by which each token turned; NaN where no one position fits all its pairs."""
    due = turns.position
    used = torch.full_like(due[:, 0], math.nan)
    for candidate in _candidates(turns):
        candidate = candidate.expand_as(due)
        fresh = turns.fits((candidate - due) * turns.omega).all(1) & used.isnan()
        used[fresh] = candidate[fresh, 0]
        if not used.isnan().any():
            break
    return used


def _candidates(turns: Turns) -> Iterator[torch.Tensor]:
    due = turns.position
    miss, noise, rates = turns.miss.numpy(), turns.noise.numpy(), turns.omega.expand_as(due).numpy()
    near = due + torch.from_numpy(unwrapped(miss, rates, noise))[:, None]
    small = torch.from_numpy(unwrapped(wrapped(turns.angles.angle), rates, noise))[:, None]
    yield from (due, near.round(), small.round())
    # Too far off to count turns: narrowed, clamped, or another token's.
    yield due.abs()
    yield from (due.to(getattr(torch, name)).double() for name in _SHORT_FLOATS)
    for bits in range(8, 32):
        yield from (due % 2**bits, _signed(due, bits), due.clamp(max=2**bits - 1), due.clamp(max=2**bits))
    yield from due[:64, 0].unique()
    yield from (near, small)
