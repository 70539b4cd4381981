"""A table that the terminal, Markdown and HTML each draw in their own way."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

Tone: TypeAlias = Literal["plain", "good", "bad", "warn", "muted"]

# The code that our own sentences quote. Any other backtick is a user's, and stays as it is.
_OUR_CODE = re.compile(
    r"`((?:when|out|rope_backends|(?:rope-bench |verify |assumes |keys=|backward=|--?[a-z])[\w =\".-]*)(?=`)"
    r"|(?<=, in `)[^`|\n]+)`"
)


def split_at_code(text: str) -> list[str]:
    """Prose and code in turn, starting with prose."""
    return _OUR_CODE.split(text)


def tone_of(exit_status: int) -> Tone:
    return "good" if exit_status == 0 else "bad" if exit_status == 1 else "warn"


def legend(meanings: Mapping[str, str], used: Container[str]) -> list[str]:
    """Captions for those words that a table uses."""
    return [f"{word}: {meaning}" for word, meaning in meanings.items() if word in used]


class Cell(NamedTuple):
    text: str
    tone: Tone = "plain"
    detail: str = ""  # a second, quieter line
    share: float | None = None  # drawn as a bar where the medium can


class Group(NamedTuple):
    heading: str
    rows: list[list[Cell]]


@dataclass
class Table:
    title: str
    columns: list[str]
    align: str  # "<" or ">" for each column
    groups: list[Group]
    captions: list[str] = field(default_factory=list)
    grouped_by: str = "workload"  # what the groups' headings name

    def __bool__(self) -> bool:
        return any(group.rows for group in self.groups)
