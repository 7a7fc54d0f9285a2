"""Reading as much of an item as a model needs."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from covnet.data.given_masks import read_masks
from covnet.data.items import Item
from covnet.imaging import ReadOptions, Scan, read_scan, read_thinned
from covnet.imaging.thinning import positions_in, thinned

_IMAGES_PER_VOLUME = 50
_BATCH_EFFORT = 32
_LONG_EFFORT = 2000


class Reading(NamedTuple):
    """Some slices of an item.

    Attributes:
        scan: Those slices.
        positions: Their places in the whole scan, whose length is the range's `stop`.
        masks: The item's own (N, H, W) `lungs` and `lesions` on them, if those were asked for.
        open: Whether each shows open lungs, if that was measured.
    """

    scan: Scan
    positions: range
    masks: dict[str, Tensor]
    open: Tensor | None = None


def read_item(item: Item, options: ReadOptions, step: float, *, masks: bool) -> Reading:
    """Read a slice every `step` millimetres, or every slice if that is 0."""
    if not (masks and (item.lungs or item.lesions)):
        return Reading(*read_thinned(item.source, options, step), {})
    scan = read_scan(item.source, options)  # a mask is checked against the whole grid
    positions = positions_in(scan, step)
    own = {kind: mask[list(positions)] for kind, mask in read_masks(item, scan).items()}
    return Reading(thinned(scan, positions), positions, own)


def effort(items: Sequence[Item]) -> int:
    """Return about how many slices a model will get from some items, without reading them."""
    return sum(1 if item.source.kind == "image" else _IMAGES_PER_VOLUME for item in items)


def is_long(items: Sequence[Item]) -> bool:
    """Say whether working through some items takes minutes."""
    return effort(items) >= _LONG_EFFORT


def batch_for(items: Sequence[Item]) -> int:
    """Return how many of the items are worth sending to a reading process at once."""
    return max(_BATCH_EFFORT * len(items) // max(effort(items), 1), 1)
