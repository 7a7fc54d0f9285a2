"""Masks that come with a scan: where they lie, and how they are told from CT."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from covnet.data.items import Item
from covnet.imaging import Scan, UnreadableError
from covnet.imaging.formats import may_be_mask
from covnet.imaging.reading import read_marked

KINDS = ("lungs", "lesions")
_MAX_LABELS = 8
_JPEG_RIPPLE = 0.06  # as a share of the range of grey levels
_MIN_FLAT_SHARE = 0.97
_SAMPLED_SLICES = 8


def stem_of(path: Path) -> Path:
    """Return a path without its suffix, which may be a double one: `.nii.gz` or `.seg.nrrd`."""
    is_double = path.name.lower().endswith(
        (".gz", ".seg.nrrd", ".seg.nhdr", ".ome.tif", ".ome.tiff")
    )
    return (path.with_suffix("") if is_double else path).with_suffix("")


def attach_masks(items: Sequence[Item]) -> list[Item]:
    """Give each item the masks that lie beside it under the names that `covnet segment` writes."""

    @cache
    def masks_in(folder: Path) -> dict[str, list[Path]]:
        by_stem = defaultdict(list)
        for path in sorted(folder.iterdir()):
            stem = stem_of(path).name.casefold()
            if stem.endswith(KINDS) and may_be_mask(path):
                by_stem[stem].append(path)
        return by_stem

    def with_masks(item: Item) -> Item:
        path = item.source.path.absolute()
        name = (path if path.is_dir() else stem_of(path)).name.casefold()
        lungs, lesions = (masks_in(path.parent).get(f"{name}_{kind}", []) for kind in KINDS)
        return replace(
            item,
            lungs=next(iter(lungs), None),
            lesions=next(iter(lesions), None),
            duplicate_masks=(*lungs[1:], *lesions[1:]),
        )

    return list(map(with_masks, items))


def without_masks(items: Sequence[Item]) -> list[Item]:
    """Drop the items that are the attached mask of another."""
    masks = {path for item in items for path in item.masks}
    return [item for item in items if item.source.path.absolute() not in masks]


def read_masks(item: Item, scan: Scan) -> dict[str, Tensor]:
    """Read an item's masks as (N, H, W) booleans on the slices of its scan."""
    return {kind: read_region(item, scan, kind) for kind in KINDS if getattr(item, kind)}


def read_region(item: Item, scan: Scan, kind: str, label: int | None = None) -> Tensor:
    """Read one of an item's masks as (N, H, W) booleans on the slices of its scan.

    Args:
        item: An item that has this mask.
        scan: Its scan.
        kind: `lungs` or `lesions`.
        label: The one value or segment to take. By default, all that is marked.
    """
    path: Path = getattr(item, kind)
    for other in item.duplicate_masks:
        # A mask that was corrected in another program is often saved beside the original.
        if stem_of(other).name.casefold() == stem_of(path).name.casefold():
            reason = f"{other.name} is a mask of the same scan's {kind}. Move one of the two away."
            raise UnreadableError(path, reason)
    region = read_marked(path, scan, label)
    if (
        scan.kind == "image"
        and region[0, [0, 0, -1, -1], [0, -1, 0, -1]].all()
        and not region.all()
    ):
        raise UnreadableError(
            path,
            f"It marks all four corners of the image as {kind}, so it seems to be inverted. Draw "
            "the region in white on black.",
        )
    return region


def is_mask(slices: Tensor) -> bool:
    """Say whether slices hold a few flat labels, and not CT. JPEG blurs the labels a little."""
    sample = slices[:: -(-len(slices) // _SAMPLED_SLICES)]
    low, high = sample.aminmax()
    if low == high:
        return False
    ripple = _JPEG_RIPPLE * (high - low)
    flat = (sample <= low + ripple) | (sample >= high - ripple)
    levels = (sample * 255).round().to(torch.uint8).flatten().bincount().count_nonzero()
    return bool(levels <= _MAX_LABELS or flat.count_nonzero() >= _MIN_FLAT_SHARE * flat.numel())
