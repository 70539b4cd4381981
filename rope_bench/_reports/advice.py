"""Which kernel to take. Two kernels are weighed only on the workloads that both ran."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from rope_bench._cases.case import stages_of
from rope_bench._reports.speed import is_ranked, leaders, mode_suffix, phase_of, timed, workload_lines
from rope_bench._reports.text import listed
from rope_bench._reports.work import differences, extra_launch
from rope_bench._stages.specs import ROTATION
from rope_bench._wording import counted

Race: TypeAlias = dict[str, Any]  # one workload's rows, by kernel

_LEVEL = 1.01  # a smaller lead decides nothing
_DIFFERENCES_NAMED = 2
_PLAIN = "rope"  # the chain with nothing fused


class _Lead(NamedTuple):
    ratio: float  # how many times as fast as the rival
    rival: str
    races: list[Race]


class Choice(NamedTuple):
    sentences: str
    winners: tuple[str, ...] = ()


def choices(passed: Mapping[str, pd.DataFrame], place: str) -> Iterator[Choice]:
    """Among the kernels of one device that passed in full, each given with its rows."""
    if len(passed) < 2:
        for name in passed:
            yield Choice(f"Which to take{place}: {name}, the only one that passed in full.", (name,))
        return
    by_mode = _races(pd.concat([own.assign(label=name) for name, own in passed.items()]))
    if not by_mode:
        yield Choice(
            f"Which to take{place}: any that passed and is exact enough. "
            "`rope-bench perf` ranks those that share a workload."
        )
    for mode, races in by_mode.items():
        for winners, won in (decided := _winners(races)).items():
            scope = _scope(won, races) if len(decided) > 1 else ""
            why = _why(winners, won, mode if len(by_mode) == 1 else "")
            scope += mode if len(by_mode) > 1 else ""
            yield Choice(f"Which to take{place}{scope}: {' or '.join(winners)}. {why}", winners)


def _races(rows: pd.DataFrame) -> dict[str, list[Race]]:
    """By the words for their mode. Kernels that ran other chains on a workload are no rivals."""
    by_mode: dict[str, list[Race]] = {}
    for _, line in workload_lines(timed(rows)):
        by_task: dict[tuple[str, str], Race] = {}
        for row in filter(is_ranked, line):
            by_task.setdefault(_task(row), {})[row.label] = row
        by_mode.setdefault(mode_suffix(line[0].cache, line[0].method), []).extend(by_task.values())
    return {mode: races for mode, races in by_mode.items() if any(len(race) > 1 for race in races)}


def _task(row: Any) -> tuple[str, str]:
    """The phase and the chain: what a user needs one kernel for."""
    stages = [_PLAIN if spec is ROTATION else spec.name for spec in stages_of(row)]
    return phase_of(row), " + ".join(stages)


def _task_of(race: Race) -> tuple[str, str]:
    return _task(next(iter(race.values())))


def _winners(races: Sequence[Race]) -> dict[tuple[str, ...], list[Race]]:
    """Each task is decided by itself. What its winner does not take is decided among the others."""
    won: dict[tuple[str, ...], list[Race]] = {}
    for task in dict.fromkeys(map(_task_of, races)):
        left = [race for race in races if _task_of(race) == task]
        while left:
            best = _best(left)
            won.setdefault(best, []).extend(race for race in left if best[0] in race)
            left = [race for race in left if best[0] not in race]
    return won


def _best(races: Sequence[Race]) -> tuple[str, ...]:
    """Those that no rival beats, or else the one that is beaten by least; of these, who takes the most."""
    taken = Counter(name for race in races for name in race)
    worst = {name: min((lead.ratio for lead in _leads(name, races)), default=1.0) for name in taken}
    needed = min(1 / _LEVEL, max(worst.values()))
    unbeaten = [name for name in taken if worst[name] >= needed]
    widest = max(unbeaten, key=taken.__getitem__)
    return tuple(name for name in unbeaten if all((name in race) == (widest in race) for race in races))


def _leads(name: str, races: Sequence[Race]) -> Iterator[_Lead]:
    own = [race for race in races if name in race]
    for rival in dict.fromkeys(other for race in own for other in race if other != name):
        shared = [race for race in own if rival in race]
        yield _Lead(geometric_mean(_ratio(race[name], race[rival]) for race in shared), rival, shared)


def _ratio(row: Any, rival: Any) -> float:
    return 1.0 if len(leaders([row, rival])) > 1 else float(rival.time_us / row.time_us)


def _scope(won: Sequence[Race], races: Sequence[Race]) -> str:
    own, every = Counter(map(_task_of, won)), Counter(map(_task_of, races))
    phases = []
    for phase in dict.fromkeys(phase for phase, _ in own):
        tasks = [task for task in every if task[0] == phase]
        chains = [
            task[1] if own[task] == every[task] else f"{task[1]} in {own[task]} of {every[task]} workloads"
            for task in tasks
            if own[task]
        ]
        lost = [chain for _, chain in tasks if own[phase, chain] < every[phase, chain]]
        if lost == [_PLAIN] and not own[phase, _PLAIN] and len(chains) > 1:
            chains = ["every fused chain"]
        phases.append(f"for {phase} ({'; '.join(chains)})" if lost else f"for {phase}")
    return f" {listed(phases)}"


def _why(winners: Sequence[str], races: Sequence[Race], mode: str) -> str:
    leads = sorted(_leads(winners[0], races), key=lambda lead: lead.ratio)
    if not leads:
        return f"No other ran {'these workloads' if len(races) > 1 else 'this workload'}."
    sentences, subject = (["They are level with each other."], winners[0]) if len(winners) > 1 else ([], "It")
    named = [lead for lead in leads if lead.rival in winners]
    if closest := next((lead for lead in leads if lead.rival not in winners), None):
        place = "the fastest of the rest" if len(winners) > 1 else "its closest rival"
        sentences.append(
            f"{subject} is {closest.ratio:.2f} times as fast as {closest.rival}, {place}, "
            f"on the {counted(len(closest.races), 'workload')} that both ran{mode}."
        )
        named.append(closest)
    if unlike := [
        f"{lead.rival} {listed(work)}" for lead in named if (work := _other_work(winners[0], lead))
    ]:
        sentences.append(f"The work is not the same: {'; '.join(unlike)}.")
    return " ".join(sentences)


def _other_work(name: str, lead: _Lead) -> list[str]:
    """The chief things that the rival does otherwise."""
    work = []
    for race in lead.races:
        own, rival = race[name], race[lead.rival]
        work += [*(() if extra_launch(own) else extra_launch(rival)), *differences(rival, [own])]
    return list(dict.fromkeys(work))[:_DIFFERENCES_NAMED]
