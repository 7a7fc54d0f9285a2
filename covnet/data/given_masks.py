"""Masks that come with a scan: where they lie, and how they are told from CT."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from covnet.data.items import Item
from covnet.imaging import Scan, read_mask

KINDS = ("lungs", "lesions")
_MAX_LABELS = 8
_JPEG_RIPPLE = 0.06  # of the range of grey levels
_MIN_FLAT_SHARE = 0.97


def stem_of(path: Path) -> Path:
    """Return a path without its suffix, which may be a double one such as `.nii.gz`."""
    return (path.with_suffix("") if path.suffix.lower() == ".gz" else path).with_suffix("")


def attach_masks(items: Sequence[Item]) -> list[Item]:
    """Give each item the masks that lie beside it under the names that `covnet segment` writes."""

    @cache
    def files(folder: Path) -> dict[str, Path]:
        return {stem_of(path).name.casefold(): path for path in folder.iterdir() if path.is_file()}

    def with_masks(item: Item) -> Item:
        path = item.source.path.absolute()
        name = (path if path.is_dir() else stem_of(path)).name.casefold()
        lungs, lesions = (files(path.parent).get(f"{name}_{kind}") for kind in KINDS)
        return replace(item, lungs=lungs, lesions=lesions)

    return list(map(with_masks, items))


def without_masks(items: Sequence[Item]) -> list[Item]:
    """Drop the items that are the attached mask of another."""
    masks = {path for item in items for path in (item.lungs, item.lesions)}
    return [item for item in items if item.source.path.absolute() not in masks]


def read_masks(item: Item, scan: Scan) -> dict[str, Tensor]:
    """Read an item's masks as (N, H, W) booleans on the slices of its scan."""
    paths = zip(KINDS, (item.lungs, item.lesions), strict=True)
    return {kind: read_mask(path, like=scan) > 0 for kind, path in paths if path is not None}


def is_mask(slices: Tensor) -> bool:
    """Say whether slices hold a few flat labels, and not CT. JPEG blurs the labels a little."""
    sample = slices[:: -(-len(slices) // 8)]
    low, high = sample.aminmax()
    if low == high:
        return False
    ripple = _JPEG_RIPPLE * (high - low)
    flat = (sample <= low + ripple) | (sample >= high - ripple)
    levels = (sample * 255).round().to(torch.uint8).flatten().bincount().count_nonzero()
    return bool(levels <= _MAX_LABELS or flat.float().mean() >= _MIN_FLAT_SHARE)
