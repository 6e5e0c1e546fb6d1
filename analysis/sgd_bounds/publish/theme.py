"""One look for every figure, and one colour for each bound throughout the book."""

from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which people with any common colour blindness can tell apart.
PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C8C8C"]
_SERIES = {
    "gap": ("Generalization gap", "#000000"),
    "theorem_bound": ("Theorem", "#D55E00"),
    "eq2": ("Eq. 2", "#E69F00"),
    "lemma3": ("Lemma 3", "#CC79A7"),
    "path_bound": ("Eq. 1", "#0072B2"),
    "endpoint_bound": ("Endpoint bound", "#009E73"),
    "trivial": ("Trivial bound", "#8C8C8C"),
}
LABELS = {name: label for name, (label, _) in _SERIES.items()}
COLOURS = {key: colour for name, (label, colour) in _SERIES.items() for key in (name, label)}


def apply_theme() -> None:
    sizes = {"font.size": 10.5, "axes.labelsize": 11, "axes.titlesize": 11, "legend.fontsize": 10}
    ticks = {"xtick.labelsize": 10, "ytick.labelsize": 10, "legend.columnspacing": 1.2}
    lines = {"axes.spines.top": False, "axes.spines.right": False, "grid.color": "0.9", "legend.frameon": False}
    sns.set_theme(style="whitegrid", palette=PALETTE, rc=sizes | ticks | lines | {"lines.markersize": 4.5})


def panels(rows: int = 1, columns: int = 1, *, height: float = 2.9, **options: Any) -> tuple[Figure, Any]:
    """A figure as wide as the text, and its axes: one, or a flat array. Two columns stay legible on a phone."""
    figure = Figure(figsize=(6.8 if columns > 1 else 5.6, height * rows + 0.4), layout="constrained")
    axes = figure.subplots(rows, columns, **options)
    return figure, axes.ravel() if isinstance(axes, np.ndarray) else axes


def legend(figure: Figure, columns: int = 3) -> None:
    """One legend under all panels, in place of their own, with each label once."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
        if own := axes.get_legend():
            own.remove()
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns)


def band(axes: Axes, x: Any, rows: Any, *, color: str, **style: Any) -> None:
    """A line through the column `value`, over a band from `low` to `high`."""
    axes.plot(x, rows.value, color=color, **style)
    axes.fill_between(x, rows.low, rows.high, color=color, alpha=0.2, linewidth=0)


def plain_ticks(axes: Axes, ticks: Any) -> None:
    """A log x-axis, marked at just these values."""
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)
