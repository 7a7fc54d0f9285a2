"""Whether a scan looks like those that a model was trained on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from covnet.imaging import resize

_SIDE = 128
_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
_TAIL = 0.005
# Hospitals differ a good deal, so a trait may pass the training range by this much and more.
_MARGIN = 0.5
_TRAITS = {
    "grey levels": [0.3] * len(_QUANTILES),
    "share of pure black or white": [0.3],
    "sharpness or noise": [0.7],
}
"""What is measured, with the least allowance beyond the training range for each value."""


def traits(slices: Tensor) -> np.ndarray:
    """Return (B, 7) measures of the window and the noise of (B, 1, S, S) slices."""
    small = resize(slices.detach().float().cpu(), (_SIDE, _SIDE))
    middle = small[..., _SIDE // 8 : -_SIDE // 8, _SIDE // 8 : -_SIDE // 8]
    levels = np.quantile(np.sort(middle.flatten(1).numpy()), _QUANTILES, axis=1).T
    clipped = ((middle - 0.5).abs() > 0.48).float().mean((1, 2, 3))
    detail = (middle.diff(dim=2).abs().mean((1, 2, 3)) + 1e-3).log()
    return np.column_stack([levels, clipped.numpy(), detail.numpy()])


@dataclass(frozen=True)
class Familiar:
    """The range of each trait over the training set. It holds nothing of any one patient.

    Attributes:
        low: The lower end of each range.
        high: The upper end.
        odd_window: Whether many training scans were not in a lung window.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    odd_window: bool = False

    @classmethod
    def of(cls, batches: Iterable[Tensor], *, odd_window: bool) -> "Familiar":
        """Measure the training slices."""
        values = np.concatenate([traits(batch) for batch in batches]).astype(float)
        low, high = np.quantile(values, [_TAIL, 1 - _TAIL], axis=0).round(2).tolist()
        return cls(tuple(low), tuple(high), odd_window)

    @classmethod
    def of_all(cls, ranges: Sequence["Familiar | None"]) -> "Familiar | None":
        """Return the range that covers several models'."""
        if not (recorded := [one for one in ranges if one is not None]):
            return None
        low, high = (
            np.min([one.low for one in recorded], 0),
            np.max([one.high for one in recorded], 0),
        )
        return cls(
            tuple(low.tolist()), tuple(high.tolist()), any(one.odd_window for one in recorded)
        )

    def oddities(self, measured: np.ndarray) -> list[str]:
        """Name the traits in which a scan's typical slice lies far outside the training range."""
        typical, low, high = np.median(measured, 0), np.array(self.low), np.array(self.high)
        names = [name for name, allowances in _TRAITS.items() for _ in allowances]
        allowance = np.maximum(np.concatenate(list(_TRAITS.values())), _MARGIN * (high - low))
        outside = (typical < low - allowance) | (typical > high + allowance)
        return list(dict.fromkeys(name for name, odd in zip(names, outside, strict=True) if odd))
