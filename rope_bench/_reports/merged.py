"""Any number of stored files as one body of results."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import pandas as pd
from msgspec.structs import replace

from rope_bench._cases.case import AXES, Case
from rope_bench._cases.coverage import not_among
from rope_bench._errors import UsageError
from rope_bench._reports.accuracy import that_ran
from rope_bench._reports.answers import answer_of
from rope_bench._reports.speed import GRID_AND_SHAPE
from rope_bench._reports.verdict import verdict_of
from rope_bench._results.reading import StoredRun, group_shards, grouped_by, joined_rows
from rope_bench._results.records import BackendRecord, FindingRecord, NoteRecord


class Kernel(NamedTuple):
    """One kernel on one device, over all of its runs."""

    name: str
    place: str  # " on DEVICE", where the runs used several
    records: list[BackendRecord]

    @property
    def title(self) -> str:
        return self.name + self.place

    @property
    def is_available(self) -> bool:
        return not all(record.unavailable for record in self.records)


class Merged:
    """`rows` gains `command`, `run` (a number) and `label`: the backend's name, set apart from its namesakes.

    It also gains the backend's `arithmetic`, `angles`, `library` and `version`. The records carry the label
    in place of the name.
    """

    def __init__(self, files: Sequence[StoredRun], *, whole: bool = True) -> None:
        inspections = [file for file in files if file.header.command == "inspect"]
        if 0 < len(inspections) < len(files):
            raise UsageError(
                f"{inspections[0].name} is a run of inspect; report it apart from those of kernels"
            )
        self.answers = list(map(answer_of, inspections))
        runs = group_shards(files)
        self.files = [shard for shards in runs for shard in shards]
        self.verdict = verdict_of(files, whole=whole)
        self.headline = self.answers[0].headline if len(self.answers) == 1 else self.verdict.headline
        self.findings: list[FindingRecord] = []
        self.names: dict[str, str] = {}  # of the backends, by their labels
        frames, backends, notes = [], [], []
        for number, (shards, label) in enumerate(zip(runs, _labels(runs), strict=True)):
            command, rows, records = shards[0].header.command, joined_rows(shards), _backends(shards)
            named = rows["backend"].map(label).fillna(rows["backend"]).astype("str")
            described = {
                name: rows["backend"].map({record.backend: getattr(record, name) for record in records})
                for name in ("arithmetic", "angles", "library")
            }
            described["version"] = rows["backend"].map({record.backend: record.source for record in records})
            frames.append(rows.assign(run=number, command=command, label=named, **described))
            if not inspections:
                records = [_with_gaps(record, rows, shards[0].header.suites) for record in records]
            backends += [(command, replace(record, backend=label[record.backend])) for record in records]
            self.names |= {own: name for name, own in label.items()}
            self.findings += [replace(f, backend=label.get(f.backend, f.backend)) for f in _findings(shards)]
            notes += [replace(n, backend=label.get(n.backend, n.backend)) for s in shards for n in s.notes]
        self.rows = pd.concat(frames, ignore_index=True)
        distinct = {
            repr(replace(b, planned=0, supported=0, source="", named=False, needs={})): b for _, b in backends
        }
        self.backends = list(distinct.values())
        self.kernels = _kernels(self.backends)
        notes += _version_notes(backends)
        self.notes = list({(note.backend, note.text): note for note in notes}.values())

    def rows_of(self, command: str) -> pd.DataFrame:
        chosen = self.rows["command"] == command
        return self.rows if chosen.all() else self.rows[chosen]


class _Entry(NamedTuple):
    """A backend's part in one run."""

    run: int
    kind: tuple[str, ...]  # the command and its modes of timing, which tables keep apart by themselves
    file: str
    record: BackendRecord
    workloads: set[tuple[object, ...]]

    @property
    def version(self) -> Hashable:
        return (self.record.source, self.record.library) if self.record.source else self.run


def _backends(shards: Sequence[StoredRun]) -> list[BackendRecord]:
    """A line never ran only if no shard ran it."""
    records = [record for shard in shards for record in shard.backends]
    unseen: dict[str, set[int]] = {}
    for record in records:
        lines = set(record.never_ran or ())
        unseen[record.backend] = unseen.get(record.backend, lines) & lines
    return [r if r.never_ran is None else replace(r, never_ran=sorted(unseen[r.backend])) for r in records]


def _with_gaps(record: BackendRecord, rows: pd.DataFrame, suites: Sequence[str]) -> BackendRecord:
    """The first release did not store what was not tested, but its rows show most of it."""
    if record.not_tested is not None or record.unavailable:
        return record
    axes = that_ran(rows[rows["backend"] == record.backend])[list(AXES)]
    cases = [Case(**dict(zip(AXES, values, strict=True))) for values in axes.itertuples(index=False)]
    return replace(record, not_tested=not_among(cases, suites))


def _kernels(backends: Sequence[BackendRecord]) -> list[Kernel]:
    shown = (record for record in backends if record.named or not record.unavailable)
    kernels = grouped_by(shown, lambda record: (plain_name(record.backend, record.device), record.device))
    several = len({device for _, device in kernels if device}) > 1
    return [
        Kernel(name, f" on {device}" if device and several else "", records)
        for (name, device), records in kernels.items()
    ]


def plain_name(label: str, device: str) -> str:
    """For a place where the device is named already."""
    return label.removesuffix(f" ({device})")


def _kind(shards: Sequence[StoredRun]) -> tuple[str, ...]:
    timings = (shard.rows for shard in shards if "cache" in shard.rows)
    modes = {f"{mode}" for rows in timings for mode in zip(rows["cache"], rows["method"], strict=True)}
    return shards[0].header.command, *sorted(modes)


def _entries(runs: Sequence[Sequence[StoredRun]]) -> Iterator[_Entry]:
    for number, shards in enumerate(runs):
        ran = that_ran(joined_rows(shards))
        available = {record.backend: record for record in _backends(shards) if not record.unavailable}
        for name, record in available.items():
            workloads = ran.loc[ran["backend"] == name, GRID_AND_SHAPE].itertuples(index=False, name=None)
            yield _Entry(number, _kind(shards), shards[0].name, record, set(workloads))


def _labels(runs: Sequence[Sequence[StoredRun]]) -> list[dict[str, str]]:
    """Namesakes are told apart by their device, or else by their file."""
    labels = [{record.backend: record.backend for record in _backends(shards)} for shards in runs]
    for namesakes in grouped_by(_entries(runs), lambda entry: (entry.kind, entry.record.backend)).values():
        on_devices = grouped_by(namesakes, lambda entry: entry.record.device).values()
        kernels = [kernel for entries in on_devices for kernel in _rivals(entries)]
        uses = Counter(mark for first, *_ in kernels for mark in (first.record.device, first.file))
        for first, *rest in kernels if len(kernels) > 1 else ():
            marks = (mark for mark in (first.record.device, first.file) if mark and uses[mark] == 1)
            mark = next(marks, f"run {first.run + 1}")
            for entry in (first, *rest):
                labels[entry.run][entry.record.backend] += f" ({mark})"
    return labels


def _rivals(namesakes: list[_Entry]) -> list[list[_Entry]]:
    """The runs of one name on one device are one kernel, unless two versions of it meet on a workload."""
    if all(a.version == b.version or not a.workloads & b.workloads for a, b in combinations(namesakes, 2)):
        return [namesakes]
    return list(grouped_by(namesakes, lambda entry: entry.version).values())


def _version_notes(backends: Sequence[tuple[str, BackendRecord]]) -> Iterator[NoteRecord]:
    """Each record is given after its run's command."""
    known = ((command, record) for command, record in backends if record.source)
    for (_, label), own in grouped_by(known, lambda pair: (pair[0], pair[1].backend)).items():
        if (count := len({record.source for _, record in own})) > 1:
            yield NoteRecord(backend=label, text=f"its results here come from {count} versions of its source")


def _findings(shards: Sequence[StoredRun]) -> list[FindingRecord]:
    """Each shard diagnoses its own failures; those with one explanation become one finding."""
    merged: list[FindingRecord] = []
    for shard in shards:
        # What one shard keeps apart stays apart.
        unmatched = list(range(len(merged)))
        for finding in shard.findings:
            match = next((place for place in unmatched if _alike(merged[place], finding)), None)
            if match is None:
                merged.append(finding)
                continue
            unmatched.remove(match)
            known = merged[match]
            condition = _either(known.condition, finding.condition)
            merged[match] = replace(known, count=known.count + finding.count, condition=condition)
    return merged


def _alike(a: FindingRecord, b: FindingRecord) -> bool:
    if (a.backend, a.status, a.cause, a.declaration) != (b.backend, b.status, b.cause, b.declaration):
        return False
    return a.case == b.case or (a.key != "" and a.key == b.key)


def _either(known: str, other: str) -> str:
    """A condition that holds for the failures of both shards."""
    if not (known and other):
        return ""
    return "; or ".join(dict.fromkeys([*known.split("; or "), other]))
