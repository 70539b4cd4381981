"""Device against device: which is faster, by how much, and what only one of them timed."""

from collections import Counter
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

import pandas as pd

from rope_bench._reports import speed
from rope_bench._reports.accuracy import that_ran
from rope_bench._reports.table import Cell, Group
from rope_bench._reports.text import joined, listed, measure
from rope_bench._results.reading import grouped_by
from rope_bench._wording import counted

_LEVEL = 1.03  # two cards of one kind differ by this much
_MOST_LOST = 1 / 5  # of the workloads, by a device that is called faster


class Workload(NamedTuple):
    heading: str
    rows: dict[str, list[Any]]  # by device, in the order of the files

    @property
    def example(self) -> Any:
        return next(iter(self.rows.values()))[0]

    def best(self, device: str) -> Any:
        return speed.fastest(self.rows.get(device, []))


class Devices(NamedTuple):
    """The workloads that ran on each device."""

    names: list[str]
    workloads: list[Workload]

    @property
    def shared(self) -> list[Workload]:
        return [own for own in self.workloads if sum(own.best(name) is not None for name in self.names) > 1]

    @property
    def baseline(self) -> str:
        """The first of the devices that share the most workloads."""
        shared = self.shared
        return max(self.names, key=lambda name: sum(own.best(name) is not None for own in shared))


def devices_of(rows: pd.DataFrame) -> Devices | None:
    """None unless these rows of `perf` come from several devices."""
    machines = speed.machines(ran := that_ran(rows))
    if len(machines) < 2:
        return None
    names = [name for name, _ in machines]
    machine_of = {run: name for name, own in machines for run in own["run"].unique()}
    workloads = []
    for heading, line in speed.workload_lines(ran):
        on_device = grouped_by(line, lambda row: machine_of[row.run])
        workloads.append(Workload(heading, {name: on_device[name] for name in names if name in on_device}))
    return Devices(names, workloads)


def hardware_sentences(rows: pd.DataFrame) -> list[str]:
    """Each device against the baseline, phase by phase, from the rows of `perf`. Nothing for one device."""
    if not (devices := devices_of(rows)):
        return []
    baseline = devices.baseline
    return [line for name in devices.names if name != baseline for line in _against(devices, name, baseline)]


def _against(devices: Devices, device: str, baseline: str) -> Iterator[str]:
    shared = [own for own in devices.workloads if own.best(device) and own.best(baseline)]
    if not shared:
        yield f"{baseline} and {device} cannot be compared. {_why_unshared(devices, baseline, device)}"
        return
    phases = grouped_by(shared, lambda own: speed.phase_of(own.example))
    for phase, of_phase in phases.items():
        modes = grouped_by(of_phase, lambda own: speed.mode_suffix(own.example.cache, own.example.method))
        for mode, workloads in modes.items():
            pairs = [(own.best(baseline), own.best(device)) for own in workloads]
            yield f"For {phase}, {_lead(pairs, baseline, device, mode)}"
    for phase in (speed.DECODING, speed.PREFILL):
        if phase not in phases:
            yield f"For {phase}, {baseline} and {device} cannot be compared. They share no such workload."
    if caution := _unequal_field(shared, baseline, device):
        yield caution


def _lead(pairs: list[tuple[Any, Any]], baseline: str, device: str, mode: str) -> str:
    ratios = [first.time_us / second.time_us for first, second in pairs]
    faster, slower = device, baseline
    if geometric_mean(ratios) < 1:
        faster, slower, ratios = baseline, device, [1 / ratio for ratio in ratios]
    mean = geometric_mean(ratios)
    answer = f"{faster} is {measure(mean)} times as fast as {slower}."
    if mean < _LEVEL:
        answer = f"{faster} and {slower} are level, within {_LEVEL - 1:.0%}."
    if (lost := sum(ratio < 1 / _LEVEL for ratio in ratios)) > _MOST_LOST * len(ratios):
        won = sum(ratio > _LEVEL for ratio in ratios)
        wins = f"{faster} leads in {counted(won, 'workload')}, and {slower} in {lost:,}."
        answer = f"the faster device depends on the workload. {wins} On average, {answer}"
    basis = f"That is on 1 workload{mode}."
    if len(ratios) > 1:
        span = f"from {measure(min(ratios))} to {measure(max(ratios))} times"
        basis = f"That is the geometric mean of {len(ratios):,} workloads{mode}; they range {span}."
    doubted = sum(any(row.noisy or row.throttled for row in pair) for pair in pairs)
    doubt = f"Times are noisy or throttled in {counted(doubted, 'workload')}." if doubted else ""
    return joined(answer, basis, doubt, by=" ")


def _why_unshared(devices: Devices, *pair: str) -> str:
    rows = [[row for own in devices.workloads if (row := own.best(name))] for name in pair]
    remedy = "Run the same `rope-bench perf` command on both."
    if not all(rows):
        return f"{pair[rows.index([])]} has no time that can be ranked."
    methods, caches = ([{getattr(row, name) for row in own} for own in rows] for name in ("method", "cache"))
    if methods[0].isdisjoint(methods[1]):
        earlier = pair[0] if min(methods[0]) < min(methods[1]) else pair[1]
        return f"They share no workload, as {earlier} was timed by an {speed.EARLIER}. {remedy}"
    if caches[0].isdisjoint(caches[1]):
        return f"They share no workload, as they were timed with different `--cache` modes. {remedy}"
    return f"They share no workload: their suites or sizes differ. {remedy}"


def _unequal_field(shared: list[Workload], *pair: str) -> str:
    """Where a device's best kernel never ran on the other as it is, the lead may be that kernel's."""
    reasons, changed = list[str](), list[str]()
    for device, other in (pair, pair[::-1]):
        elsewhere = {(row.backend, row.version) for own in shared for row in own.rows[other]}
        best = dict.fromkeys((own.best(device).backend, own.best(device).version) for own in shared)
        names, known = [kernel[0] for kernel in best if kernel not in elsewhere], dict(elsewhere)
        changed += (name for name in names if name in known)
        if lone := [name for name in dict.fromkeys(names) if name not in known]:
            reasons.append(f"{listed(lone)} ran only on {device}")
    if changed:
        reasons.append(f"{listed(list(dict.fromkeys(changed)))} had other source code or libraries on each")
    return (
        f"Take care: the kernels differ too, not only the devices. Of the fastest, {'; '.join(reasons)}."
        if reasons
        else ""
    )


def missing_workloads(rows: pd.DataFrame) -> Iterator[Group]:
    """For each device, the workloads of `perf` that only others ran."""
    if not (devices := devices_of(rows)):
        return
    for name in devices.names:
        lacking = (own for own in devices.workloads if name not in own.rows)
        by_owners = grouped_by(lacking, lambda own: listed(list(own.rows)))
        if lines := [[Cell(f"timed only on {owners}"), _counts(own)] for owners, own in by_owners.items()]:
            yield Group(name, lines)


def _counts(workloads: list[Workload]) -> Cell:
    phases = Counter(speed.phase_of(own.example) for own in workloads)
    counts = listed([f"{counted(count, 'workload')} of {phase}" for phase, count in phases.items()])
    return Cell(counts, detail="; ".join(dict.fromkeys(own.example.grid for own in workloads)))
