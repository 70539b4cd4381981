"""The records of a results file, one a line. docs/results.md describes them.

Stored files must open in every later release: add fields with defaults, or raise FORMAT and migrate.
"""

from enum import StrEnum
from typing import Literal, TypeAlias

import msgspec

from rope_bench._stages.specs import SPECS

FORMAT = 1
# Of timing; a row that states none is of the first. Times by two methods are never set against each other.
METHOD = 2
XZ_MAGIC = b"\xfd7zXZ"  # how a compressed file starts

Status: TypeAlias = Literal["pass", "fail", "error", "crash", "timeout", "unsupported", "xfail"]
Cause: TypeAlias = str
CAUSES = (
    *dict.fromkeys(cause for spec in SPECS for cause in spec.causes),
    *("arithmetic-precision", "layout", "unwritten", "out-of-bounds", "input-modified", "aliasing", "state"),
    "unknown",
)
FAILING: tuple[Status, ...] = ("fail", "error", "crash", "timeout")


class Symptom(StrEnum):
    """How a case failed, before anything is known of why."""

    RAISED = "raised"
    LAUNCH_REFUSED = "launch-refused"
    NO_GRADIENT = "no-gradient"
    NOTHING = "nothing"
    SHAPE = "shape"
    DTYPE = "dtype"
    DEVICE = "device"
    NOT_IN_PLACE = "not-in-place"
    VALUES = "values"
    MODIFIED = "modified"
    STRAY = "stray"
    GUARD = "guard"
    WRAPPED_OFFSET = "wrapped-offset"
    OVERWRITTEN = "overwritten"
    FLAKY = "flaky"
    EARLIER_CALLS = "earlier-calls"
    LATE = "late"
    STALE = "stale"
    OFF_STREAM = "off-stream"
    NO_WAIT = "no-wait"
    UNJOINED = "unjoined"
    REPLAY = "replay"
    TIMED = "timed"
    LEAK = "leak"
    LIVE_KEYS = "live-keys"
    ASSUMED_ARGUMENTS = "assumed-arguments"  # it is right when the case's `arguments` are plain
    ASSUMED_POSITIONS = "assumed-positions"  # it is right while the positions stay as they were prepared
    PAST_THE_BOUND = "past-the-bound"  # no failure: its positions lie where a wrong angle could pass


EXCEPTIONS = (Symptom.RAISED, Symptom.LAUNCH_REFUSED)
# These come and go with timing, so that one pass of a similar case says nothing.
RACES = (Symptom.LATE, Symptom.OFF_STREAM, Symptom.NO_WAIT, Symptom.UNJOINED)
# These are measured as they are found, and need no diagnosis.
MISUSES = (*RACES, Symptom.STALE, Symptom.REPLAY)
WRONG_FORMS = (Symptom.NOTHING, Symptom.SHAPE, Symptom.DTYPE, Symptom.DEVICE)


class _Record(msgspec.Struct, tag_field="record", kw_only=True):
    pass


class RunRecord(_Record, tag="run", kw_only=True):
    """The first line of a file."""

    format: int = FORMAT
    command: Literal["verify", "perf", "inspect"]
    started: str
    version: str
    suites: list[str]
    plan: str  # a hash of what was asked for; the shards of one run share it
    shard: tuple[int, int] = (1, 1)
    environment: dict[str, str]
    known_failures: str = ""  # a hash of the entries, if there are any
    kernels: dict[str, str] = {}  # in older files, a hash of each file that -b names
    unread: list[str] = []  # the keys and parts of --model that may affect RoPE, but were not read


class BackendRecord(_Record, tag="backend", kw_only=True):
    """Written before a backend's rows. One that follows them takes its place."""

    backend: str
    named: bool  # asked for with -b, so that it must run
    baseline: bool = False  # only there to be measured against: no public function calls its kernel
    unavailable: str = ""  # why it cannot run here
    device: str = ""
    driver: str = ""
    library: str = ""  # the name and version of the kernel's own project
    arithmetic: str = ""
    angles: str = ""
    norm_rounding: str = ""
    interpreted: bool = False
    planned: int = 0  # the rows that this shard has for it when complete
    supported: int = 0  # the cases that it supports, over all shards
    steered: dict[str, int] = {}  # how many of those come from each grid that follows its source
    untested: list[str] = []
    uncovered: list[str] = []  # the parts of --model, and their needs, of which it supports no case
    needs: dict[str, list[int]] = {}  # the others, each with the ordinals of the cases that stand for it
    file: str = ""  # the name of its own Python file
    never_ran: list[int] | None = None  # that file's lines; known only once its rows are written
    not_tested: dict[str, list[str]] | None = None  # by the reason; None in a file that does not say
    source: str = ""  # its version: a hash of its name, its files, their flags and its library
    cases: str = ""  # a hash of its cases over all shards, in order


class Worst(msgspec.Struct, kw_only=True):
    """The element with the largest error against its bound. Values are text, as JSON has no NaN."""

    tensor: str
    index: tuple[int, ...]  # batch, seq, head, channel
    got: str
    expected: str
    bound: str

    def __str__(self) -> str:
        place = ", ".join(map(str, self.index))
        return f"{self.tensor}[{place}] is {self.got}, expected {self.expected} ± {self.bound}"


class FindingRecord(_Record, tag="finding", kw_only=True):
    """Failures of one backend that have one explanation."""

    backend: str
    status: Status
    cause: Cause
    key: str = ""  # equal for findings of the same mistake
    summary: str
    count: int
    condition: str = ""  # what sets them apart from the passes: "only when heads is not a multiple of 4"
    case: str  # the id of the shrunk case
    worst: Worst | None = None
    command: str
    declaration: str = ""  # the decorator line under which the kernel would pass
    flag: str = ""  # the same, as `--declare` takes it


class NoteRecord(_Record, tag="note", kw_only=True):
    """Something that the reader must be told: a backend was given up on, a known failure now passes."""

    backend: str = ""
    text: str


class EndRecord(_Record, tag="end", kw_only=True):
    """The last line of a run that was not interrupted."""

    seconds: float


Record: TypeAlias = RunRecord | BackendRecord | FindingRecord | NoteRecord | EndRecord

# A row is a flat object: "record": "row", these columns, every axis of its case, and its command's columns.
ROW_COLUMNS = ("backend", "device", "case", "grid", "ordinal", "status", "reason", "interpreted")
VERIFY_COLUMNS = ("max_abs_error", "max_ulp", "nmse", "bound_ratio", "precision_ratio", "cause")
SYMPTOM = "symptom"  # in the file only, for a resumed run's findings
KEY = "key"  # likewise: what names the mistake, without its figures
EXCUSED = "excused"  # in the file only: any failure of this case would have been a known one
PERF_COLUMNS = (
    "cache",
    "method",
    "bytes",
    "time_us",
    "time_low_us",
    "time_high_us",
    "gbps",
    "copy_us",
    "copy_ratio",
    "floor_us",
    "host_us",
    "timer",
    "noisy",
    "throttled",
    "above_ceiling",
)
INSPECT_COLUMNS = {
    **dict.fromkeys(("part", "module", "operand", "use", "contract", "rope", "config", "remarks"), str),
    **dict.fromkeys(
        ("layer", "min_position", "wrong_tokens", "first_wrong_token", "first_wrong_position"), int
    ),
    "magnitude": float,
}
# In the file only.
PICTURE_COLUMNS = ("expected_frequencies", "measured_frequencies", "token_positions", "token_ratios")
SAMPLE_COLUMNS = ("samples_us", "copy_samples_us")
