"""What the caches hold before a call: each row's length, and its keys and values."""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from rope_bench._cases.case import BY_LENGTH, Case
from rope_bench._stages.append.spec import longest
from rope_bench._stages.stage import Draw

# What lies past a row's end. Such a key gets a usual weight, and then its value is plain to see.
FILLERS = {"k": 0.375, "v": -176.0}
# Each head, and v, starts elsewhere in one table of noise. Primes keep their rows apart.
_NOISE_ROWS, _NOISE_OF_A_HEAD, _NOISE_OF_V = 4099, 613, 2053
_LARGE_KEYS = 32.0  # their scores overflow an exponential that does not subtract the largest
_LARGEST_VALUE = 1024.0


def starts(case: Case, draw: Draw) -> NDArray[np.int64]:
    """Each row's first query's position. One row is the longest; others are empty, or meet a page's edge."""
    last = longest(case) - case.seq
    random = np.random.RandomState([case.batch, case.seq, longest(case)])
    fewest_pages = math.ceil(case.seq / case.page)
    most_pages = max(last, case.seq + case.page) // case.page
    edge = case.page * random.randint(fewest_pages, most_pages + 1)
    # The new tokens end on that edge, start on it, or cross it.
    at_the_edge = [edge - case.seq, edge, edge - 1]
    others = [0, *random.permutation(at_the_edge), *random.randint(0, last + 1, case.batch)]
    # Of two rows, one is empty at the sizes of a diagnosis: small positions let it count turns.
    if case.batch == 2 and case.seq % 4 in (1, 2):
        del others[0]
    own = random.permutation([last, *(n % max(last, 1) for n in others[: case.batch - 1])]).astype(np.int64)
    if draw.positions:
        # Shorter, so that the lengths then advance; but some scalings follow the longest.
        own = np.roll(own, 1) if case.scaling in BY_LENGTH else np.roll(own, 1) * 3 // 4
    return np.maximum(own - draw.steps_back * case.seq, 0)


@lru_cache(maxsize=8)
def _noise(width: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(width)
    return torch.randn(_NOISE_ROWS, width, generator=generator).to(device)


def tokens(case: Case, name: str, row: int, length: int, places: torch.Tensor) -> torch.Tensor:
    """[places, k_heads, width] in float32: the keys as attention meets them, or the values."""
    width = (case.v_dim or case.head_dim) if name == "v" else case.head_dim
    head = row * case.k_heads + torch.arange(case.k_heads, device=places.device)
    first_noise = _NOISE_OF_V if name == "v" else 0
    number = (first_noise + _NOISE_OF_A_HEAD * head + places[:, None]) % _NOISE_ROWS
    if case.history != "pairs":
        noise = _noise(width, places.device)[number]
        return noise * _LARGE_KEYS if (name, case.history) == ("k", "large") else noise
    # A key picks one channel of q, and its value shows that key's weight in the same channel of the output.
    channel = ((places - places // 4)[:, None] + 5 * head) % case.head_dim
    noise = _noise(2, places.device)
    size = 0.75 + noise[number, 0].tanh() / 4
    if name == "k":
        size *= case.head_dim**0.5 * noise[(channel + _NOISE_OF_A_HEAD * head) % _NOISE_ROWS, 1].sign()
    else:
        size *= min(3 * length, 3 * case.head_dim, _LARGEST_VALUE)  # so that the output is about 1
    # Every fourth token is 0. Its score is known, and the others' can be told from it.
    size[places % 4 == 3] = 0
    return size.new_zeros(*size.shape, width).scatter_(2, channel[..., None] % width, size[..., None])
