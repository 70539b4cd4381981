"""Each token's position, for every kind that the `positions` axis names."""

import numpy as np
from numpy.typing import NDArray

from rope_bench._cases.case import Case
from rope_bench._cases.scaling import axis_count

_Positions = NDArray[np.int64]


def make_positions(case: Case) -> _Positions:
    """[axes, batch, seq]. The largest is always `context_length(case) - 1`, and no two axes agree."""
    shape = (axis_count(case), case.batch, case.seq)
    if 0 in shape:
        return np.zeros(shape, dtype=np.int64)
    # RandomState's streams are frozen, so the data is the same under every NumPy.
    random = np.random.RandomState([case.batch % 2**32, case.seq % 2**32, case.max_position])
    return np.stack([np.broadcast_to(_one_axis(case, random), shape[1:]) for _ in range(shape[0])])


def _one_axis(case: Case, random: np.random.RandomState) -> _Positions:
    largest, tokens, index = case.max_position, case.batch * case.seq, np.arange(case.seq)
    match case.positions:
        case "sequence":
            return index
        case "offset":
            starts = _ladder(case.batch, largest - case.seq + 1, random)
            return starts[:, None] + index
        case "shared":
            return _ladder(case.seq, largest, random)
        case "packed":
            restarts = random.random_sample((case.batch, case.seq)) < max(2 / case.seq, 0.002)
            restarts[0] = restarts[0] & (case.scaling not in ("dynamic", "longrope"))
            return index - np.maximum.accumulate(index * restarts, axis=1)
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
    spread = np.minimum(np.maximum(steps.round(), np.arange(count)[::-1] + (count < 5)), largest)
    if count >= 5:
        spread[-1] = 0
    return random.permutation(spread.astype(np.int64))
