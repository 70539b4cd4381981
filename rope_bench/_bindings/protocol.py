"""What the harness asks of a backend. docs/backends.md shows how to write one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from rope_bench._cases.case import Case
from rope_bench._cases.grid import Axes
from rope_bench._stages.specs import Terms
from rope_reference._bound import Frequencies

if TYPE_CHECKING:
    from rope_bench._bindings.job import Job
    from rope_bench._bindings.source import Source
    from rope_bench._devices.runtime import Launch, Runtime


@dataclass(frozen=True, kw_only=True)
class Profile(Terms):
    """What an opened backend says about itself, beside the terms such as `arithmetic` and `angles`."""

    tensors: str  # the torch device on which it wants its tensors
    frequencies: Frequencies = "given"
    axes: Mapping[str, Sequence[object]] = field(default_factory=dict)  # the values it takes; absent: all
    accepts: Sequence[str] = ()  # the features that it opts in to, each of which changes a job's form
    assumes: Sequence[str] = ()  # what it counts on, so that the cases which break that are left out
    constants: Sequence[int] = ()  # sizes at which it may change its path, beside those in its source
    takes_k: bool = True  # False: sampled grids give it q alone
    library: str = ""
    untested: Sequence[str] = ()
    interpreted: bool = False
    for_timing: "Backend | None" = None  # another backend, which perf checks and times in place of this one
    # The rest is for a device that is not torch's own.
    device: str = ""
    driver: str = ""
    runtime: "Runtime | None" = None
    # What a function's Backend adds. A Backend that wraps one passes its Profile on whole.
    _function: "FunctionProfile | None" = None


@dataclass(frozen=True)
class FunctionProfile:
    omitted: str  # the optional parameters that this Profile goes without
    variants: Mapping[str, Profile]  # the other ways of calling it, by what they omit
    differentiable: Profile | None  # in place of this one, if it turns out to have a backward pass of its own
    declined: Sequence[str]  # the options with which it narrows its test
    source: "Source"
    binding: "Binding"


@dataclass(frozen=True)
class Form:
    """How a function is called and what it returns, where its names leave that open."""

    tables_only: bool = False  # it returns cos and sin, and rotates nothing
    order: str = ""  # in place of the declared one
    spellings: tuple[str, ...] = ("new",)  # those in which it reads a config; most cases have the first


class Binding(Protocol):
    """What the checks ask of a function's or a module's Backend, even through another that wraps it."""

    form: Form
    is_module: bool
    kinds: set[str]  # as a grid's `only` names them
    stated: Sequence[Case]  # the RoPEs that the run names, as a model's
    fixed: Axes  # those of its one RoPE, if it can be told of no other
    has_scalar_positions: bool  # it gets them as an int, which no rewriting of a buffer reaches

    def possible_forms(self) -> tuple[Sequence[Form], Sequence[str]]:
        """The forms and the spellings that a call may show it to have, the likeliest first."""

    def take_form(self, form: Form, placed: Profile) -> Profile:
        """From now on it is called so."""

    def begin(self, calls: Sequence[Case]) -> None:
        """These cases follow, as one life of a module."""


@dataclass(frozen=True)
class Discovery:
    """What only a call can tell about a function."""

    backward: bool = False  # its result's graph holds a hand-written backward pass
    interpreted: bool = False  # it launches a Triton kernel in the interpreter, from whatever module
    tunings: int = 0  # how many more launches a case takes, one for each autotune config
    form: Form | None = None


@runtime_checkable
class Backend(Protocol):
    """A kernel with its own build step or buffers. Every method is called in a worker process."""

    def open(self, device: str | None) -> Profile:
        """Get ready to run on `device` (None: the best there is), or raise `Unavailable`."""

    def why_unsupported(self, case: Case) -> str | None:
        """The reason not to run a case that `Profile.axes` allows, or None to run it."""

    def prepare(self, job: "Job") -> "Launch":
        """Do all that must not be timed, and return the launch."""
