"""Reading as much of an item as a model needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from torch import Tensor

from covnet.data.given_masks import read_masks
from covnet.data.items import Item, fault
from covnet.errors import CovnetError, is_out_of_memory
from covnet.imaging import ReadOptions, Scan, read_scan, read_thinned
from covnet.imaging.thinning import positions_in, thinned
from covnet.workers import MORE_MEMORY

T = TypeVar("T")
_IMAGES_PER_VOLUME = 50
_EFFORT_PER_WORKER = 32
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


@contextmanager
def naming(item: Item) -> Iterator[None]:
    """Turn a failure of the work on an item into an error that names its file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CovnetError):
            reason = str(error)
        elif is_out_of_memory(error):
            reason = f"There is not enough memory for it. {MORE_MEMORY}"
        elif isinstance(error, RuntimeError | OSError | ValueError):
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        else:
            raise
        raise CovnetError(fault(item.source.path, reason)) from error


def attempt(item: Item, work: Callable[[], T]) -> T | str:
    """Return the result of the work on an item, or a message on why there is none."""
    try:
        with naming(item):
            return work()
    except CovnetError as error:
        return str(error)


def effort(items: Sequence[Item]) -> int:
    """Return about how many slices a model will get from some items, without reading them."""
    return sum(1 if item.source.kind == "image" else _IMAGES_PER_VOLUME for item in items)


def is_long(items: Sequence[Item]) -> bool:
    """Say whether working through some items takes minutes."""
    return effort(items) >= _LONG_EFFORT


def workers_for(items: Sequence[Item]) -> int:
    """Return how many reading processes some items are worth."""
    return min(-(-effort(items) // _EFFORT_PER_WORKER), len(items))
