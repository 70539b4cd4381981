"""Rewrites the manual's figures from the runs in results/, and from the code: python docs/figures.py

A figure is a link to its run, whose title says what to take from which rows:
    [12 of 12](results/run.jsonl.xz "passed backend=cuda dtype=float16;bfloat16")
A table lies between two comments. Any other condition than COLUMN=VALUES is a query for pandas:
    <!-- table shares run.jsonl.xz bytes>1e7 --> ... <!-- end -->
The tables of parameters and options, and the count of planted faults, name a TOML file in place of a run.
"""

import json
import re
import shlex
import tomllib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import pandas as pd

from rope_bench import load_results
from rope_bench._bindings.declaration import Declaration
from rope_bench._bindings.parameters import PARAMETERS

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/*.md"), *ROOT.glob("results/*/*.md")])
_FIGURE = re.compile(r'\[[^\]]*\](\(([\w./-]+\.(?:jsonl\.xz|csv|toml)) "(\w+)([^"]*)"\))')
_TABLE = re.compile(r"(<!-- table (\w+) (\S+)(.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_WORKLOAD = ["grid", "batch", "seq", "heads", "k_heads", "head_dim"]
_OURS = ("cuda", "triton", "opencl")


@cache
def _run(path: Path) -> pd.DataFrame:
    """A CSV file is from benchmarks/."""
    return pd.read_csv(path) if path.suffix == ".csv" else load_results(path).query("status != 'unsupported'")


def _is_earlier(rows: pd.DataFrame) -> bool:
    return "method" in rows and bool(((rows["method"] == 1) & (rows["cache"] != "between")).any())


def _rows(path: Path, conditions: str) -> Any:
    if path.suffix == ".toml":
        return tomllib.loads(path.read_text(encoding="utf-8"))
    rows = _run(path.resolve())
    for condition in shlex.split(conditions):
        if match := re.fullmatch(r"(\w+)=(.*)", condition):
            rows = rows[rows[match[1]].astype(str).isin(match[2].split(";"))]
        else:
            rows = rows.query(condition)
    if rows.empty:
        raise ValueError(f"{path} has no row with{conditions}")
    return rows


def _span(values: "pd.Series[float]", digits: int = 2) -> str:
    return " to ".join(dict.fromkeys(f"{value:.{digits}f}" for value in (values.min(), values.max())))


def _workloads(rows: pd.DataFrame) -> Iterator[tuple[list[str], pd.DataFrame]]:
    """The cells that name each workload, and its rows by backend."""
    for (grid, batch, seq, heads, k_heads, width), own in rows.groupby(_WORKLOAD, sort=False):
        yield [str(grid), f"{batch} × {seq}, {heads} + {k_heads} × {width}"], own.set_index("backend")


def _best_peer(own: pd.DataFrame) -> Any:
    peers = own.drop(list(_OURS), errors="ignore").query("status == 'pass'")
    return next(peers.nsmallest(1, "time_us").itertuples(), None)


def _leads(rows: pd.DataFrame) -> "pd.Series[float]":
    """In each workload that has a peer, how many times as fast `cuda` is as the fastest."""
    with_ours = (own for _, own in _workloads(rows) if "cuda" in own.index)
    pairs = ((_best_peer(own), own.at["cuda", "time_us"]) for own in with_ours)
    return pd.Series([peer.time_us / ours for peer, ours in pairs if peer])


def _by_backend(rows: pd.DataFrame, column: str, digits: int) -> Iterator[list[str]]:
    backends = list(rows["backend"].unique())
    limit = "floor" if column == "time_us" and rows["floor_us"].notna().any() else "copy"
    yield ["workload", "shape", f"{limit} µs", *(f"`{name}`" for name in backends)]
    for names, own in _workloads(rows):
        timed = own[own["status"] == "pass"]
        cells = dict.fromkeys(own.index, "wrong") | {
            name: f"{row[column]:.{digits}f}{', noisy' * row['noisy']}" for name, row in timed.iterrows()
        }
        least = timed[f"{limit}_us"].iloc[0]
        yield [
            *names,
            f"{least:#.3g}".rstrip(".") if least > 0 else "",
            *(cells.get(name, "") for name in backends),
        ]


def _in_a_layer(rows: pd.DataFrame) -> Iterator[list[str]]:
    backends = list(rows["backend"].unique())
    yield ["chain", "tokens", *(f"`{name}`" for name in backends)]
    for (chain, tokens), own in rows.groupby(["grid", "batch"], sort=False):
        cells = {row.backend: f"{row.layer_us:.2f} / {row.time_us:.2f}" for row in own.itertuples()}
        yield [str(chain), str(tokens), *(cells.get(name, "") for name in backends)]


def _against_peers(rows: pd.DataFrame) -> Iterator[list[str]]:
    yield ["workload", "shape", "`cuda`", "`triton`", "the fastest peer", "`cuda`'s lead"]
    for names, own in _workloads(rows):
        peer, decodes = _best_peer(own), own["seq"].iloc[0] == 1
        shown = own["time_us"].map("{:.2f} µs".format) if decodes else own["copy_ratio"].map("{:.3f}".format)
        if peer is None:
            yield [*names, shown["cuda"], shown["triton"], "", ""]
            continue
        lead = f"{peer.time_us / own.at['cuda', 'time_us']:.2f}×"
        yield [*names, shown["cuda"], shown["triton"], f"{shown[peer.Index]}, `{peer.Index}`", lead]


def _both_passes(rows: pd.DataFrame) -> pd.DataFrame:
    """The times of each workload's forward and backward passes, added up."""
    model = rows["grid"].str.rpartition(", ")[0]
    sums = rows.groupby([model.rename("grid"), *_WORKLOAD[1:], "backend"], sort=False)
    both = sums.agg({"time_us": "sum", "copy_us": "sum", "noisy": "any", "status": "first"}).reset_index()
    return both.assign(copy_ratio=both["copy_us"] / both["time_us"])


def _in_a_model(rows: pd.DataFrame) -> Iterator[list[str]]:
    ways = ["as it is", "patch", "Liger", "torch.compile", "patch + torch.compile"]
    yield ["workload", *ways]
    for workload, own in rows.groupby("workload", sort=False):
        cells = {row.way: f"{row.ms:,.1f} ms, {row.peak_mib / 1024:.2f} GiB" for row in own.itertuples()}
        yield [str(workload), *(cells.get(way, "") for way in ways)]


def _require_same(described: Iterable[str], in_code: Iterable[str]) -> None:
    if differing := set(described) ^ set(in_code):
        raise ValueError(f"docs/meanings.toml and the code differ in {', '.join(sorted(differing))}")


def _ticked(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _parameters(meanings: dict[str, dict[str, str]]) -> Iterator[list[str]]:
    _require_same(" ".join(meanings["parameters"]).split(), PARAMETERS)
    marks = {"call": "", "both": "†", "constructor": "‡"}
    yield ["parameter", "value", "also named"]
    for names, meaning in meanings["parameters"].items():
        rows = {name: PARAMETERS[name] for name in names.split()}
        others = [_ticked(row.elsewhere.split()) for row in rows.values() if row.elsewhere]
        others += [
            f"its opposite is {_ticked(row.opposite.split())}" for row in rows.values() if row.opposite
        ]
        ours = ", ".join(f"`{name}`{marks[row.where]}" for name, row in rows.items())
        yield [ours, meaning, "; ".join(others)]


def _choices(kind: Any) -> list[Any]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [False, True] if kind is bool else [value for part in get_args(kind) for value in _choices(part)]


def _options(meanings: dict[str, dict[str, str]]) -> Iterator[list[str]]:
    defaults, kinds = (
        {option.name: option.default for option in fields(Declaration)},
        get_type_hints(Declaration),
    )
    _require_same(meanings["options"], defaults)
    yield ["option", "values, the default first", "meaning"]
    for name, meaning in meanings["options"].items():
        values = dict.fromkeys([defaults[name], *_choices(kinds[name])])
        shown = (json.dumps(value) if isinstance(value, str | tuple) else repr(value) for value in values)
        yield [f"`{name}`", _ticked(shown), meaning]


FIGURES: dict[str, Callable[[Any], str]] = {
    "faults": lambda catalogue: str(sum(map(len, catalogue.values()))),
    "passed": lambda rows: f"{(rows['status'] == 'pass').sum():,} of {len(rows):,}",
    "share": lambda rows: _span(rows["copy_ratio"]),
    "host": lambda rows: _span(rows["host_us"].quantile([0.5]), 1),
    "method": lambda rows: "back to back" if _is_earlier(rows) else "between other kernels",
    "gap": lambda rows: f"{(rows['time_us'] - rows['layer_us']).abs().median():.2f}",
    "both": lambda rows: _span(_both_passes(rows)["copy_ratio"]),
    "gain": lambda rows: _span(rows["speed_up"]),
    "lead": lambda rows: _span(_leads(rows)),
}
TABLES: dict[str, Callable[[Any], Iterator[list[str]]]] = {
    "parameters": _parameters,
    "options": _options,
    "shares": lambda rows: _by_backend(rows, "copy_ratio", 3),
    "times": lambda rows: _by_backend(rows, "time_us", 2),
    "peers": _against_peers,
    "layer": _in_a_layer,
    "training": lambda rows: _by_backend(_both_passes(rows), "copy_ratio", 3),
    "model": _in_a_model,
}


def regenerated(page: Path) -> str:
    def figure(found: re.Match[str]) -> str:
        return f"[{FIGURES[found[3]](_rows(page.parent / found[2], found[4]))}]{found[1]}"

    def table(found: re.Match[str]) -> str:
        heading, *lines = TABLES[found[2]](_rows(page.parent / found[3], found[4]))
        body = "".join(f"| {' | '.join(line)} |\n" for line in (heading, ["---"] * len(heading), *lines))
        return f"{found[1]}\n{body}\n{found[5]}"

    return _TABLE.sub(table, _FIGURE.sub(figure, page.read_text(encoding="utf-8")))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page), encoding="utf-8")
