"""Pairs that turn by a wrong angle: is it the axis, the position, the frequency, or rounding?"""

from rope_bench._stages.explanation import Explanation, numbered
from rope_bench._stages.rotation.probes.frequencies import explain_frequency
from rope_bench._stages.rotation.probes.pairs import Pairs
from rope_bench._stages.rotation.probes.positions import explain_position
from rope_bench._stages.rotation.probes.turns import ROUNDED, Turns


def explain_angles(seen: Pairs) -> Explanation | None:
    turns, case = Turns(seen), seen.case
    if not turns.off.any():
        return _rounding(turns)
    if not turns.heads_agree and case.source == "head-table":
        return Explanation("layout", f"it turns {seen.where()} by another head's row of the table")
    # Linear scaling gone wrong looks just like wrong positions.
    scaled = case.source == "angles" and case.scaling != "none"
    first, second = (explain_frequency, explain_position) if scaled else (explain_position, explain_frequency)
    found = _axis(turns) or first(turns) or second(turns) or _rounding(turns)
    if not turns.heads_agree and (found is None or found.cause == "position"):
        sentence = "the heads of one token turn by different angles"
        return Explanation("layout", sentence)
    return found


def _axis(turns: Turns) -> Explanation | None:
    rotation, piece = turns.seen.rotation, turns.seen.piece
    coordinates = rotation.positions[:, *piece.index[:2]].flatten(1).cpu()[:, turns.token]
    if len(coordinates) == 1:
        return None
    due, wrong = rotation.pair_axis.cpu(), turns.off.any(0)
    # [axes, pairs]: whether the pair turns as it would if it followed that axis.
    fitting = turns.fits((coordinates[:, :, None] - coordinates[due].T) * turns.omega).all(1)
    if not fitting.any(0)[wrong].all():
        return None
    if (everywhere := fitting.all(1)).any():
        axis = int(everywhere.long().argmax())
        return Explanation("axis", f"it turns every pair by position axis {axis}, whatever its section")
    followed, pair = fitting.long().argmax(0), int(wrong.long().argmax())
    alike = wrong & (followed == followed[pair]) & (due == due[pair])
    pairs = numbered("pair", alike.nonzero()[:, 0].tolist())
    return Explanation("axis", f"it turns {pairs} by position axis {followed[pair]}, not {due[pair]}")


def _rounding(turns: Turns) -> Explanation | None:
    angle, miss = (turns.position * turns.omega).abs(), turns.miss.abs()
    if not turns.seen.rotation.makes_sines or not (miss <= 2 * ROUNDED * (angle + 0.25) + turns.noise).all():
        return None
    row, pair = divmod(int(miss.argmax()), miss.shape[1])
    sentence = (
        f"angles are computed with too few bits: pair {pair} is off by {miss[row, pair]:.2g} rad "
        f"at position {turns.position[row, pair]:z,.0f}"
    )
    return Explanation("angle-precision", sentence)
