"""The report's charts. Each plots shares of copy speed, for cases that carry their run's "copy"."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.results import HELD_TO_TARGETS, PEERS, Record, speed

_STYLES = {
    "cukern": {"color": "#0b5cad", "marker": "o"},
    "torch": {"color": "#e8590c", "marker": "s"},
    "compile": {"color": "#e0a800", "marker": "D"},
    "cupy": {"color": "#2f9e44", "marker": "^"},
    "jax": {"color": "#9c36b5", "marker": "x"},
    "liger": {"color": "#6c757d", "marker": "+"},
}


def _series(cases: list[Record]) -> dict[str, dict[int, float]]:
    """For cukern and each peer that ran, the share by index of case."""
    series = {}
    for name in _STYLES:
        among = [name] if name in PEERS else HELD_TO_TARGETS
        shares = (speed(case, "copy", case["copy"], among) for case in cases)
        if points := {index: share for index, share in enumerate(shares) if share}:
            series[name] = points
    return series


def _style(name: str) -> Record:
    return _STYLES[name] | {"label": PEERS[name].label if name in PEERS else name}


def by_case(cases: list[Record]) -> Figure:
    figure = Figure(figsize=(9, 1 + 0.2 * len(cases)), layout="constrained")
    panel = figure.subplots()
    for name, points in _series(cases).items():
        size = 4 if name in PEERS else 9
        panel.plot(list(points.values()), list(points), linestyle="", ms=size, **_style(name))
    panel.axvline(1, color="black", linewidth=0.8, zorder=1)
    panel.set_yticks(range(len(cases)), [case["name"] for case in cases], fontsize=8)
    panel.set(xlim=0, ylim=(len(cases) - 0.4, -0.6), xlabel="Share of copy speed")
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    panel.grid(axis="y", color="#e9ecef")
    figure.legend(loc="outside upper right", ncols=len(_STYLES), frameon=False)
    return figure


def by_width(sweeps: dict[str, list[Record]]) -> Figure:
    figure = Figure(figsize=(9, 0.7 + 2 * len(sweeps)), layout="constrained")
    panels = figure.subplots(len(sweeps), sharex=True, sharey=True, squeeze=False)[:, 0]
    lines = {}
    for panel, (title, cases) in zip(panels, sweeps.items()):
        for name, points in _series(cases).items():
            widths = [cases[index]["shape"][-1] for index in points]
            weight, layer = (0.8, 2) if name in PEERS else (1.8, 3)
            style = _style(name) | {"linewidth": weight, "zorder": layer, "markersize": 3}
            (lines[name],) = panel.plot(widths, list(points.values()), **style)
        panel.set_title(title, loc="left", fontsize=10)
        panel.grid(color="#e9ecef")
    panels[-1].set_xscale("log", base=2)
    panels[-1].set(xlabel="Width", ylim=0)
    panels[-1].xaxis.set_major_formatter("{x:,.0f}")
    panels[-1].yaxis.set_major_formatter(PercentFormatter(1))
    figure.supylabel("Share of copy speed", fontsize=10)
    figure.legend(
        handles=lines.values(), loc="outside upper right", ncols=len(lines), frameon=False
    )
    return figure


def save(figure: Figure, path: Path) -> None:
    """As an SVG file that changes only when the results do."""
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "cukern", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
