"""A cause with its sentence, and the words for where things lie."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rope_bench._results.records import Cause

# Whether the failing case passes once the axes given as keywords are changed.
PassesWith = Callable[..., bool]

# Not "all": a fault in one head must not shrink to a case of one head, where it would read as the whole.
_PLACE_WORDS = {"pair", "channel", "head", "token", "batch", "row", "of", "and", "to", "between", "e"}


class Explanation(NamedTuple):
    cause: Cause
    sentence: str

    @property
    def gist(self) -> tuple[str, ...]:
        """What is said, without its figures and places: equal for one fault at two sizes."""
        words = (word.removesuffix("s") for word in re.findall("[a-z]+", self.sentence))
        return self.cause, *(word for word in words if word not in _PLACE_WORDS)


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Such as "pair 3", "pairs 24 to 63" or "heads 0, 2 and 5"."""
    values = sorted(set(numbers))
    if len(values) == 1:
        return f"{noun} {values[0]}"
    if len(values) > 2 and values[-1] - values[0] == len(values) - 1:
        return f"{noun}s {values[0]} to {values[-1]}"
    if len(values) > 5:
        return f"{len(values)} {noun}s between {values[0]} and {values[-1]}"
    return f"{noun}s {', '.join(map(str, values[:-1]))} and {values[-1]}"
