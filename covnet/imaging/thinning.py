"""Taking a slice every few millimetres, since closer neighbours show almost the same."""

from dataclasses import replace

from covnet.imaging.scan import Scan

SLICE_STEP = 5.0
"""The default, in millimetres."""

# A header's spacing can be a placeholder, so thinning always keeps at least this many slices.
_MIN_SLICES = 40
_CHEST_MM = 300  # the length that is assumed for a scan without a spacing
_ROUNDING = 0.01


def spaced(count: int, spacing: float | None, step: float) -> range:
    """Return the slices that lie at most `step` millimetres apart. The range stops at `count`.

    Example:
        >>> spaced(300, 1.25, 5), spaced(300, 3, 5), spaced(100, 1, 5)
        (range(1, 300, 4), range(0, 300), range(0, 100, 2))
    """
    stride = int(step / (spacing or _CHEST_MM / count) + _ROUNDING)
    stride = max(min(stride, count // _MIN_SLICES), 1)
    return range((count - 1) % stride // 2, count, stride)


def positions_in(scan: Scan, step: float) -> range:
    """Return the `spaced` slices of a whole scan."""
    return spaced(len(scan.slices), scan.spacing and scan.spacing[0], step)


def thinned(scan: Scan, positions: range) -> Scan:
    """Return some slices of a scan. They no longer lie on its grid, so they get no masks."""
    if positions.step == 1:
        return scan
    rows = list(positions)
    hu = None if scan.hu is None else scan.hu[rows]
    spacing = scan.spacing and (scan.spacing[0] * positions.step, *scan.spacing[1:])
    return replace(scan, slices=scan.slices[rows], hu=hu, spacing=spacing, voxel_volumes=None)
