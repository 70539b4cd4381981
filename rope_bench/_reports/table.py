"""A table that the terminal, Markdown and HTML each draw in their own way."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

Tone: TypeAlias = Literal["plain", "good", "bad", "warn", "muted"]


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
