"""The angle by which each pair really turned, and the position, axis or frequency that would give it."""

import math

import torch

from rope_bench._diagnosis.explanation import Explanation, numbered
from rope_bench._diagnosis.observation import Observation
from rope_reference._scaling import ladder

_MOST_TOKENS = 512
_ROUNDED = 2.0**-7  # two roundings to bfloat16


def _wrapped(angle: torch.Tensor) -> torch.Tensor:
    return (angle + math.pi) % math.tau - math.pi


class Turns:
    """Angles of shape [tokens, pairs], measured on the heads that behave like the worst one."""

    def __init__(self, seen: Observation) -> None:
        self.seen, case = seen, seen.case
        self.sign = -1 if case.conjugate != case.backward else 1
        before, after = torch.complex(seen.u, seen.v), seen.by_pair(seen.got, torch.complex)
        due = torch.complex(seen.factors.cos, seen.factors.sin)
        # Against the right result, so that the rounding of a table drops out.
        cross, weight = after * (before * due).conj(), (before * due).abs().square()
        noise = 2 * seen.by_pair(seen.allowed, torch.hypot) / weight.sqrt()
        head = slice(seen.worst[2], seen.worst[2] + 1)
        apart = _wrapped(cross.angle() - cross[:, :, head].angle()).abs() > noise + noise[:, :, head] + 0.02
        self.heads_agree = not apart.any()
        best = (
            weight.argmax(2, keepdim=True)
            if self.heads_agree
            else torch.full_like(weight[:, :, :1], head.start).long()
        )
        positions = seen.problem.table_positions(seen.piece).expand_as(cross)
        columns = [t.gather(2, best).flatten(0, 2).cpu() for t in (cross.angle(), noise, positions)]
        self.token = (
            (columns[0].abs() > columns[1]).any(1).long().argsort(descending=True, stable=True)[:_MOST_TOKENS]
        )
        miss, self.noise, self.position = (column[self.token] for column in columns)
        self.miss = self.sign * miss  # how much too far it turned
        if case.source != "angles":
            self.noise = self.noise + 2 * torch.finfo(seen.problem.tables[0].dtype).eps
        self.omega = torch.from_numpy(seen.problem.inv_freq.copy())
        self.off = self.miss.abs() > self.noise

    def fits(self, miss: torch.Tensor) -> torch.Tensor:
        """Per element: whether a predicted miss is the measured one."""
        return _wrapped(self.miss - miss).abs() <= 1.5 * self.noise + 0.03 * self.miss.abs()

    def name(self, row: int) -> str:
        batch, seq = divmod(int(self.token[row]), self.seen.x.shape[1])
        return f"token {seq + self.seen.piece.seq.start} of batch row {batch + self.seen.piece.batch.start}"


def explain_angles(seen: Observation) -> Explanation | None:
    turns = Turns(seen)
    if not turns.off.any():
        return _rounding(turns)
    if not turns.heads_agree and seen.case.source == "head-table":
        return Explanation("layout", f"{seen.where()} take another head's row of the table")
    found = _axis(turns) or _position(turns) or _frequency(turns) or _rounding(turns)
    if not turns.heads_agree and (found is None or found.cause == "position"):
        return Explanation(
            "layout", "the heads of one token turn by different angles: it mixes up heads and tokens"
        )
    return found


def _axis(turns: Turns) -> Explanation | None:
    problem, piece = turns.seen.problem, turns.seen.piece
    coordinates = problem.positions[:, piece.batch, piece.seq].flatten(1).cpu()[:, turns.token]
    if len(coordinates) == 1:
        return None
    due = problem.pair_axis.cpu()
    shifts = coordinates[:, :, None] - coordinates[due].T
    fitting = turns.fits(shifts * turns.omega).all(1)
    wrong = turns.off.any(0)
    if not fitting.any(0)[wrong].all():
        return None
    followed = fitting.long().argmax(0)
    pair = int(wrong.long().argmax())
    alike = wrong & (followed == followed[pair]) & (due == due[pair])
    sentence = f"it turns {numbered('pair', alike.nonzero()[:, 0].tolist())} by position axis {int(followed[pair])}, not {int(due[pair])}"
    if fitting.all(1).any():
        sentence = f"it turns every pair by position axis {int(fitting.all(1).long().argmax())}, whatever its section"
    return Explanation("axis", sentence)


def _position(turns: Turns) -> Explanation | None:
    """Each wrong token turns, in all its pairs, as if it stood elsewhere."""
    rows = turns.off.any(1).nonzero()[:, 0]
    if int((turns.omega > 0).sum()) < 3:
        return None
    due = turns.position.double()
    used = torch.full_like(due, math.nan)
    for candidate in _position_candidates(turns):
        candidate = candidate.expand_as(due)
        fresh = turns.fits((candidate - due) * turns.omega).all(1) & used[:, 0].isnan()
        used[fresh] = candidate[fresh]
    if used[rows].isnan().any():
        return None
    used, due = used[rows, 0], due[rows, 0]
    row = int(due.abs().argmin())
    # A table by sequence index starts past position 0, which the reader need not know.
    by_row = turns.seen.case.source in ("table", "one-row")
    word, first = ("row", float(turns.seen.problem.row_positions()[0])) if by_row else ("position", 0.0)
    example = f"{turns.name(int(rows[row]))} gets {word} {float(used[row]) - first:.10g}, not {float(due[row]) - first:.10g}"
    shift, ratio = used - due, used / due
    several = len(due.unique()) > 1
    if several and (shift - shift.median()).abs().max() < 0.01:
        return Explanation("position", f"its {word}s are off by {float(shift.median()):+.10g}: {example}")
    if (shift.abs() <= _ROUNDED * due.abs()).all() and (used == used.round()).all() and not by_row:
        return Explanation("angle-precision", f"positions are rounded to a short float: {example}")
    proportional = (ratio / ratio.median() - 1).abs().max() < 0.02 and ratio.median() > 0
    if proportional and (several or turns.seen.case.scaling != "none") and not by_row:
        return None  # the frequencies say it better
    return Explanation("position", f"tokens turn by the wrong {word}: {example}")


def _position_candidates(turns: Turns) -> list[torch.Tensor]:
    due = turns.position.double()
    estimates = [due + _unwrapped(turns.miss, turns.omega.expand_as(due))[:, None]]
    estimates.append(
        _unwrapped(_wrapped(turns.miss + due * turns.omega), turns.omega.expand_as(due))[:, None]
    )
    # Too far off to count turns: narrowed, clamped, or another token's.
    far = [due.abs(), *(due.to(short).double() for short in (torch.bfloat16, torch.float16, torch.float32))]
    for power in range(8, 31):
        far += [due % 2**power, (due + 2**power) % 2 ** (power + 1) - 2**power, due.clamp(max=2**power - 1)]
    others = [value.double() for value in turns.position[:64, 0].unique()]
    return [due, *(estimate.round() for estimate in estimates), *far, *others, *estimates]


def _unwrapped(angle: torch.Tensor, rate: torch.Tensor) -> torch.Tensor:
    """For each row, the x with angle = x · rate, refined from the smallest rate up so that no turn is lost."""
    rate, order = rate.gather(1, order := rate.abs().argsort(1)), order
    angle, estimate = angle.gather(1, order), torch.zeros(len(angle), dtype=torch.float64)
    for column in range(angle.shape[1]):
        step = _wrapped(angle[:, column] - estimate * rate[:, column]) / rate[:, column]
        estimate += step.nan_to_num(0, 0, 0)
    return estimate


def _frequency(turns: Turns) -> Explanation | None:
    """Each wrong pair turns, for all its tokens, at another rate."""
    case, position = turns.seen.case, turns.position.double()
    if len(position[position != 0].unique()) < 2:
        return None
    wrong = turns.off.any(0)
    used = turns.omega + _unwrapped(turns.miss.T, position.T)
    plain = torch.from_numpy(ladder(case.base, case.rotary_dim))
    unscaled = case.scaling != "none" and bool(turns.fits(position * (plain - turns.omega)).all())
    if unscaled:
        used = plain
    elif not turns.fits(position * (used - turns.omega))[:, wrong].all():
        return None
    pairs, ratio = wrong.nonzero()[:, 0].tolist(), (used / turns.omega)[wrong]
    low, high = float(ratio.min()), float(ratio.max())
    if case.source != "angles":
        column = int((turns.omega - used[pairs[0]]).abs().argmin())
        if column != pairs[0]:
            cause = "pairing" if case.pairing == "adjacent" else "frequency"
            return Explanation(
                cause,
                f"pair {pairs[0]} takes column {column} of the table; {len(pairs)} pairs take a wrong one",
            )
    elif max(high - 1, 1 - low) <= _ROUNDED and low < 1 < high and _is_jagged(ratio):
        return Explanation(
            "angle-precision",
            f"its frequencies are rounded, by up to {max(high - 1, 1 - low):.1e} of their size",
        )
    sentence = f"{numbered('pair', pairs)} turn{'s' * (len(pairs) == 1)} {_speed(low, high)}"
    if unscaled:
        sentence += f": the {case.scaling} scaling is not applied"
    elif case.scaling != "none":
        sentence += f" under {case.scaling} scaling"
    elif case.source == "angles" and (implied := _implied_ladder(used, case.base, case.rotary_dim)):
        sentence += f": {implied}"
    return Explanation("frequency", sentence)


def _is_jagged(ratio: torch.Tensor) -> bool:
    """Rounding errors change sign from pair to pair; a wrong formula drifts."""
    return int(((ratio[1:] > 1) != (ratio[:-1] > 1)).sum()) >= min(2, len(ratio) // 2)


def _speed(low: float, high: float) -> str:
    if math.isinf(high):
        return "although the frequency is zero"
    if high < 1e-6:
        return "not at all"
    digits = 3 if max(abs(low - 1), abs(high - 1)) > 0.05 else 6
    if low < 1 < high or low <= 0:
        return f"at {low:.{digits}g} to {high:.{digits}g} times the right speed"
    ends = dict.fromkeys(f"{end:#.{digits}g}" for end in ((low, high) if low > 1 else (1 / high, 1 / low)))
    return f"{' to '.join(ends)} times too {'fast' if low > 1 else 'slow'}"


def _implied_ladder(used: torch.Tensor, base: float, width: int) -> str | None:
    if len(used) < 3 or (used <= 0).any():
        return None
    steps = used.log().diff()[:4]
    if (steps / steps[0] - 1).abs().max() > 0.01 or abs(float(used[0]) - 1) > 0.01:
        return None
    step = -float(steps.mean())
    return f"as with base {math.exp(step * width / 2):.4g} for {base:g}, or a width of {2 * math.log(base) / step:.3g} for {width}"


def _rounding(turns: Turns) -> Explanation | None:
    if turns.seen.case.source != "angles":
        return None
    angle = (turns.position * turns.omega).abs()
    if not (turns.miss.abs() <= 2 * _ROUNDED * (angle + 0.25) + turns.noise).all():
        return None
    row, pair = divmod(int(turns.miss.abs().argmax()), turns.miss.shape[1])
    sentence = (
        f"angles are computed with too few bits: pair {pair} is off by {float(turns.miss[row, pair].abs()):.2g} rad "
        f"at position {int(turns.position[row, pair]):,}"
    )
    return Explanation("angle-precision", sentence)
