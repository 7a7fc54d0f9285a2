"""Drawing a chart."""

import io

from covnet.evaluation.report.curves import Chart


def as_svg(key: str, chart: Chart) -> str:
    """Return a chart as an SVG element, which is a whole file too."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Text stays text: a `$` in a class name is no formula, and the browser's fonts draw it.
    style = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": key}
    with rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.4, 3.6))
        axes = figure.add_axes((0.15, 0.14, 0.82, 0.83), xlabel=chart.x, ylabel=chart.y)
        axes.spines[["top", "right"]].set_visible(False)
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
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return svg.getvalue()[svg.getvalue().index("<svg") :].encode(errors="replace").decode()
