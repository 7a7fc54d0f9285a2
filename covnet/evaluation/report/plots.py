"""Drawing a chart, as an SVG element which is a whole file too."""

import io
import textwrap
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from covnet.evaluation.report.curves import Chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def as_svg(key: str, chart: Chart) -> str:
    """Draw named lines."""
    return _drawn(key, partial(_lines, key, chart))


def forest(key: str, rows: pd.DataFrame) -> str:
    """Draw each `model`'s `difference` with its interval."""

    def draw(axes: "Axes") -> None:
        places, names = (
            range(len(rows)),
            [textwrap.fill(name, 20, max_lines=2) for name in rows["model"]],
        )
        axes.axvline(0, color="0.7", linestyle=":")
        axes.hlines(places, rows["difference_low"], rows["difference_high"])
        axes.plot(rows["difference"], places, "o")
        axes.set_yticks(places, names)
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="difference")
        axes.locator_params("x", nbins=4)

    return _drawn(key, draw, left=0.42)


def _lines(key: str, chart: Chart, axes: "Axes") -> None:
    axes.set(xlabel=chart.x, ylabel=chart.y)
    marker = "." if key in ("learning", "calibration") else ""
    drawn = {name: axes.plot(*xy, marker=marker)[0] for name, xy in chart.lines.items()}
    for name, band in chart.bands.items():
        axes.fill_between(*band, color=drawn[name].get_color(), alpha=0.15, linewidth=0)
    names = [name + chart.notes.get(name, "") for name in drawn]
    axes.legend(list(drawn.values()), names, frameon=False, fontsize="small")
    if key == "learning":
        axes.locator_params("x", integer=True, min_n_ticks=1)
    elif key == "decision":
        top = max(0.1, *(values.max() for _, values in chart.lines.values()))
        axes.set(xlim=(0, 1), ylim=(-0.15 * top, 1.1 * top))
    else:
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if key in ("roc", "calibration"):
        axes.plot([0, 1], [0, 1], color="0.7", linestyle=":")


def _drawn(key: str, draw: Callable[["Axes"], None], left: float = 0.15) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Text stays text: a `$` in a class name is no formula, and the browser's fonts draw it.
    style = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": key}
    with rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.4, 3.6))
        axes = figure.add_axes((left, 0.14, 0.97 - left, 0.83))
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return svg.getvalue()[svg.getvalue().index("<svg") :].encode(errors="replace").decode()
