"""Putting the labels of a mask volume onto the slices of its scan."""

import itertools
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from covnet.imaging.refusal import UnreadableError
from covnet.imaging.scan import Grid
from covnet.imaging.source import Source
from covnet.imaging.volumes.grid import Affine, VolumeGrid
from covnet.imaging.volumes.voxels import read_voxels

Labels = NDArray[np.int32]

_TOLERANCE = 0.25  # voxels


def read_volume_mask(source: Source, scan: Grid | None) -> Labels:
    """Read (N, H, W) labels, on the grid of a scan if one is given."""
    values, grid = read_voxels(source)
    if not np.isfinite(values.sum()):
        raise UnreadableError(source.path, "Some of its labels are NaN or infinite. Set them to 0.")
    # Scale factors leave labels slightly off.
    labels = values.round(out=values).astype(np.int32)
    if isinstance(scan, VolumeGrid):
        return _align(labels, grid, scan, source.path)
    # An image has no place in the patient, so nothing would show that its mask is turned.
    if not (grid.is_oriented if scan else grid.is_placed):
        raise UnreadableError(
            source.path, "The mask's header has no orientation. Save it with its scan's header."
        )
    return labels


def _align(labels: Labels, own: VolumeGrid, scan: VolumeGrid, path: Path) -> Labels:
    """Move (N, H, W) labels from their own grid to a scan's. Labels are never resampled.

    Raises:
        UnreadableError: Unless the two have one header, or one grid is a part of the other.
    """
    voxels = own.as_stored(labels)
    if own.stored_shape == scan.stored_shape:
        # Where neither header gives an orientation, only the order of the voxels relates them.
        unoriented = not (own.is_oriented or scan.is_oriented)
        if unoriented or np.allclose(own.affines[0], scan.affines[0], atol=1e-3):
            return scan.as_slices(voxels, np.int32)
    if not own.is_oriented:
        cause = "The mask's header has no orientation, so it cannot be placed on its scan"
    elif scan.turned:
        cause = "The mask's header differs from its scan's, which gives no true orientation"
    else:
        for source, target in itertools.product(own.affines, scan.affines):
            if (placed := _place(voxels, np.linalg.inv(target) @ source, scan)) is not None:
                return placed
        cause = (
            "The mask's spacing, position or direction differs from its scan's"
            if own.shape == scan.shape
            else f"The mask's shape {own.shape} differs from its scan's {scan.shape}"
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
    # Two grids that each stick out of the other were shifted by mistake.
    if margins.min() < 0 < margins.max():
        return None
    kept = tuple(
        slice(-a, n + b) for (a, b), n in zip(margins.clip(max=0), voxels.shape, strict=True)
    )
    return scan.as_slices(np.pad(voxels[kept], margins.clip(min=0)), np.int32)
