"""What passes between the parent and a worker. The parent unpickles these without importing torch."""

from dataclasses import dataclass, field
from typing import Any

from rope_bench._bindings.protocol import Discovery
from rope_bench._bindings.spec import Spec
from rope_bench._cases.case import Case
from rope_bench._cases.planning import Planned
from rope_bench._results.records import Cause, Status, Symptom, Worst
from rope_reference._bound import Angles, Arithmetic

OVERRUN_MARK = "rope-bench overrun: "


@dataclass(frozen=True)
class Opening:
    spec: Spec
    device: str | None = None
    arithmetic: Arithmetic | None = None
    angles: Angles | None = None
    threads: int | None = None  # for the harness's own work on the CPU; None leaves torch's default
    timing: bool = False
    keeps_frequencies: bool = False  # a diagnosis stays with the base, scaling and span of the failure
    stated: tuple[Case, ...] = ()  # the RoPEs that a model or a spelled-out case names
    traced: bool = False  # each reply brings what the probes have answered
    discovery: Discovery = field(default_factory=Discovery)


@dataclass(frozen=True)
class Survey:
    """What a backend will run, and what it will not."""

    plan: list[Planned] = field(default_factory=list)
    unmet_needs: list[str] = field(default_factory=list)
    not_tested: dict[str, list[str]] = field(default_factory=dict)
    remedy: str = ""  # if it supports no case: the flags under which it would


@dataclass
class Result:
    status: Status
    reason: str = ""
    cause: Cause | None = None
    key: str = ""  # of its explanation
    worst: Worst | None = None
    symptom: Symptom | None = None
    interpreted: bool = False
    uncaptured: bool = False  # it passed, but could not be captured in a graph
    unseen_lines: frozenset[int] | None = None  # of its own file, in this worker so far
    wrong_step: int = 0  # of a decoding loop, counted back from its end
    no_room: bool = False  # it is unsupported as the device's memory ran out
    columns: dict[str, Any] = field(default_factory=dict)


class Failed(Exception):
    """A request has no answer, and its case has this result."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result


class WorkerLost(Failed):
    """The worker crashed or hung. The next call gets a fresh one."""
