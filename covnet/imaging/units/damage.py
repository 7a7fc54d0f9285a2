"""Whether the lungs still hold detail, and the refusals of values in which they do not."""

from pathlib import Path

import numpy as np

from covnet.imaging.refusal import UnreadableError
from covnet.imaging.units.peaks import Peaks, Values, neighbours, sample_of

EXPORT = "Export the CT in HU, or as 0 to 255 in a lung window."
_MIN_LUNG_SHARE = 0.04  # of the body


def refuse_flat_lungs(values: Values, path: Path) -> None:
    """Refuse a scan in which most of the lungs have its lowest value."""
    sample = sample_of(values)
    floor = sample.min()
    above_floor = sample[sample > floor] - floor
    if not 0.02 < len(above_floor) / len(sample) < 0.95:
        return
    median, upper_quartile, ninth_decile = np.quantile(above_floor, [0.5, 0.75, 0.9])
    # If values were clipped at 0 HU, the fat is black too and the body encloses no lungs.
    cut_at_water = len(above_floor) < 0.7 * len(sample) and median < 100 and ninth_decile < 600
    lungs = _enclosed(values, floor + upper_quartile / 4)
    if (cut_at_water and above_floor.max() > 255) or (len(lungs) and np.mean(lungs <= floor) > 0.5):
        raise UnreadableError(
            path,
            "Its lungs are flat black: a soft-tissue window or an unsigned cast has cut off "
            f"their values. {EXPORT}",
        )


def refuse_wrapped_bytes(values: Values, path: Path) -> None:
    """Refuse a cast to 8 bits, after which noise puts nearly black next to nearly white pixels."""
    here, beside = neighbours(values)
    darker, lighter = np.minimum(here, beside), np.maximum(here, beside)
    if np.sum((lighter - darker > 235) & (darker > 0) & (lighter < 255)) > 0.002 * len(here):
        raise UnreadableError(path, f"A cast to 8 bits has wrapped its values around. {EXPORT}")


def unknown_unit_error(values: Values, path: Path) -> UnreadableError:
    """Return the refusal of values that are neither HU nor grey levels."""
    return UnreadableError(
        path,
        f"Its values, {values.min():g} to {values.max():g}, are neither a chest CT's Hounsfield "
        f"units nor grey levels in a lung window. {EXPORT}",
    )


def shows_aerated_lungs(values: Values, peaks: Peaks) -> bool:
    """Whether the body holds lungs that are a little denser than the dark peak, which is air."""
    distance = peaks.tissue - peaks.dark
    lungs = _enclosed(values, peaks.dark + distance / 2)
    return bool(len(lungs) and 0.03 < (np.median(lungs) - peaks.dark) / distance < 0.4)


def _enclosed(values: Values, dark: float) -> Values:
    """The dark values inside the body, in the view that shows most; none if they are few."""
    from scipy import ndimage

    enclosed, largest_share = values[:0].ravel(), _MIN_LUNG_SHARE
    for axis in np.flatnonzero(values.size // np.array(values.shape) > max(values.shape)):
        length = values.shape[axis]
        planes = np.moveaxis(values, axis, 0)[length // 5 : length - length // 5 : length // 8 + 1]
        planes = planes[:, :: planes.shape[1] // 160 + 1, :: planes.shape[2] // 160 + 1]
        # Widening the wall closes the gaps that dark fat leaves in it.
        wall = ndimage.maximum_filter(planes > dark, (1, 3, 3))
        body = np.stack([ndimage.binary_fill_holes(plane) for plane in wall])
        inside = planes[body & ~wall]
        if (share := len(inside) / max(body.sum(), 1)) > largest_share:
            enclosed, largest_share = inside, share
    return enclosed
