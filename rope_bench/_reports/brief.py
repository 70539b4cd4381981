"""A command's short answer: what the terminal prints, and what `--json` holds.

docs/api.md describes the fields. Programs read them, so add fields and rename none.
"""

import json
from typing import Literal

import msgspec

from rope_bench._version import __version__


class Counts(msgspec.Struct, kw_only=True):
    passed: int
    failed: int
    known_failures: int
    unsupported: int


class Finding(msgspec.Struct, kw_only=True):
    cause: str
    status: str
    count: int
    summary: str
    condition: str = ""
    example: str = ""
    declaration: str = ""
    flag: str = ""
    command: str = ""


class Gap(msgspec.Struct, kw_only=True, frozen=True):
    what: str
    why: str


class Time(msgspec.Struct, kw_only=True):
    workload: str
    case: str
    time_us: float
    time_low_us: float | None
    time_high_us: float | None
    copy_ratio: float | None
    floor_us: float | None
    doubts: list[str]


class Rope(msgspec.Struct, kw_only=True):
    """As measured from a recording."""

    summary: str
    pairing: str
    rotary_dim: int
    rotary_start: int
    base: float | None
    magnitude: float | None


class Kernel(msgspec.Struct, kw_only=True):
    name: str
    device: str
    status: Literal["passed", "failed", "incomplete", "not run"]
    summary: str
    counts: Counts
    findings: list[Finding] = []
    notes: list[str] = []
    gaps: list[Gap] = []
    times: list[Time] = []
    ropes: list[Rope] = []


class Choice(msgspec.Struct, kw_only=True):
    """Which kernel to take for one task on one device."""

    device: str
    task: str
    take: list[str]  # several where they are level
    next_best: str
    lead: float | None
    other_work: dict[str, list[str]]  # by rival


class Change(msgspec.Struct, kw_only=True):
    """Between two runs: one timing, or the cases of a kernel that changed in one way."""

    kernel: str
    kind: str
    regression: bool
    count: int = 1
    case: str
    cause: str = ""
    summary: str
    old_us: float | None = None
    new_us: float | None = None


class Fault(msgspec.Struct, kw_only=True):
    name: str
    status: Literal["caught", "missed", "wrong cause", "false alarm", "not run"]
    summary: str = ""
    allclose_catches: bool | None = None


class Brief(msgspec.Struct, kw_only=True):
    """The verdict of a command, and why."""

    rope_bench: str = __version__  # first, as it marks a file that may be replaced
    exit_status: int
    headline: str
    problems: list[str] = []
    notes: list[str] = []
    hardware: list[str] = []
    choices: list[Choice] = []
    advice: list[str] = []
    kernels: list[Kernel] = []
    changes: list[Change] = []
    faults: list[Fault] = []
    files: list[str] = []

    def to_json(self) -> str:
        """In ASCII, which is safe in any locale, and for a file's name that is not UTF-8."""
        return json.dumps(msgspec.to_builtins(self), indent=2, allow_nan=False) + "\n"
