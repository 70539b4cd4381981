"""The ways in which something cannot run, each with its own outcome."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad arguments or a bad input file. The command line prints the message and exits with 2."""


class Unavailable(Exception):
    """A backend cannot run on this machine. The message says why, and what to install."""


class Unsupported(Exception):
    """One case cannot run on this device, for a reason that is not the kernel's fault."""


class NoGradient(Exception):
    """A kernel that declares `backward` is cut off from autograd."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a mistyped name, with the nearest valid one."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
    advice = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
    return UsageError(f"unknown {kind} {name!r}; {advice}")
