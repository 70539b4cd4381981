"""Which kernel to take. Two kernels are weighed only on the workloads that both ran."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from rope_bench._cases.case import stages_of
from rope_bench._reports.brief import Choice
from rope_bench._reports.speed import is_ranked, leaders, mode_suffix, phase_of, timed, workload_lines
from rope_bench._reports.table import Cell, Group, Table
from rope_bench._reports.text import ABSENT, listed
from rope_bench._reports.work import differences, extra_launch
from rope_bench._results.reading import grouped_by
from rope_bench._stages.specs import ROTATION

Race: TypeAlias = dict[str, Any]  # one workload's rows, by kernel

_LEVEL = 1.01  # a smaller lead decides nothing
_DIFFERENCES_NAMED = 2
_LEAD = (
    "lead: how many times as fast as the next best, on the workloads that both ran. "
    "Times too close to tell apart count as equal."
)
_CHAIN_WORDS = {ROTATION.name: "rope", "store": "cache store"}


class _Lead(NamedTuple):
    ratio: float  # how many times as fast as the rival
    rival: str
    races: list[Race]


def choices(passed: Mapping[str, pd.DataFrame], device: str) -> list[Choice]:
    """Among the kernels of one device that passed in full, each given with its rows."""
    rows = pd.concat([own.assign(label=name) for name, own in passed.items()])
    found = [choice for task, races in _races(rows).items() for choice in _choices_for(device, task, races)]
    return found if any(choice.next_best or choice.take[1:] for choice in found) else []


def choice_table(choices: Sequence[Choice]) -> Table:
    by_device = grouped_by(choices, lambda choice: choice.device)
    groups = [
        Group(f"on {d}" if len(by_device) > 1 else "", [*map(_line, own)]) for d, own in by_device.items()
    ]
    captions = [_LEAD] if any(choice.next_best for choice in choices) else []
    unlike: dict[str, dict[str, None]] = {}
    for rival, work in (pair for choice in choices for pair in choice.other_work.items()):
        unlike.setdefault(rival, {}).update(dict.fromkeys(work))
    if unlike:
        sentences = (f"{rival} {listed(list(work))}" for rival, work in unlike.items())
        captions.append(f"* The work is not the same: {'; '.join(sentences)}.")
    return Table("Which to take", ["for", "take", "next best", "lead"], "<<<>", groups, captions, "device")


def _line(choice: Choice) -> list[Cell]:
    return [
        Cell(choice.task + (" *" if choice.other_work else "")),
        Cell(" or ".join(choice.take), "good"),
        Cell(choice.next_best or ABSENT),
        Cell(ABSENT if choice.lead is None else f"{choice.lead:.2f}×"),
    ]


def _races(rows: pd.DataFrame) -> dict[str, list[Race]]:
    """By task. Kernels that ran other chains on a workload are no rivals."""
    by_task: dict[str, list[Race]] = {}
    for _, line in workload_lines(timed(rows)):
        for task, rivals in grouped_by(filter(is_ranked, line), _task).items():
            by_task.setdefault(task, []).append({row.label: row for row in rivals})
    return by_task


def _task(row: Any) -> str:
    """The phase, the chain and the mode: what a user needs one kernel for."""
    chain = " + ".join(_CHAIN_WORDS.get(spec.name, spec.name) for spec in stages_of(row))
    return f"{phase_of(row)}: {chain}{mode_suffix(row.cache, row.method)}"


def _choices_for(device: str, task: str, races: Sequence[Race]) -> Iterator[Choice]:
    """The workloads that the winner does not take are decided among the others."""
    left = list(races)
    while left:
        winners = _best(left)
        won = [race for race in left if winners[0] in race]
        left = [race for race in left if winners[0] not in race]
        share = f", in {len(won)} of {len(races)} workloads" if len(won) < len(races) else ""
        leads = sorted(_leads(winners[0], won), key=lambda lead: lead.ratio)
        closest = next((lead for lead in leads if lead.rival not in winners), None)
        named = (lead for lead in leads if lead is closest or lead.rival in winners)
        yield Choice(
            device=device,
            task=task + share,
            take=list(winners),
            next_best=closest.rival if closest else "",
            lead=closest.ratio if closest else None,
            other_work={lead.rival: work for lead in named if (work := _other_work(winners[0], lead))},
        )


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


def _other_work(name: str, lead: _Lead) -> list[str]:
    """The chief things that the rival does otherwise."""
    work = []
    for race in lead.races:
        own, rival = race[name], race[lead.rival]
        work += [*(() if extra_launch(own) else extra_launch(rival)), *differences(rival, [own])]
    return list(dict.fromkeys(work))[:_DIFFERENCES_NAMED]
