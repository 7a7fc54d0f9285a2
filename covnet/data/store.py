"""Decoded slices on the canvas, kept in the cache so that memory does not grow with the data."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor

from covnet import ranks
from covnet.data.items import Item, fault, refuse
from covnet.data.patients import signature
from covnet.errors import CovnetError
from covnet.imaging import Canvas, read_mask, read_scan
from covnet.segmentation import is_open, lung_area, lung_box
from covnet.storage.cache import Cache, digest

# Raise this when reading, the canvas, patient inference or the open-lung rule change.
VERSION = 1


@dataclass(frozen=True)
class Decoded:
    """What is known of an item once it has been read.

    Attributes:
        fingerprints: A hash of each slice's pixels, before the canvas.
        open: Whether each slice shows open lungs. Loose pictures always count as open.
        blank: Whether every pixel has one grey.
    """

    fingerprints: list[str]
    open: list[bool]
    blank: bool


def _levels(values: Tensor) -> np.ndarray:
    return (values * 255).round().to(torch.uint8).numpy()


def read_masks(item: Item, slices: Tensor) -> dict[str, Tensor]:
    """Read an item's masks as (N, H, W) booleans, checking that they fit its slices."""
    masks = {}
    for name, path in (("lungs", item.lungs), ("lesions", item.lesions)):
        if path is not None:
            masks[name] = read_mask(path) > 0
            if masks[name].shape != slices[:, 0].shape:
                raise CovnetError(
                    f"{path}: the mask's shape {tuple(masks[name].shape)} differs from its "
                    f"scan's {tuple(slices[:, 0].shape)}."
                )
    return masks


class SliceStore:
    """Decodes each item once, and serves its slices as uint8.

    Args:
        items: The dataset.
        canvas: What makes the slices batchable.
        masks: Store the lung and lesion masks as further channels.
    """

    def __init__(self, items: Sequence[Item], canvas: Canvas, *, masks: bool = False) -> None:
        self.items = items
        self.canvas = canvas
        self.masks = masks
        self.cache = Cache()

    def fill(self, faults: Sequence[str] = ()) -> list[Decoded]:
        """Decode what the cache lacks, shared among the ranks.

        Unreadable files are refused in one list, with the `faults` that were found earlier.
        """
        shares = ranks.on_each(self._fill_share)
        outcomes = [shares[i % len(shares)][i // len(shares)] for i in range(len(self.items))]
        ranks.on_first(lambda: refuse([*faults, *(o for o in outcomes if isinstance(o, str))]))
        return [outcome for outcome in outcomes if isinstance(outcome, Decoded)]

    def _fill_share(self) -> list[Decoded | str]:
        items = ranks.share(self.items)
        outcomes: dict[int, Decoded | str] = {
            index: known for index, item in enumerate(items) if (known := self._recall(item))
        }
        missing = [index for index in range(len(items)) if index not in outcomes]
        files = sum(len(items[index].source.files) for index in missing)
        self.cache.reserve(files * ranks.world() * self.canvas.size**2)
        for index in ranks.progress(missing, "Reading", "file"):
            item = items[index]
            try:
                read = self._read(item)
            except CovnetError as error:
                outcomes[index] = fault(item.source.path, str(error))
            else:
                outcomes[index] = self._store(item, *read)[0]
        return [outcomes[index] for index in range(len(items))]

    def get(self, item: int, index: int, fingerprint: str) -> Tensor:
        """Return one slice as (channels, size, size), decoding it again if the cache lost it."""
        payload = self.cache.get("slices", self._slice_key(fingerprint))
        if payload is None:
            source = self.items[item]
            decoded, _, slices = self._store(source, *self._read(source))
            if decoded.fingerprints[index : index + 1] != [fingerprint]:
                raise CovnetError(f"{source.source.path} changed during the run. Start a new run.")
            payload = memoryview(slices[index])
        size = self.canvas.size
        return torch.frombuffer(bytearray(payload), dtype=torch.uint8).view(-1, size, size)

    def signature(self, item: int) -> np.ndarray:
        """Return the signature of an item's middle slice, for inferring patients."""
        source = self.items[item]
        payload = self.cache.get("sources", digest(self._source_key(source), "signature"))
        if payload is None:
            return self._store(source, *self._read(source))[1]
        return np.frombuffer(payload, np.uint8)

    def _source_key(self, item: Item) -> str:
        masks = [path for path in (item.lungs, item.lesions) if path and self.masks]
        stats = [(str(path.absolute()), path.stat()) for path in (*item.source.files, *masks)]
        # The change time catches an edit that restores the size and the modification time.
        return digest(VERSION, [(p, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for p, s in stats])

    def _slice_key(self, fingerprint: str) -> str:
        return digest(VERSION, fingerprint, self.canvas)

    def _recall(self, item: Item) -> Decoded | None:
        try:
            key = self._source_key(item)
        except OSError:  # reading the item reports the cause
            return None
        if (payload := self.cache.get("sources", key)) is None:
            return None
        self.cache.touch("sources", key)
        self.cache.touch("sources", digest(key, "signature"))
        decoded = Decoded(**json.loads(bytes(payload)))
        whole = all(self.cache.touch("slices", self._slice_key(f)) for f in decoded.fingerprints)
        return decoded if whole else None

    def _read(self, item: Item) -> tuple[Tensor, list[Tensor]]:
        slices = read_scan(item.source).slices
        return slices, list(read_masks(item, slices).values()) if self.masks else []

    def _store(
        self, item: Item, slices: Tensor, masks: list[Tensor]
    ) -> tuple[Decoded, np.ndarray, list[bytes]]:
        fingerprints, payloads = [], []
        # `segment` shows the U-Net a scan's lungs alone, so it has to train on the same crop.
        rows, columns = lung_box(masks[0]) if masks else (slice(None), slice(None))
        for index, picture in enumerate(slices):
            layers = torch.stack([picture, *(mask[index, None].float() for mask in masks)])
            content = repr(tuple(picture.shape[1:])).encode() + _levels(layers).tobytes()
            fingerprints.append(hashlib.sha256(content).hexdigest()[:24])
            payloads.append(_levels(self.canvas(layers[..., rows, columns])).tobytes())
            self.cache.put("slices", self._slice_key(fingerprints[-1]), payloads[-1])
        is_picture = item.source.kind == "picture"
        opened = [True] * len(slices) if is_picture else is_open(lung_area(slices)).tolist()
        decoded = Decoded(fingerprints, opened, blank=bool(slices.min() == slices.max()))
        likeness = signature(slices[len(slices) // 2, 0].numpy())
        key = self._source_key(item)
        self.cache.put("sources", digest(key, "signature"), likeness.tobytes())
        self.cache.put("sources", key, json.dumps(asdict(decoded)).encode())
        return decoded, likeness, payloads
