"""Putting the labels of a mask volume onto the slices of its scan."""

import itertools
from pathlib import Path

import numpy as np

from covnet.imaging.drawn import Labels, drawn_labels
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.scan import Grid
from covnet.imaging.source import Source
from covnet.imaging.volumes import nifti, nrrd
from covnet.imaging.volumes.grid import Affine, VolumeGrid
from covnet.imaging.volumes.voxels import read_voxels

_TOLERANCE = 0.25  # voxels


def read_volume_mask(source: Source, scan: Grid | None, label: int | None) -> Labels:
    """Read (N, H, W) labels, on the grid of a scan if one is given.

    Where segments overlap, the one with this `label` lies on top, and otherwise the first.
    """
    if source.kind == "nrrd":
        labels, grid = _read_segments(source.path, label)
    else:
        is_nifti = source.kind == "nifti"
        values, grid = (
            nifti.read(source.path, keep_integers=True) if is_nifti else read_voxels(source)
        )
        labels = drawn_labels(values, source.path)
    if isinstance(scan, VolumeGrid):
        return _align(labels, grid, scan, source.path)
    # An image has no place in the patient, so nothing would show that its mask is turned.
    if not (grid.is_oriented if scan else grid.is_placed):
        raise UnreadableError(
            source.path, "The mask's header has no orientation. Save it with its scan's header."
        )
    return labels


def _read_segments(path: Path, label: int | None) -> tuple[Labels, VolumeGrid]:
    """Merge the layers of a NRRD file into one volume of labels."""
    stored, segments, grid = nrrd.read_segments(path)
    if not segments:
        layers = [drawn_labels(grid.as_slices(layer, layer.dtype.type), path) for layer in stored]
        if len(layers) == 1:
            return layers[0], grid
        segments = [
            nrrd.Segment(index, int(value))
            for index, layer in enumerate(layers)
            for value in np.unique(layer[layer > 0])
        ]
    else:
        layers = [grid.as_slices(layer, layer.dtype.type) for layer in stored]
    # Each layer numbers its segments anew. If two share a value, all are numbered in their order.
    numbers = [segment.value for segment in segments]
    if len(set(numbers)) < len(numbers):
        numbers = list(range(1, len(segments) + 1))
    labels = np.zeros(grid.shape, np.int32)
    on_top_first = sorted(zip(numbers, segments, strict=True), key=lambda pair: pair[0] != label)
    for number, segment in reversed(on_top_first):
        labels[layers[segment.layer] == segment.value] = number
    return labels, grid


def _align(labels: Labels, grid: VolumeGrid, scan: VolumeGrid, path: Path) -> Labels:
    """Move (N, H, W) labels from their own grid to a scan's. Labels are never resampled.

    Raises:
        UnreadableError: Unless the two have one header, or one grid is a part of the other.
    """
    voxels = grid.as_stored(labels)
    if grid.stored_shape == scan.stored_shape:
        # Where neither header gives an orientation, only the order of the voxels relates them.
        unoriented = not (grid.is_oriented or scan.is_oriented)
        if unoriented or np.allclose(grid.affines[0], scan.affines[0], atol=1e-3):
            is_turned = grid.orientation != scan.orientation
            return scan.as_slices(voxels, labels.dtype.type) if is_turned else labels
    if not grid.is_oriented:
        cause = "The mask's header has no orientation, so it cannot be placed on its scan"
    elif scan.turned:
        cause = "The mask's header differs from its scan's, which gives no true orientation"
    else:
        for source, target in itertools.product(grid.affines, scan.affines):
            if (placed := _place(voxels, np.linalg.inv(target) @ source, scan)) is not None:
                return placed
        cause = (
            "The mask's spacing, position or direction differs from its scan's"
            if grid.shape == scan.shape
            else f"The mask's shape {grid.shape} differs from its scan's {scan.shape}"
        )
    raise UnreadableError(
        path,
        f"{cause}. If it matches the scan voxel for voxel, save it with the scan's header. "
        "Otherwise resample it to the scan.",
    )


def _place(voxels: Labels, to_scan: Affine, scan: VolumeGrid) -> Labels | None:
    """The labels as the scan's slices, if `to_scan` only swaps, flips and shifts whole voxels."""
    whole = to_scan[:3].round()
    corners = np.array(list(itertools.product(*((0, n - 1) for n in voxels.shape), [1]))).T
    turn = whole[:, :3]
    if np.abs((to_scan[:3] - whole) @ corners).max() > _TOLERANCE or not np.array_equal(
        turn @ turn.T, np.eye(3)
    ):
        return None
    voxels = np.flip(
        voxels.transpose(np.abs(turn).argmax(1)), tuple(np.flatnonzero(turn.sum(1) < 0))
    )
    start = (whole @ corners).min(1).astype(int)
    spare = scan.stored_shape - (start + voxels.shape)
    margins = np.stack([start, spare], 1)
    # If neither grid contains the other, one of them was probably shifted by mistake.
    if margins.min() < 0 < margins.max():
        return None
    kept = tuple(
        slice(-before, length + after)
        for (before, after), length in zip(margins.clip(max=0), voxels.shape, strict=True)
    )
    return scan.as_slices(np.pad(voxels[kept], margins.clip(min=0)), voxels.dtype.type)
