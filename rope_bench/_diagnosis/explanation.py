"""A cause with its sentence, and the words for where things lie."""

from collections.abc import Iterable
from typing import NamedTuple

from rope_bench._results.records import Cause


class Explanation(NamedTuple):
    cause: Cause
    sentence: str


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """ "pair 3", "pairs 24 to 63", "heads 0, 2 and 5"."""
    values = sorted(set(numbers))
    plural = f"{noun}es" if noun.endswith("h") else f"{noun}s"
    if len(values) == 1:
        return f"{noun} {values[0]}"
    if len(values) > 2 and values[-1] - values[0] == len(values) - 1:
        return f"{plural} {values[0]} to {values[-1]}"
    if len(values) > 5:
        return f"{len(values)} {plural} between {values[0]} and {values[-1]}"
    return f"{plural} {', '.join(map(str, values[:-1]))} and {values[-1]}"
