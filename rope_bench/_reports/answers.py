"""What a run of `inspect` says, in the words that the terminal and the exports share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from rope_bench._reports import text
from rope_bench._reports.table import Cell, Group, Table, Tone
from rope_bench._reports.verdict import verdict_of
from rope_bench._results.reading import StoredRun
from rope_bench._results.records import KEY
from rope_bench._stages.explanation import numbered
from rope_bench._stages.specs import PRECISION
from rope_bench._wording import counted

_MOST_PICTURED = 4
_ALLOWANCES = {
    "arithmetic=native": "rounding at every step",
    "angles=float32": "angles that lose accuracy as the position grows",
    "angles=fast": "rough sines, of angles that lose accuracy as the position grows",
}


class Mistake(NamedTuple):
    cause: str
    sentence: str
    facts: list[tuple[str, str]]


@dataclass(frozen=True)
class Answer:
    headline: str
    tone: Tone
    mistakes: list[Mistake]
    lines: list[str]  # what was measured
    config: str  # the keys that give it
    remarks: list[str]  # what was not settled
    uses: Table | None
    pictured: list[tuple[str, Any]]  # rows, each with a title


def answer_of(run: StoredRun) -> Answer:
    rows, verdict, model = run.rows, verdict_of([run]), "".join(run.header.suites)
    remarks = [
        *verdict.problems,
        *dict.fromkeys(line for own in rows["remarks"] for line in own.splitlines()),
    ]
    word = verdict.headline.partition(":")[0]
    if rows.empty:
        return Answer(verdict.headline, verdict.tone, [], [], "", remarks, None, [])
    if rows["grid"].iloc[0] == "model":
        return _of_model(rows, word, verdict.tone, remarks)
    row: Any = next(rows.itertuples())
    if row.status == "unsupported":
        headline = f"CANNOT TELL: {row.reason}"
    elif model:
        part = "" if row.part in ("text", "transformer") else f" ({row.part})"
        verb = "has" if row.status == "pass" else "does not have"
        headline = f"{word}: {row.backend} {verb} the RoPE of {model}{part}"
        if row.status == "pass" and row.reason:
            headline += f", but {row.reason}"
    else:
        headline = f"{word}: {'a' if row.status == 'pass' else 'no'} RoPE fits {row.backend}"
    sizes = f"{row.batch:,} × {counted(row.seq, 'token')}, {counted(row.heads, 'head')} of {row.head_dim}"
    lines = [row.rope, _precision(rows), f"Read as {sizes}, {_positions(rows)}."]
    mistakes = [Mistake(row.cause, row.reason, _facts(row))] if row.status == "fail" else []
    pictured = [(row.case, row)] if len(row.token_ratios) else []
    return Answer(
        headline, verdict.tone, mistakes, [*filter(None, lines)], row.config, remarks, None, pictured
    )


def _positions(rows: pd.DataFrame) -> str:
    first, last = rows["min_position"].min(), rows["max_position"].max()
    return f"at position {first:,}" if first == last else f"at positions {first:,} to {last:,}"


def _precision(rows: pd.DataFrame) -> str:
    passed = rows[rows["status"] == "pass"]
    if passed.empty:
        return ""
    # Each term's loosest value is the one that all rows meet.
    terms = {term for contract in passed["contract"] for term in contract.split()}
    loosest = [
        next(filter(terms.__contains__, (f"{term}={value}" for value in reversed(values))), "")
        for term, values in PRECISION.items()
    ]
    allowed = ", and for ".join(_ALLOWANCES[term] for term in loosest if term in _ALLOWANCES)
    subject = "It meets" if len(passed) == len(rows) else "The rest meets"
    return (
        f"{subject} {text.joined(*loosest, by=' ')} in {' and '.join(passed['dtype'].unique())}, "
        f"with a largest error of {text.error_size(passed['max_abs_error'].max())}."
    ) + (f" That allows for {allowed}." if allowed else "")


def _facts(row: Any) -> list[tuple[str, str]]:
    if pd.isna(row.first_wrong_token):
        return []
    excess = f"up to {text.ratio(row.bound_ratio)} times what rounding allows"
    return [
        ("first wrong", f"token {row.first_wrong_token:,}, at position {row.first_wrong_position:,}"),
        ("wrong tokens", f"{row.wrong_tokens:,} of {row.batch * row.seq:,}"),
        ("largest error", f"{text.error_size(row.max_abs_error)}; {excess}"),
    ]


def _of_model(rows: pd.DataFrame, word: str, tone: Tone, remarks: list[str]) -> Answer:
    failing, passed = rows[rows["status"] == "fail"], rows[rows["status"] == "pass"]
    how = (
        f"does not rotate as its config says in {len(failing):,} of"
        if len(failing)
        else "rotates as its config says in"
    )
    headline = f"{word}: {rows['backend'].iloc[0]} {how} {counted(len(rows), 'recording')}"
    mistakes, pictured = [], []
    for _, own in sorted(failing.groupby(["cause", KEY], sort=False), key=lambda group: -len(group[1])):
        row: Any = next(own.sort_values("max_position", ascending=False, kind="stable").itertuples())
        where = f"{' and '.join(own['operand'].unique())} of {numbered('layer', own['layer'].tolist())}"
        facts = [("where", f"{where}, in {', '.join(own['use'].unique())}")]
        facts.append(("first wrong", f"position {own['first_wrong_position'].min():,}"))
        mistakes.append(Mistake(row.cause, row.reason, facts))
        pictured.append((row.case, row))
    lines = []
    for rope, own in passed[passed["use"] == "prefill"].groupby("rope", sort=False):
        lines.append(
            f"{numbered('layer', own['layer'].tolist()).capitalize()}: {str(rope) or 'No rotation.'}"
        )
    for _, own in passed[(passed["use"] == "end") & (passed["rope"] != "")].groupby("rope", sort=False):
        pictured.append(((row := next(own.itertuples())).case, row))
    uses = [
        [
            Cell(str(use)),
            Cell(_positions(own).removeprefix("at positions ")),
            Cell(
                f"{(own['status'] == 'pass').sum()}/{len(own)}",
                "bad" if (own["status"] == "fail").any() else "good",
            ),
            Cell(text.ratio(own["bound_ratio"].max())),
        ]
        for use, own in rows.groupby("use", sort=False)
    ]
    table = Table("Uses", ["use", "positions", "passed", "error ÷ bound"], "<<>>", [Group("", uses)])
    reach = f"It was run {_positions(rows)}, in these ways: {', '.join(rows['use'].unique())}."
    lines = [*lines, *filter(None, [_precision(rows)]), reach]
    return Answer(headline, tone, mistakes, lines, "", remarks, table, pictured[:_MOST_PICTURED])
