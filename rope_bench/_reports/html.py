"""The HTML report: one file that needs no network."""

import jinja2
import pandas as pd

from rope_bench._cases.case import AXES, Case
from rope_bench._reports import accuracy, overview, plots, text
from rope_bench._reports.advice import choice_table
from rope_bench._reports.failing_cases import cases_data, failing_rows
from rope_bench._reports.merged import Merged
from rope_bench._reports.speed_tables import hardware_table, throughput_tables
from rope_bench._reports.standings import summary_of
from rope_bench._reports.table import Cell, Group, Table, split_at_code

_FEATURE_AXES = [name for name, axis in AXES.items() if axis.tabulated]


def html_page(merged: Merged) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    templates.filters["split_at_code"] = split_at_code
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    if merged.answers:
        answers = [
            (answer, plots.recording_charts(answer.pictured, n)) for n, answer in enumerate(merged.answers)
        ]
        page = templates.get_template("inspection.html")
        return page.render(merged=merged, answers=answers, environments=_environments(merged))
    verified, perf = merged.rows_of("verify"), merged.rows_of("perf")
    summary, failing = summary_of(merged), failing_rows(merged.rows)
    return templates.get_template("report.html").render(
        merged=merged,
        overview=overview,
        summary=summary,
        choices=choice_table(summary.choices),
        not_tested=overview.not_tested_table(merged),
        words=text.STATUS_WORDS,
        suites=list(dict.fromkeys(suite for run in merged.files for suite in run.header.suites)),
        statuses=merged.rows["status"].value_counts().to_dict(),
        features=_feature_tables(verified),
        errors=accuracy.error_table(verified),
        precision=accuracy.precision_lines(verified),
        position_charts=plots.position_charts(verified),
        bandwidth_charts=plots.bandwidth_charts(perf),
        throughput=[table for table in throughput_tables(perf) if table],
        hardware=hardware_table(perf),
        unsupported=accuracy.unsupported_table(merged.rows),
        environments=_environments(merged),
        failing_count=len(failing),
        cases=cases_data(failing) if len(failing) else None,
    )


def _environments(merged: Merged) -> list[tuple[list[str], dict[str, str]]]:
    """Each distinct environment, after the files that were made in it."""
    files: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for run in merged.files:
        header = run.header
        shard = "shard {}/{}".format(*header.shard) if header.shard[1] > 1 else ""
        length = f"{run.end.seconds:,.1f} s" if run.end else "interrupted"
        facts = text.joined(header.command, *header.suites, shard, header.started, length)
        environment = {"rope-bench": header.version} | header.environment
        files.setdefault(tuple(environment.items()), []).append(f"{run.name}: {facts}")
    return [(names, dict(environment)) for environment, names in files.items()]


def _feature_tables(rows: pd.DataFrame) -> list[Table]:
    """One table for each kind of feature that the run varied."""
    labels = list(rows["label"].unique())
    outcomes = rows[["label", "status"]]
    kinds = {"option": _feature_options(rows)}
    for axis in (*_FEATURE_AXES, "grid"):
        values = sorted(rows[axis].unique()) if axis != "grid" else list(rows[axis].unique())
        if values != [getattr(Case(), axis, "")]:
            kinds[axis] = {value: rows[axis] == value for value in values}
    tables = []
    for kind, features in kinds.items():
        lines = [_feature_line(name, outcomes[own], labels) for name, own in features.items() if own.any()]
        tables.append(Table(kind, [kind, *labels], "<" + ">" * len(labels), [Group("", lines)]))
    return [table for table in tables if table]


def _feature_options(rows: pd.DataFrame) -> dict[str, pd.Series]:
    return {
        "q and k": rows["k_heads"] > 0,
        "partial rotation": rows["rotary_dim"] != rows["head_dim"],
        "offset span": rows["rotary_start"] > 0,
        "changed pairing": rows["output_pairing"] != rows["pairing"],
        "conjugate": rows["conjugate"],
        "in place": rows["inplace"],
        "backward": rows["backward"],
        "float32 tables": rows["table_dtype"] == "float32",
        "multi-axis": rows["sections"] != "none",
    }


def _feature_line(name: str, outcomes: pd.DataFrame, labels: list[str]) -> list[Cell]:
    statuses = dict(iter(outcomes["status"].groupby(outcomes["label"])))
    none = outcomes["status"][:0]
    return [Cell(name), *(accuracy.passed_cell(statuses.get(label, none)) for label in labels)]
