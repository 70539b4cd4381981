"""Each token's position, for every kind that the `positions` axis names."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from rope_bench._cases.case import BY_LENGTH, RAGGED, Case
from rope_bench._cases.scaling import axis_count

_Positions = NDArray[np.int64]
# RandomState gives the same numbers in every version of NumPy. Reseeding one is cheaper than making one.
_RANDOM = np.random.RandomState()


def make_positions(case: Case, draw: int = 0, steps_back: int = 0) -> _Positions:
    """[axes, batch, seq]. Where scaling depends on it, the largest is `context_length(case) - 1`.

    With `steps_back`, each row stands where it stood so many decoding steps before, or else at its start.
    """
    shape = (axis_count(case), case.batch, case.seq)
    if 0 in shape:
        return np.zeros(shape, dtype=np.int64)
    if case.positions == "sequence":
        return np.tile(np.arange(case.seq), (*shape[:2], 1))
    if steps_back:
        own = _at_the_last_step(case, draw)
        back: _Positions = np.minimum(own.min(-1, keepdims=True), steps_back * case.seq)
        return own - back
    if draw and case.positions == "tree" and case.seq > 4:
        # The same ends, sum and largest, so that a cache that is keyed on such a summary goes stale.
        return make_positions(case)[..., np.r_[0, case.seq - 2, 1 : case.seq - 2, case.seq - 1]]
    (random := _RANDOM).seed([case.batch % 2**32, case.seq % 2**32, case.max_position, draw])
    if case.positions == "image":
        return np.stack([_around_an_image(shape[0], case.seq, random) for _ in range(case.batch)], axis=1)
    # Another draw lowers the largest position, so that even a single token's position changes.
    lower = draw and case.scaling not in BY_LENGTH and case.max_position > max(case.seq, 3)
    axes = (_one_axis(case, case.max_position - lower, random) for _ in range(shape[0]))
    return np.stack([np.broadcast_to(axis, shape[1:]) for axis in axes])


@lru_cache(maxsize=1)  # every step of a decoding loop asks for them
def _at_the_last_step(case: Case, draw: int) -> _Positions:
    return make_positions(case, draw)


def sequence_lengths(case: Case) -> _Positions:
    """Ragged ones differ, and some are empty: the first, the last or one between, by the case's length."""
    if case.positions not in RAGGED:
        return np.full(case.batch, case.seq, dtype=np.int64)
    if case.seq and case.seq % 9 == 0:
        # The first has the mean length, as if all were equal.
        return np.array([case.seq * share // 9 for share in (3, 1, 5)])
    cuts = [case.seq * share // 16 for share in (0, 1, 7, 7, 9, 16)]
    first, last = [] if case.seq % 3 else [0], [case.seq] if case.seq % 2 else []
    return np.diff([*first, *cuts, *last])


def axes_agree(case: Case) -> bool:
    """Whether it has several axes, which all hold the same positions."""
    return axis_count(case) > 1 and bool(np.ptp(make_positions(case), axis=0).sum() == 0)


def _around_an_image(axes: int, seq: int, random: np.random.RandomState) -> _Positions:
    """Text, the patches of an image by frame, row and column, and text that goes on from their largest."""
    before = random.randint(1, seq // 4 + 2) if seq > 2 else 0
    width = math.isqrt(seq // 2) + 1
    patch = np.arange(max(1, min(seq // 2 // width * width or 2, seq - before - 1)))
    image = before + np.stack([*[0 * patch] * axes, patch // width, patch % width])[-axes:]
    after = image.max() + 1 + np.arange(seq - before - len(patch))
    return np.hstack([np.tile(np.arange(before), (axes, 1)), image, np.tile(after, (axes, 1))])


def _one_axis(case: Case, largest: int, random: np.random.RandomState) -> _Positions:
    tokens, index = case.batch * case.seq, np.arange(case.seq)
    match case.positions:
        case "offset":
            # From three rows on, a new request's prompt comes first, beside those that go on.
            new = int(case.batch >= 3 and case.seq > 1)
            starts = np.append(np.zeros(new, int), _ladder(case.batch - new, largest - case.seq + 1, random))
            return starts[:, None] + index
        case "shared":
            return _ladder(case.seq, largest, random)
        case "packed":
            restarts = random.random_sample((case.batch, case.seq)) < max(2 / case.seq, 0.002)
            restarts[0] = restarts[0] & (case.scaling not in BY_LENGTH)
            return index - np.maximum.accumulate(index * restarts, axis=1)
        case "left-padded":
            # As transformers does it: padding stands at position 1. The first of several rows is full.
            padding = random.randint(1, max(case.seq, 2), (case.batch, 1))
            if case.batch > 1:
                padding[0] = 0
            return np.where(index < padding, min(1, case.seq - 1), index - padding)
        case "ragged" | "ragged-offset":
            lengths = sequence_lengths(case)
            starts = _ladder(len(lengths), largest - case.seq + 1, random) if largest else 0 * lengths
            return index + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
        case "tree":
            # Drafted tokens: each follows any earlier one, so that depths repeat and go back.
            depth = np.zeros((case.batch, case.seq), dtype=np.int64)
            for token in range(1, case.seq):
                depth[:, token] = depth[np.arange(case.batch), random.randint(0, token, case.batch)] + 1
            return _ladder(case.batch, largest - case.seq + 1, random)[:, None] + depth
        case "repeat":
            # Both ends and the order are those of an offset, but one inner token stands still.
            still = random.randint(max(1, case.seq // 2), max(2, case.seq - 1), (case.batch, 1))
            steps: _Positions = index - (index == still)
            return _ladder(case.batch, largest - case.seq + 1, random)[:, None] + steps
        case "scattered":
            flat = _ladder(tokens, largest, random)
        case "negative":
            flat = _ladder(tokens, largest, random)
            flat = np.where((flat < largest) & (np.arange(tokens) % 3 != 2), -flat, flat)
        case "upper":
            flat = random.randint(largest // 2 + 1, largest + 1, tokens, dtype=np.int64)
            flat[random.randint(tokens)] = largest
        case "boundary":
            edges = [2**power + step for power in range(31, 6, -1) for step in (1, 0, -1)]
            flat = np.resize([largest, *(edge for edge in edges if edge < largest), 1, 0], tokens)
    return flat.reshape(case.batch, case.seq)


def _ladder(count: int, largest: int, random: np.random.RandomState) -> _Positions:
    """Positions from 0 to `largest` in even ratios, shuffled. Small ones let a diagnosis count turns."""
    steps = np.geomspace(largest, 1, count) * np.append(1, random.uniform(0.8, 1, count - 1))
    # With more tokens than positions, all recur alike: one token taken for another must still show.
    spread = np.maximum(steps.round(), np.arange(count)[::-1] + (count < 5)) % (largest + 1)
    if count >= 5:
        spread[-1] = 0
    return random.permutation(spread.astype(np.int64))
