"""The ways in which something cannot run, each with its own outcome."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from typing import Self


class UsageError(ValueError):
    """Bad arguments or a bad input file. The command line prints the message and exits with 2."""

    @classmethod
    def unknown(cls, kind: str, name: object, known: Iterable[str]) -> Self:
        """The error for a mistyped name, with the nearest valid one."""
        choices = list(known)
        nearest = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
        advice = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
        return cls(f"unknown {kind} {name!r}; {advice}")


@contextlib.contextmanager
def writing_to(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{path}: cannot be written ({error.strerror})") from None


class Unavailable(Exception):
    """A backend cannot run on this machine. The message says why, and what to install."""


class UnknownDevice(Unavailable, UsageError):
    """A backend does not know this `--device`. That is bad usage, unless another in the run knows it."""


class Unsupported(Exception):
    """One case cannot run on this device, for a reason that is not the kernel's fault."""


class NoOwnBackward(Unsupported):
    """A kernel that does not declare `backward` leaves this case's gradient to autograd, or has none."""


class HarnessFault(Exception):
    """A bug in rope-bench, which says nothing of the kernel. The message is its traceback."""


class NoGradient(Exception):
    """A kernel that declares `backward` is cut off from autograd."""


class WrongShape(Exception):
    """A function's result does not have the shape of what it was given."""


class Refusal(str):
    """Why a backend is not given a case, in its own words. The subclasses are the harness's reasons."""


class NotDeclared(Refusal):
    pass


class OtherForm(NotDeclared):
    """The case has a value that the backend's axes rule out."""


class Assumed(Refusal):
    pass


class OutsideWhen(Refusal):
    pass
