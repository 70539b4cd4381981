"""What a kernel was not tested on, as a few plain phrases. The gravest come first."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, TypeAlias

from rope_bench._cases.coverage import TRAIT_NAMES
from rope_bench._reports.gap_words import CORNERS, DECLARED, FEATURES, HAZARDS, REASONS, SYNONYMS, Topic
from rope_bench._reports.text import listed
from rope_bench._results.records import BackendRecord
from rope_bench._wording import IN_ANOTHER_SUITE, ITS_OWN_CHOICE, NEVER_RAN, NOT_DECLARED

_Stored: TypeAlias = tuple[str, str]  # a reason and a name, as in the file

_NAMES_QUOTED = 3
_CORNER_WORDS = {name: word for word, names in CORNERS.values() for name in names}
_FINE_POINTS = [*HAZARDS, ("some corner cases of {}", _CORNER_WORDS)]
# A hazard that needs a parameter which the kernel lacks is no danger to it, so one phrase does for all.
_OUT_OF_REACH = [
    ("{}", {name: "corner cases that need other parameters" for _, words in _FINE_POINTS for name in words})
]
# Autograd can derive one for plain torch code, so it is only a hand-written one that a kernel lacks.
_OWN_BACKWARD = ("{}", {"backward": "a backward pass of its own"})
_NOT_OFFERED = [*(_OWN_BACKWARD if "backward" in topic[1] else topic for topic in FEATURES), *_OUT_OF_REACH]


class Gap(NamedTuple):
    what: str
    why: str
    detail: str = ""  # all the names, where `what` only counts them

    def __str__(self) -> str:
        return f"{self.what}: {self.why}"


def gaps_of(records: Sequence[BackendRecord]) -> list[Gap]:
    """Of one kernel on one device, from its record in each run."""
    stored = _over_runs(records)
    untested = {name for _, name in stored}
    said = {name for feature, (_, names) in CORNERS.items() if feature in untested for name in names}
    gaps: list[Gap] = []
    for reason in dict.fromkeys((*REASONS, *sorted(reason for reason, _ in stored))):
        names = [name for own, name in stored if own == reason and name not in said]
        said.update(names)
        why = REASONS.get(reason, reason)
        if reason == NEVER_RAN:
            gaps += (Gap(lines, why) for lines in _unreached(records))
        elif reason == ITS_OWN_CHOICE:
            gaps += (Gap(f"{DECLARED[n]} (`{n}`)" if n in DECLARED else f"`{n}`", why) for n in names)
        else:
            topics = _NOT_OFFERED if reason == NOT_DECLARED else FEATURES + _FINE_POINTS
            gaps += _in_words(names, topics, why)
    return gaps


def _stored(record: BackendRecord) -> list[_Stored]:
    return [
        (reason, name)
        for reason, names in (record.not_tested or {}).items()
        for written in names
        for name in SYNONYMS.get(written, (written,))
    ]


def _over_runs(records: Sequence[BackendRecord]) -> list[_Stored]:
    """What one of the kernel's runs lacks is no gap if another had it."""
    lacking = [{name for _, name in _stored(record)} for record in records if record.supported]
    return [
        (reason, name)
        for reason, name in dict.fromkeys(gap for record in records for gap in _stored(record))
        if (reason != IN_ANOTHER_SUITE and name not in TRAIT_NAMES) or all(name in own for own in lacking)
    ]


def _unreached(records: Sequence[BackendRecord]) -> Iterator[str]:
    """Such as "lines 4 and 9 to 12 of rope.py"."""
    watched = [record for record in records if record.never_ran is not None]
    lines = sorted(set.intersection(*(set(record.never_ran or ()) for record in watched))) if watched else []
    runs = [[line for _, line in run] for _, run in groupby(enumerate(lines), lambda pair: pair[1] - pair[0])]
    if spans := [f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs]:
        yield f"{'lines' if lines[1:] else 'line'} {listed(spans)} of {watched[0].file}"


def _in_words(names: list[str], topics: Sequence[Topic], why: str) -> Iterator[Gap]:
    for phrase, words in topics:
        if own := [word for name, word in words.items() if name in names]:
            yield Gap(phrase.format(listed(list(dict.fromkeys(own)))), why)
            names = [name for name in names if name not in words]
    # What is left has the name that a suite or a model gave it.
    quoted = [f'"{name}"' for name in names]
    if len(quoted) > _NAMES_QUOTED:
        yield Gap(f"{len(quoted)} groups of cases, such as {quoted[0]}", why, listed(quoted))
    elif quoted:
        yield Gap(f"the cases named {listed(quoted)}", why)
