"""What a probe answers, and the trace of those answers."""

import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ParamSpec, Self

from rope_bench._results.records import CAUSES, Cause, Symptom

_P = ParamSpec("_P")
TRACE = logging.getLogger("rope_bench.trace")
# Whether the failing case passes once the axes given as keywords are changed.
PassesWith = Callable[..., bool]


@dataclass(frozen=True)
class Explanation:
    cause: Cause
    key: str  # names the mistake without its figures and places, so it is equal for one fault at two sizes
    sentence: str
    quotes: Symptom | None = None  # the symptom whose own words are in the sentence

    def __post_init__(self) -> None:
        assert self.cause in CAUSES, self.cause

    def qualified(self, key: str, before: str = "", after: str = "", cause: Cause = "") -> Self:
        sentence = f"{before}{self.sentence}{after}"
        return type(self)(cause or self.cause, f"{self.key}+{key}", sentence, self.quotes)


def probe(function: Callable[_P, Explanation | None]) -> Callable[_P, Explanation | None]:
    """`-v` shows its name and its answer."""

    @functools.wraps(function)
    def traced(*arguments: _P.args, **named: _P.kwargs) -> Explanation | None:
        found = function(*arguments, **named)
        answer = f"{found.cause} [{found.key}]: {found.sentence}" if found else "no"
        TRACE.debug("  %s? %s", function.__name__.strip("_").replace("_", " "), answer)
        return found

    return traced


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
