"""The planted faults that installed packages offer, through the entry-point group `rope_bench.faults`."""

from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Literal

import msgspec

from rope_bench._errors import UsageError
from rope_bench._results.records import Cause


class Fault(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str  # as in `-b fault:NAME`
    kind: str
    cause: Cause  # what a diagnosis should name
    description: str
    device: Literal["cpu", "gpu"] | None = None  # the only kind on which it can run
    limits: bool = False  # it shows only on cases like those of the `limits` suite
    timed: bool = False  # it shows only while it is timed
    twin: str = ""  # a kernel that does the same thing rightly, and must pass


def planted_faults(names: Sequence[str] = ()) -> list[Fault]:
    """Those named, or all."""
    listed = [fault for entry in entry_points(group="rope_bench.faults") for fault in entry.load()]
    known = {fault.name: fault for fault in msgspec.convert(listed, list[Fault])}
    for name in names:
        if name not in known:
            raise UsageError.unknown("fault", name, known)
    return [known[name] for name in dict.fromkeys(names) or known]
