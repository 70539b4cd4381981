"""What the harness asks of a backend. docs/backends.md shows how to write one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeAlias, runtime_checkable

from rope_bench._cases.case import Case
from rope_reference._bound import Angles, Arithmetic, Frequencies

if TYPE_CHECKING:
    import torch

    from rope_bench._inputs.job import Job

# Returns the rotated (q, k), or None if it filled `job.q_out` and `job.k_out`.
Launch: TypeAlias = Callable[[], "Sequence[torch.Tensor] | None"]


class Runtime(Protocol):
    """A device queue that kernels are launched on, and its clock."""

    kind: str  # "cpu" or "gpu"
    cache_bytes: int
    memory_bytes: int

    def finish(self) -> None:
        """Wait for every launch, and leave its results in the job's tensors."""

    def refresh(self) -> None:
        """Take in what the harness has written to the jobs' tensors since they were prepared."""

    def release(self) -> None:
        """Drop whatever was held for the jobs prepared so far."""

    def stopwatch(
        self, launches: Sequence[Launch], cold: bool, lead_in: Sequence[Launch]
    ) -> tuple[str, Callable[[], float]]:
        """The timer's name, and a function that runs the launches and returns the seconds taken.

        Before its clock starts, that function flushes the cache if `cold`, and then runs `lead_in`.
        """

    def copies(self, size: int) -> Sequence[Launch]:
        """The device's ways to copy `size` bytes from one new buffer to another."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What an opened backend says about itself."""

    tensors: str  # the torch device on which it wants its tensors
    arithmetic: Arithmetic = "wide"
    angles: Angles = "float32"
    frequencies: Frequencies = "given"
    axes: Mapping[str, Sequence[object]] = field(default_factory=dict)  # the values it takes; absent: all
    takes_k: bool = True  # False: sampled grids give it q alone
    library: str = ""
    untested: Sequence[str] = ()
    interpreted: bool = False
    for_timing: "Backend | None" = None  # what perf checks and times in its place, if that is built otherwise
    # The rest is for a device that is not torch's own.
    device: str = ""
    driver: str = ""
    runtime: Runtime | None = None


@runtime_checkable
class Backend(Protocol):
    """A kernel with its own build step or buffers. Every method is called in a worker process."""

    def open(self, device: str | None) -> Profile:
        """Get ready to run on `device` (None: the best there is), or raise `Unavailable`."""

    def why_unsupported(self, case: Case) -> str | None:
        """The reason not to run a case that `Profile.axes` allows, or None to run it."""

    def prepare(self, job: "Job") -> Launch:
        """Do all that must not be timed, and return the launch."""
