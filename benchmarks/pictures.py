"""Draw the manual's pictures into `docs/pictures/`.

`overlay` and `descriptors` need `COVNET_DATA/dicom`, which holds the series Lung_Dx-A0002 of
Lung-PET-CT-Dx (CC BY 4.0). `gains` and `adaptation` draw stored tables.
"""

import argparse
import json
import os
import re
import textwrap
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Ellipse, FancyBboxPatch
from PIL import Image
from torch import Tensor

import covnet
from benchmarks.stored import FOLDER as TABLES
from covnet.descriptors import hog, nhr, surf
from covnet.descriptors.daisy import _centres
from covnet.descriptors.glcm import _matrices
from covnet.descriptors.lbp import invariant_codes
from covnet.descriptors.sfta import _threshold
from covnet.descriptors.texture import _STEPS, _close_up, _relative_levels
from covnet.imaging import Canvas
from covnet.segmentation import builtin_masker, overlay

FOLDER = Path(__file__).parents[1] / "docs" / "pictures"
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#566171"
_SIDE = 224
_SHOWN_SLICES, _DESCRIBED_SLICE = (14, 17, 18, 21), 17


def save_svg(figure: Figure, name: str) -> None:
    """Write a small file, whose text stays text and whose bytes are the same every time."""
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(FOLDER / f"{name}.svg", metadata=dict.fromkeys(("Creator", "Date")))


def draw_model() -> None:
    """Draw the way from a slice to its answer."""
    boxes = {
        "slice": (2, 4, 3.8, "CT slice", "with masks of the lungs and lesions", "#f3f5f8"),
        "table": (5, 4, 1.8, "Spreadsheet", "optional", "#f3f5f8"),
        "network": (1, 3, 1.8, "CNN or ViT", "frozen or trained", "#d9ecf7"),
        "descriptors": (3, 3, 1.8, "Descriptors", "texture, HOG, LBP, Hu …", "#fde5d2"),
        "columns": (5, 3, 1.8, "Clinical columns", "age, sex …", "#f3f5f8"),
        "fusion": (3, 2, 5.8, "Fusion", "scales and joins the branches' features", "#e3f1e6"),
        "head": (1, 1, 1.8, "Head", "dense, logistic, SVM …", "#f3f5f8"),
        "pooling": (3, 1, 1.8, "Pooling", "from slices to a scan", "#f3f5f8"),
        "risk": (5, 1, 1.8, "Calibration", "a risk for each class", "#f3f5f8"),
    }
    figure, half_height = Figure(figsize=(6, 3.3)), 0.33
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 6), ylim=(0.55, 4.45))
    axes.axis("off")
    for x, y, width, title, text, colour in boxes.values():
        corner, style = (x - width / 2, y - half_height), "round,pad=0,rounding_size=0.06"
        axes.add_patch(FancyBboxPatch(corner, width, 2 * half_height, style, fc=colour, ec=GREY))
        axes.text(x, y + 0.06, title, ha="center", size=11, weight="bold")
        axes.text(x, y - 0.2, text, ha="center", size=9.5)
    down = [(x, y) for x in (1, 3, 5) for y in (4, 3)] + [(1, 2)]
    arrows = [((x, y - half_height), (x, y - 1 + half_height)) for x, y in down]
    for start, end in [*arrows, ((1.9, 1), (2.1, 1)), ((3.9, 1), (4.1, 1))]:
        style = {"arrowstyle": "-|>", "color": GREY, "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", end, start, arrowprops=style)
    save_svg(figure, "model")


def stored_rows(name: str) -> list[list[str]]:
    """Return the cells of a stored table, with its header first."""
    header, _, *lines = json.loads((TABLES / f"{name}.json").read_text(encoding="utf-8"))["table"]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in (header, *lines)]


def gain_rows() -> list[list[str]]:
    """Return the name, both accuracies, the gain with its interval and the verdict of each row."""
    return stored_rows("fusion_gains")[1:]


def draw_adaptation() -> None:
    """Draw each method's results over the number of local patients."""
    (_, _, *sizes), *rows = stored_rows("adaptation")
    figure = Figure(figsize=(6.4, 3.7), layout="constrained")
    metrics = list(dict.fromkeys(row[0] for row in rows))
    styles = [(GREY, ":"), (GREY, ".--"), (ORANGE, ".--"), (BLUE, "o-")]
    for axes, metric in zip(figure.subplots(1, len(metrics)), metrics, strict=True):
        curves = [row[1:] for row in rows if row[0] == metric]
        for (title, *values), (colour, style) in zip(curves, styles, strict=True):
            points = np.array([sizes, values], float)
            axes.plot(*points, style, color=colour, label=title.strip("`"))
        axes.set(xticks=points[0], xlabel="local patients of each class", ylabel=metric)
        axes.spines[["top", "right"]].set_visible(False)
    legend = axes.get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=2, frameon=False)
    save_svg(figure, "adaptation")


def draw_gains() -> None:
    """Draw each gain from texture with its interval. An arrow marks one that leaves the plot."""
    rows = gain_rows()
    numbers = np.array([re.findall(r"[-+]?\d\.\d+", row[3]) for row in rows], float)
    left, right = min(numbers[:, 0].min(), 0) - 0.1, numbers[:, 0].max() + 0.08
    figure = Figure(figsize=(6.4, 0.9 + 0.48 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="0.7", linestyle=":")
    for place, (row, (gain, low, high)) in enumerate(zip(rows, numbers, strict=True)):
        colour = {"better": BLUE, "worse": ORANGE}.get(row[4], GREY)
        axes.hlines(place, max(low, left), min(high, right), colour)
        axes.plot(gain, place, "o", color=colour)
        for is_cut, end, marker in ((low < left, left, "<"), (high > right, right, ">")):
            if is_cut:
                axes.plot(end, place, marker, color=colour, clip_on=False)
    names = [textwrap.fill(row[0], 32) for row in rows]
    axes.set_yticks(range(len(rows)), names, size=9.5)
    axes.set(xlim=(left, right), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel("gain in accuracy, with its 95 % interval", size=9.5)
    accuracies = axes.secondary_yaxis("right")
    accuracies.set_yticks(range(len(rows)), [f"{row[1]} → {row[2]}" for row in rows], size=9.5)
    axes.text(1.03, 1, "alone → with\ntexture", transform=axes.transAxes, size=9.5, color=GREY)
    axes.spines[["top", "left", "right"]].set_visible(False)
    accuracies.spines["right"].set_visible(False)
    for side in (axes, accuracies):
        side.tick_params("y", length=0, pad=8)
    save_svg(figure, "gains")


def _real_scan() -> tuple[Tensor, Tensor, Tensor]:
    """Return the real series' slices, and the built-in segmenter's lungs and lesions."""
    folder = Path(os.environ.get("COVNET_DATA", "data"), "dicom", "Lung_Dx-A0002")
    slices = covnet.read_scan(folder).slices
    return slices, *builtin_masker().segment(slices)


def draw_overlay() -> None:
    """Draw four slices as `covnet segment` does."""
    scan = _real_scan()
    tiles = [overlay(*(part[at, None] for part in scan))[80:460] for at in _SHOWN_SLICES]
    sheet = Image.fromarray(np.hstack(tiles))
    sheet.thumbnail((1400, 1400))
    sheet.save(FOLDER / "overlay.jpg", quality=85)


def _draw_hu(axes: Axes, image: Tensor) -> None:
    """Draw the image's centroid, and an ellipse one standard deviation from it."""
    weights, places = image.flatten().numpy(), np.indices(image.shape[2:])[::-1].reshape(2, -1)
    centre = np.average(places, 1, weights)
    variances, directions = np.linalg.eigh(np.cov(places, aweights=weights))
    angle = np.degrees(np.arctan2(*directions[::-1, 0]))
    axes.add_patch(Ellipse(centre, *2 * variances**0.5, angle=angle, fill=False, ec=ORANGE, lw=2))
    axes.plot(*centre, "+", color=ORANGE, markersize=12, markeredgewidth=2)


def _draw_hog(axes: Axes, image: Tensor, cell: int = 14) -> None:
    """Draw each cell's histogram as strokes along its edges."""
    cells = hog(image, cells_per_block=(1, 1)).view(_SIDE // cell, -1, 9).numpy()
    rows, columns, bins = np.indices(cells.shape).reshape(3, -1)
    angles, centres = np.radians(20 * bins + 10), (np.c_[columns, rows] + 0.5) * cell
    strokes = np.c_[-np.sin(angles), np.cos(angles)] * cell / 2
    lines = np.stack([centres - strokes, centres + strokes], 1)
    strength = (cells / cells.max(2, keepdims=True).clip(1e-6)).ravel() ** 4
    axes.images[0].set_clim(0, 3)
    axes.add_collection(LineCollection(lines, colors="#ffb066", alpha=strength, linewidths=0.8))


def _draw_daisy(axes: Axes, radius: int = 15) -> None:
    """Draw the rings around each of the module's default points."""
    centres = _centres(_SIDE, radius, 32, None)
    for x, y, ring in np.array(np.meshgrid(centres, centres, (1, 2, 3))).reshape(3, -1).T:
        axes.add_patch(Circle((x, y), radius * ring / 3, fill=False, ec=ORANGE, lw=0.6))


def _draw_surf(axes: Axes, image: Tensor) -> None:
    for x, y, scale, angle in surf(image).view(-1, 4).tolist():
        radius = 2.5 * scale
        axes.add_patch(Circle((x, y), radius, fill=False, ec=ORANGE))
        axes.plot([x, x + radius * np.cos(angle)], [y, y + radius * np.sin(angle)], ORANGE, lw=1)


def _texture_levels(image: Tensor, lungs: Tensor) -> np.ndarray:
    """Return the relative levels of the finest scale, inside the lungs."""
    planes, inside = _close_up(torch.cat([image, lungs], 1), _SIDE).unbind(1)
    greys = torch.histc(planes[inside > 0.5], _STEPS, 0, 1)[None]
    ((levels, _),) = _relative_levels(planes, greys / greys.sum(), smooth=False)
    return np.ma.masked_where(inside[0] <= 0.5, levels[0])


def draw_descriptors() -> None:
    """Draw what each descriptor measures in one real slice."""
    slices, all_lungs, _ = _real_scan()
    image = Canvas(_SIDE)(slices[_DESCRIBED_SLICE, None])
    lungs = Canvas(_SIDE)(all_lungs[_DESCRIBED_SLICE, None, None].float()).round()
    titles = {
        "slice": "The slice",
        "lungs": "The segmenter's lungs",
        "texture": "texture: relative levels",
        "glcm": "glcm: neighbours' levels",
        "first_order": "first_order: grey levels",
        "lbp": "lbp: local patterns",
        "hog": "hog: edge directions",
        "daisy": "daisy: gradients on rings",
        "hu": "hu: moments",
        "sfta": "sfta: regions by threshold",
        "surf": "surf: blobs",
        "nhr": "nhr: noise in each row",
    }
    figure = Figure(figsize=(6.6, 9.4), layout="constrained")
    panels = dict(zip(titles, figure.subplots(4, 3).flat, strict=True))
    for key, axes in panels.items():
        axes.set_title(titles[key], size=10)
        axes.set(xticks=[], yticks=[], box_aspect=1)
    for key in ("slice", "lungs", "hog", "daisy", "hu", "surf", "nhr"):
        panels[key].imshow(image[0, 0], "gray", vmin=0, vmax=1)
        panels[key].autoscale(False)
    panels["lungs"].contour(lungs[0, 0], [0.5], colors="#00a0ff")
    panels["texture"].imshow(_texture_levels(image, lungs), "viridis", interpolation="nearest")
    pairs = _matrices(torch.cat([image, lungs], 1), 32, 1, smooth=False)[0].sum(0)
    panels["glcm"].imshow(pairs, "viridis", norm=LogNorm(), origin="lower")
    panels["first_order"].hist(image[lungs > 0], 32, range=(0, 1), color=BLUE)
    codes = invariant_codes(image[0])[0]
    panels["lbp"].imshow(codes, colormaps["viridis"].resampled(10), interpolation="nearest")
    _draw_hog(panels["hog"], image)
    _draw_daisy(panels["daisy"])
    _draw_hu(panels["hu"], image)
    greys, _, cuts = _threshold(image[0], 4)
    panels["sfta"].imshow((greys[0, ..., None] > cuts[0]).sum(2), "viridis")
    _draw_surf(panels["surf"], image)
    noise = nhr(image)[0].log1p()
    rows = (np.arange(len(noise)) + 0.5) * _SIDE / len(noise)
    panels["nhr"].plot(5 + noise / noise.max() * (_SIDE - 10), rows, ORANGE)
    figure.savefig(
        FOLDER / "descriptors.jpg", dpi=105, pil_kwargs={"quality": 65, "optimize": True}
    )


PICTURES = {
    "model": draw_model,
    "gains": draw_gains,
    "adaptation": draw_adaptation,
    "overlay": draw_overlay,
    "descriptors": draw_descriptors,
}


def main() -> None:
    """Draw the pictures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PICTURES, default=PICTURES)
    for name in parser.parse_args().only:
        PICTURES[name]()


if __name__ == "__main__":
    main()
