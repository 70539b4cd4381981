"""Charts, as inline SVG. Titles and legends are left to the page, so no user's text reaches matplotlib."""

import io
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from rope_bench._reports.accuracy import dtypes_of, good_until, position_rows, precision_series
from rope_bench._reports.merged import plain_name
from rope_bench._reports.speed import machines, mode_name, timed
from rope_bench._reports.text import joined

# Colours that stay apart for colour-blind readers, on light and dark pages; each has its own marker.
_COLOURS = ("#2f7fd6", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8f6fd9", "#9a9a2e")
_MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "P": "✚", ">": "▶"}
_INK = "#7d8694"
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_POINTS_PER_SERIES = 300
_LIMIT = "limit"


class Series(NamedTuple):
    name: str
    colour: str
    symbol: str
    remark: str = ""


class Chart(NamedTuple):
    title: str
    svg: str
    legend: list[Series]


def position_charts(rows: pd.DataFrame) -> list[Chart]:
    limits = {key: good_until(own) for key, own in precision_series(rows).items()}
    rows = position_rows(rows)
    rows = rows[np.isfinite(rows["max_abs_error"]) & (rows["max_abs_error"] > 0)]
    labels, charts = list(rows["label"].unique()), []
    with matplotlib.style.context("default"):
        for dtype in dtypes_of(rows):
            if not _spreads(rows["max_position"][rows["dtype"] == dtype]):
                continue
            axes, legend = _axes("position", "largest absolute error", width=4.0), []
            for label, own in rows[rows["dtype"] == dtype].groupby("label", sort=False):
                octave = np.ceil(np.log2(own["max_position"]))
                worst = own[["max_position", "max_abs_error"]].groupby(octave).max()
                colour, marker = _look(labels.index(label))
                # Correct kernels have the same error, so staggered marks let each show on a shared line.
                marks = (labels.index(label) % len(worst), len(labels)) if len(worst) > len(labels) else None
                x, y = worst["max_position"], worst["max_abs_error"]
                axes.plot(x, y, color=colour, marker=marker, markevery=marks, ms=4, lw=1.2)
                if limit := limits.get((label, dtype)):
                    axes.axvline(limit, color=colour, ls=":", lw=1.6, gid=_LIMIT)
                remark = f"good up to {limit:,}" if limit else ""
                legend.append(Series(str(label), colour, _MARKERS[marker], remark))
            _scale_position_axes(axes)
            charts.append(Chart(dtype, _svg(axes, f"position {dtype}"), legend))
    return charts


def _spreads(x: pd.Series) -> bool:
    """Marks at one place show no trend, and a table gives their values better."""
    return bool(x.max() >= 2 * x.min())


def _scale_position_axes(axes: Axes) -> None:
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    # Whole decades, so that a flat error looks flat.
    low, high = np.log10(axes.dataLim.intervaly)
    axes.set_ylim(10 ** np.floor(low - 0.3), 10 ** np.ceil(high + 0.3))
    for axis, base in ((axes.xaxis, 2), (axes.yaxis, 10)):
        axis.set_major_locator(LogLocator(base, numticks=7))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(partial(_power, base))


def _power(base: int, value: float, _tick: int | None) -> str:
    return f"{base}{str(round(np.emath.logn(base, value))).translate(_SUPERSCRIPTS)}"


def bandwidth_charts(rows: pd.DataFrame) -> list[Chart]:
    rows = timed(rows)
    if rows.empty:
        return []
    rows = rows[(rows["bytes"].fillna(0) > 0) & np.isfinite(rows["gbps"])]
    rows = rows.assign(backend=list(map(plain_name, rows["label"], rows["device"])))
    backends = list(rows["backend"].unique())
    charts: list[Chart] = []
    with matplotlib.style.context("default"):
        for device, on_device in machines(rows):
            for mode, own in on_device.groupby(["cache", "method"], sort=False):
                if not _spreads(own["bytes"]):
                    continue
                axes = _axes("bytes moved", "GB/s", width=5.2)
                legend = _draw_bandwidth(axes, own.astype({"bytes": float}), backends)
                title = joined(device, mode_name(*mode))
                charts.append(Chart(title, _svg(axes, f"bandwidth {len(charts)}"), legend))
    return charts


def _draw_bandwidth(axes: Axes, rows: pd.DataFrame, backends: Sequence[str]) -> list[Series]:
    legend = []
    for backend, own in rows.groupby("backend", sort=False):
        own = own.sort_values("bytes").iloc[:: 1 + len(own) // _POINTS_PER_SERIES]
        colour, marker = _look(backends.index(backend))
        doubted = own[["noisy", "throttled", "above_ceiling"]].astype(bool).any(axis="columns")
        for points, fill in ((own[~doubted], colour), (own[doubted], "none")):
            axes.plot(points["bytes"], points["gbps"], ls="", color=colour, marker=marker, ms=5, mfc=fill)
        legend.append(Series(str(backend), colour, _MARKERS[marker]))
    for device, own in rows[rows["copy_us"] > 0].groupby("device", sort=False):
        speeds = pd.DataFrame({"bytes": own["bytes"], "gbps": own["bytes"] / own["copy_us"] / 1e3})
        ceiling = speeds.groupby(np.round(2 * np.log2(own["bytes"]))).median()
        axes.plot(ceiling["bytes"], ceiling["gbps"], color=_INK, ls="--", lw=1.3, marker="_", ms=9, zorder=1)
        name = f"copy on {device}" if rows["device"].nunique() > 1 else "a plain copy"
        legend.append(Series(name, _INK, "╌"))
    axes.set_xscale("log")
    low, high = np.log10(axes.dataLim.intervalx)
    axes.set_xlim(10 ** np.floor(low - 0.05), 10 ** np.ceil(high + 0.05))
    axes.set_ylim(0, axes.dataLim.ymax * 1.08 or 1)
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.xaxis.set_minor_locator(NullLocator())
    return legend


def recording_charts(pictured: Sequence[tuple[str, Any]], number: int) -> list[tuple[str, list[Chart]]]:
    """Two for each row. `number` sets them apart from the page's others."""
    with matplotlib.style.context("default"):
        return [
            (title, [_frequency_chart(row, f"pairs {number} {n}"), _token_chart(row, f"tokens {number} {n}")])
            for n, (title, row) in enumerate(pictured)
        ]


def _frequency_chart(row: Any, salt: str) -> Chart:
    axes, legend = _axes("pair", "radians for each position", width=5.2), []
    # A pair that stands still has no place on this scale.
    expected, measured = (
        np.where(x > 1e-25, x, np.nan) for x in (row.expected_frequencies, row.measured_frequencies)
    )
    if np.isfinite(expected).any():
        axes.plot(expected, color=_INK, lw=1.4)
        legend.append(Series("expected", _INK, "─"))
    axes.plot(measured, ls="", color=_COLOURS[0], marker="o", ms=3.5)
    hidden = "" if len(measured) and np.isfinite(measured).all() else "where the recording shows it"
    legend.append(Series("measured", _COLOURS[0], _MARKERS["o"], hidden))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _scale_by_decades(axes, np.concatenate([expected, measured]))
    return Chart("The frequency of each pair", _svg(axes, salt), legend)


def _token_chart(row: Any, salt: str) -> Chart:
    axes, legend = _axes("position", "error ÷ bound", width=5.2), [Series("the bound", _INK, "╌")]
    positions, ratios = row.token_positions, np.nan_to_num(row.token_ratios, nan=np.inf).clip(1e-2, 1e8)
    for name, colour, marker, chosen in (
        ("right", _COLOURS[2], "o", ratios <= 1),
        ("wrong", _COLOURS[4], "D", ratios > 1),
    ):
        if chosen.any():
            axes.plot(positions[chosen], ratios[chosen], ls="", color=colour, marker=marker, ms=3)
            legend.append(Series(name, colour, _MARKERS[marker]))
    axes.axhline(1, color=_INK, ls="--", lw=1.3)
    if np.median(positions) < positions.max() / 8:  # as in a live model, where they double
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.set_xlim(left=min(positions.min(), 0) - 0.5)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    _scale_by_decades(axes, ratios)
    return Chart("The worst error along the tokens", _svg(axes, salt), legend)


def _scale_by_decades(axes: Axes, values: Any) -> None:
    """From the values to 1."""
    powers = np.log10(np.append(values, 1))
    axes.set_ylim(10 ** (np.nanmin(powers) - 0.4), 10 ** (np.nanmax(powers) + 0.4))
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(10, numticks=7))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(partial(_power, 10))


def _look(number: int) -> tuple[str, str]:
    return _COLOURS[number % len(_COLOURS)], list(_MARKERS)[number % len(_MARKERS)]


def _axes(x_label: str, y_label: str, width: float) -> Axes:
    axes = Figure(figsize=(width, 3.0), layout="constrained").subplots()
    axes.set_xlabel(x_label, color=_INK)
    axes.set_ylabel(y_label, color=_INK)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_INK)
    axes.tick_params(colors=_INK, length=0, pad=5)
    axes.grid(color=_INK, alpha=0.22, lw=0.6)
    axes.set_axisbelow(True)
    return axes


def _svg(axes: Axes, salt: str) -> str:
    text, figure = io.StringIO(), axes.figure
    assert isinstance(figure, Figure)
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    # The salt keeps the ids that one chart refers to apart from those of the next.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": salt}):
        figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    svg = text.getvalue().replace(f'id="{_LIMIT}"', f'class="{_LIMIT}"')
    return re.sub(r'(?<=<g) id="[^"]*"|(?<=\n) +', "", svg[svg.index("<svg") :])
