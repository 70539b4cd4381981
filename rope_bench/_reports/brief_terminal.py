"""A brief on a terminal: the verdict first, then why, and what is still open."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console

from rope_bench._reports.advice import choice_table
from rope_bench._reports.brief import Brief, Finding, Gap, Kernel, Time
from rope_bench._reports.briefing import KEPT_DEFAULTS
from rope_bench._reports.console import STYLES, heading, print_table, say, say_item, say_line, say_unwrapped
from rope_bench._reports.gap_words import REASONS
from rope_bench._reports.overview import finding_kind
from rope_bench._reports.speed import copy_share
from rope_bench._reports.table import Cell, Group, Table, tone_of
from rope_bench._reports.text import ABSENT, joined, measure, one_line
from rope_bench._results.reading import grouped_by
from rope_bench._wording import ITS_OWN_CHOICE, NEVER_RAN, counted

_FINDINGS_IN_FULL, _FINDINGS_NAMED = 2, 5
_FEW_KERNELS, _MOST_TIMES, _MOST_REASONS = 3, 5, 4
_GAP_COLUMNS = 90
# These narrow what a pass means for the kernel's own code, so they are never cut short.
_GRAVE = (KEPT_DEFAULTS, REASONS[NEVER_RAN], REASONS[ITS_OWN_CHOICE])
_STATUS_STYLES = {"passed": "green", "failed": "red", "incomplete": "yellow", "not run": "yellow"}
_DOUBTS = {
    "noisy": "did not settle (noisy), so the machine may have been busy",
    "throttled": "saw the device's clock drop (throttled)",
    "above ceiling": "beat a plain copy by too much to be believed",
    "launch gaps": "include the gaps between launches, as it cannot run in a graph",
}
_ORDINARY_ERROR = re.compile(r" Its largest error is \S+ \(\w+\), within its bound\.")
_BOUND = "A result's bound is the most that rounding may move it from the exact one."
_COPY = "A plain copy of the same bytes is about the fastest that RoPE can be."


def print_headline(console: Console, brief: Brief) -> None:
    say_line(console, one_line(brief.headline), f"bold {STYLES[tone_of(brief.exit_status)]}")
    for problem in brief.problems:
        say_line(console, one_line(problem), "yellow", indent=2)
    for line in brief.hardware:
        say_item(console, line)


def print_brief(console: Console, brief: Brief) -> None:
    kernels = brief.kernels
    devices = list(dict.fromkeys(kernel.device for kernel in kernels if kernel.device))
    names = Counter(kernel.name for kernel in kernels)
    titled = [(joined(k.name, k.device if names[k.name] > 1 else "", by=" on "), k) for k in kernels]
    print_headline(console, brief)
    for device, own in grouped_by(kernels, lambda kernel: kernel.device).items():
        if devices[1:]:
            heading(console, f"On {one_line(device)}" if device else "On no device")
        for kernel in own:
            _print_standing(console, kernel, len(kernels))
    caption = f"On {one_line(devices[0])}." if len(devices) == 1 else ""
    if any(kernel.status in ("passed", "incomplete") for kernel in kernels):
        caption = joined(caption, _COPY if any(kernel.times for kernel in kernels) else _BOUND, by=" ")
    if caption:
        say(console, caption, "dim", indent=2)
    print_table(console, choice_table(brief.choices))
    if devices[1:] and brief.advice and not brief.choices:
        console.print()
    for line in brief.advice:
        say_item(console, line)
    for title, kernel in titled:
        print_findings(console, title, kernel.findings)
    print_table(console, _time_table(titled))
    owners = grouped_by(((t, n) for t, k in titled for n in k.notes), lambda pair: pair[1])
    notes = [_owned(note, [title for title, _ in own], titled) for note, own in owners.items()]
    print_notes(console, [*notes, *_doubts(titled), *brief.notes])
    _print_gaps(console, [(title, kernel) for title, kernel in titled if kernel.status != "not run"])


def _owned(text: str, owners: Sequence[str], kernels: Sequence[tuple[str, Kernel]]) -> str:
    """What holds for all kernels needs no names, and what holds on all devices names no device."""
    if len(owners) == len(kernels):
        return text
    in_part = {kernel.name for title, kernel in kernels if title not in owners}
    names = (title if k.name in in_part else k.name for title, k in kernels if title in owners)
    return f"{', '.join(dict.fromkeys(names))}: {text}"


def print_notes(console: Console, notes: Sequence[str]) -> None:
    if notes:
        heading(console, "Notes")
    for note in notes:
        say_item(console, note)


def _print_standing(console: Console, kernel: Kernel, kernels: int) -> None:
    counts, (text, *message) = kernel.counts, kernel.summary.split("\n")
    if kernel.findings:
        if kernels == 1:
            return
        ran = counts.passed + counts.failed + counts.known_failures
        text = f"FAILED {counts.failed:,} of {counted(ran, 'case')}."
    elif kernel.times and kernels > 1:
        text = _ORDINARY_ERROR.sub("", text)
    say_item(console, text, f"{kernel.name} ", f"bold {_STATUS_STYLES[kernel.status]}")
    for line in message:
        say_unwrapped(console, line, indent=4)


def print_findings(console: Console, owner: str, findings: Sequence[Finding]) -> None:
    for number, finding in enumerate(findings[:_FINDINGS_IN_FULL]):
        console.print()
        say(console, f"{one_line(owner)}: {finding_kind(finding)}", "bold red")
        say_item(console, finding.summary)
        if finding.condition:
            say_item(console, f"seen: {finding.condition}")
        if finding.example and not number:
            say_item(console, f"for example: {finding.example}")
        if finding.declaration:
            say_unwrapped(console, f"if that is intended, declare it: {finding.declaration}", indent=2)
        if finding.flag:
            say_unwrapped(console, f"or pass: {finding.flag}", indent=2)
        if finding.command:
            say(console, "reproduce:", indent=2)
            say_unwrapped(console, finding.command, "cyan", indent=4)
    if rest := findings[_FINDINGS_IN_FULL:]:
        heading(console, f"{one_line(owner)} also fails in {counted(len(rest), 'other way')}")
    for finding in findings[_FINDINGS_IN_FULL:_FINDINGS_NAMED]:
        say_item(console, finding.summary, f"{finding_kind(finding)}: ", "red")
    if unnamed := findings[_FINDINGS_NAMED:]:
        say_item(console, ", ".join(map(finding_kind, unnamed)))


def _doubts(kernels: Sequence[tuple[str, Kernel]]) -> Iterator[str]:
    """One line for each kind. The tables of `--details` mark each time."""
    times = [(title, time) for title, kernel in kernels for time in kernel.times]
    for doubt, words in _DOUBTS.items():
        if owners := [title for title, time in times if doubt in time.doubts]:
            named = list(dict.fromkeys(owners))
            total = counted(sum(title in named for title, _ in times), "time")
            line = f"{len(owners)} of {total} {words}"
            yield (
                _owned(line, named, kernels)
                if len(named) <= _FEW_KERNELS
                else f"{len(named)} kernels: {line}"
            )


def _time_table(kernels: Sequence[tuple[str, Kernel]]) -> Table | None:
    """Many workloads of several kernels are left to the advice."""
    timed = [(title, kernel.times) for title, kernel in kernels if kernel.times]
    count, title = sum(len(times) for _, times in timed), "Times"
    if count > _MOST_TIMES:
        if len(timed) > 1:
            return None
        ((name, times),) = timed
        ranked = sorted(times, key=lambda time: time.copy_ratio or 0)
        timed = [(name, [ranked[n * (count - 1) // (_MOST_TIMES - 1)] for n in range(_MOST_TIMES)])]
        title += f" of {_MOST_TIMES} of its {count} workloads, from its worst to its best"
    groups = [Group(name if len(kernels) > 1 else "", list(map(_time_line, own))) for name, own in timed]
    return Table(title, ["workload", "µs", "of copy speed"], "<>>", groups)


def _time_line(time: Time) -> list[Cell]:
    share = ABSENT if time.copy_ratio is None else copy_share(time.copy_ratio)
    return [Cell(time.workload), Cell(measure(time.time_us), "warn" if time.doubts else "plain"), Cell(share)]


def _print_gaps(console: Console, kernels: Sequence[tuple[str, Kernel]]) -> None:
    """Each gap is said once, for all the kernels that have it."""
    owners: dict[Gap, list[str]] = {}
    for title, kernel in kernels:
        for gap in kernel.gaps:
            owners.setdefault(gap, []).append(title)
    # Until a kernel passes, its other gaps matter little.
    reasons = 1 if all(kernel.status == "failed" for _, kernel in kernels) else _MOST_REASONS
    roomy = len(kernels) == 1 and not any(k.times or k.findings for _, k in kernels)
    lines: list[tuple[str, int]] = []
    for titles, gaps in grouped_by(owners, lambda gap: tuple(owners[gap])).items():
        most = reasons if len(titles) == len(kernels) else int(len(kernels) <= _FEW_KERNELS)
        own = _gap_lines(gaps, most, 2 * _GAP_COLUMNS if roomy else _GAP_COLUMNS)
        lines += ((_owned(line, titles, kernels), count) for line, count in own)
    if lines:
        whole = sum(count for _, count in lines) == len(owners)
        heading(console, "Not tested" if whole else "Not tested (the main gaps)")
    for line, _ in lines:
        say_item(console, line)


def _gap_lines(gaps: Sequence[Gap], most: int, columns: int) -> Iterator[tuple[str, int]]:
    """One for each grave reason and for the first `most` others, with the number of gaps that it names."""
    by_reason = grouped_by(gaps, lambda gap: gap.why)
    slight = [why for why in by_reason if why not in _GRAVE][:most]
    for why, own in by_reason.items():
        count = len(own)
        while why in slight and count > 1 and len(_gap_line(own, count)) > columns:
            count -= 1
        if why in (*_GRAVE, *slight):
            yield _gap_line(own, count), count


def _gap_line(gaps: Sequence[Gap], count: int) -> str:
    rest = f"and {counted(len(gaps) - count, 'other gap')}" if gaps[count:] else ""
    return f"{gaps[0].why}: {joined(*(gap.what for gap in gaps[:count]), rest, by='; ')}"
