"""Decoded slices on the canvas, kept in the cache so that memory does not grow with the data."""

import hashlib
import json
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, fields, replace

import numpy as np
import torch
from torch import Tensor

from covnet.data.given_masks import KINDS
from covnet.data.intake import A_MASK, Intake, Reading, attempt, is_long, naming, take, workers_for
from covnet.data.items import Item, fault, refuse
from covnet.data.needs import Needs
from covnet.data.patients.likeness import COPY_SIDE, signature
from covnet.errors import CovnetError
from covnet.imaging import MaskError, ReadOptions, Scan, read_scan, resize
from covnet.process import ranks, workers
from covnet.segmentation import lung_box
from covnet.storage.cache import Cache, code_hash, digest

_DATA = ("given_masks", "intake", "patients/likeness", "store/slices")
CODE = code_hash("imaging", "segmentation", *(f"data/{name}.py" for name in _DATA))
"""A key for all that decides what is stored, the built-in segmenter's weights included."""

Entries = dict[tuple[str, str], bytes]
"""Cache entries by their kind and key."""


@dataclass(frozen=True)
class Decoded:
    """What is known of an item once it has been read.

    Attributes:
        fingerprints: A hash of each slice's pixels, before the canvas.
        open: Whether each slice shows open lungs. A loose image always counts as open.
        marks: A hash of each slice's given masks, if they were read.
        lesion: Whether each slice's lesion mask marks anything, if it was read.
        unsuitable: Why it is not a chest CT in a lung window, if it was screened.
        notes: What the reader decided or noticed.
        first: The index of the first of these slices in the whole scan.
        stride: The step from one of these slices to the next in the whole scan.
        has_hu: Whether the slices were windowed from Hounsfield units.
    """

    fingerprints: list[str] = field(default_factory=list)
    open: list[bool] = field(default_factory=list)
    marks: list[str] = field(default_factory=list)
    lesion: list[bool] = field(default_factory=list)
    unsuitable: str | None = None
    notes: list[str] = field(default_factory=list)
    first: int = 0
    stride: int = 1
    has_hu: bool = False


def _levels(values: Tensor) -> bytes:
    return (values * 255).round().to(torch.uint8).numpy().tobytes()


def _hash(layers: Tensor) -> str:
    content = repr(tuple(layers.shape[-2:])).encode() + _levels(layers)
    return hashlib.sha256(content).hexdigest()[:24]


class SliceStore:
    """Decodes each item once, and serves its slices as uint8.

    Args:
        items: The dataset.
        needs: The canvas, and which masks to read.
        reading: How files become slices.
    """

    def __init__(self, items: Sequence[Item], needs: Needs, reading: ReadOptions) -> None:
        self.items = tuple(items)
        self.canvas, self.reading, self.cache = needs.canvas, reading, Cache()
        self.for_unet = needs.classes is None
        self.intake = Intake(**{rule.name: getattr(needs, rule.name) for rule in fields(Intake)})
        self.with_masks = self.for_unet or bool(needs.masks and needs.masks.given)
        self._keys: dict[int, str] = {}

    def fill(self, faults: Sequence[str] = ()) -> list[Decoded]:
        """Decode what the cache lacks, shared among the ranks.

        Unreadable files are refused in one list, with the `faults` that were found earlier.
        """
        # If reading takes long, the faults that are already known are reported at once.
        if is_long(self.items):
            ranks.on_first(lambda: refuse(faults))

        def fill_share() -> list[Decoded | str]:
            with closing(self.decoding(items := ranks.share(self.items))) as outcomes:
                return list(ranks.progress(outcomes, "Reading", "file", len(items)))

        outcomes = ranks.dealt_back(ranks.on_each(fill_share))
        unreadable = [outcome for outcome in outcomes if isinstance(outcome, str)]
        ranks.on_first(lambda: refuse([*faults, *unreadable]))
        return [outcome for outcome in outcomes if isinstance(outcome, Decoded)]

    def decoding(self, items: Sequence[Item]) -> Generator[Decoded | str, None, None]:
        """Yield what is known of each item, or its fault, while other processes decode ahead."""
        cached = [self._recall(item) for item in items]
        missing = [item for item, decoded in zip(items, cached, strict=True) if decoded is None]
        self.cache.reserve(len(missing) * ranks.world() * self.canvas.size**2)

        def lost(item: Item, reason: str) -> tuple[Decoded | str, int]:
            return fault(item.source.path, reason), 0

        outcomes = workers.mapped(self._store, missing, lost, at_most=workers_for(missing))
        with closing(outcomes):
            for decoded in cached:
                before = self.cache.written
                outcome, size = (decoded, 0) if decoded else next(outcomes)
                self.cache.written = before + size  # Another process may have written them.
                yield outcome

    def _store(self, item: Item) -> tuple[Decoded | str, int]:
        """Decode an item into the cache, and count the bytes."""
        if isinstance(outcome := attempt(item, lambda: self._decode(item)), str):
            return outcome, 0
        decoded, entries = outcome
        self._put(entries)
        return decoded, sum(map(len, entries.values()))

    def slice(self, item: int, fingerprint: str) -> Tensor:
        """Return one slice as (1, S, S). For a U-Net, its masks follow as further channels."""
        payload = self._get(item, "slices", digest(CODE, fingerprint, self.canvas))
        return torch.from_numpy(payload).view(-1, self.canvas.size, self.canvas.size)

    def given(self, item: int, mask_hash: str) -> Tensor:
        """Return the lung and lesion mask that came with a slice, as (2, S, S)."""
        payload = self._get(item, "masks", digest(CODE, mask_hash, self.canvas))
        return torch.from_numpy(payload).view(-1, self.canvas.size, self.canvas.size)

    def thumbnail(self, item: int, fingerprint: str) -> np.ndarray:
        """Return a small square image of a slice in [0, 1], which no setting changes."""
        payload = self._get(item, "sources", digest(CODE, fingerprint, "thumbnail"))
        return payload.reshape(math.isqrt(len(payload)), -1).astype(np.float32) / 255

    def signature(self, item: int) -> np.ndarray:
        """Return the signature of an item's middle slice, for inferring patients."""
        if item not in self._keys:  # Making a key looks at every file of a series.
            self._keys[item] = self._source_key(self.items[item])
        return self._get(item, "sources", digest(self._keys[item], "signature"))

    def read(self, item: Item) -> Scan:
        """Read an item on its own grid."""
        with naming(item):
            return read_scan(item.source, self.reading)

    def _get(self, item: int, kind: str, key: str) -> np.ndarray:
        """Return an entry, decoding its item again if the cache has lost it."""
        payload: bytes | memoryview | None = self.cache.get(kind, key)
        if payload is None:
            with naming(self.items[item]):
                entries = self._decode(self.items[item])[1]
            self._put(entries)
            if (payload := entries.get((kind, key))) is None:
                path = self.items[item].source.path
                raise CovnetError(f"{path} changed during the run. Start a new run.")
        return np.frombuffer(bytearray(payload), np.uint8)

    def _put(self, entries: Entries) -> None:
        for (kind, key), payload in entries.items():
            self.cache.put(kind, key, payload)

    def _reads_masks(self, item: Item) -> bool:
        return self.with_masks or item.slice_labels is not None

    def _source_key(self, item: Item) -> str:
        masks = item.masks if self._reads_masks(item) else []
        stats = [(str(path.absolute()), path.stat()) for path in (*item.source.files, *masks)]
        # The change time catches an edit that restores the size and the modification time.
        files = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
        intake = self.intake
        slice_rule = intake.open_lungs, intake.step, intake.segmenter_version
        rules = None if item.source.kind == "image" else slice_rule, intake.usual_field
        return digest(CODE, files, self.reading, rules, item.screened, self.for_unet)

    def _recall(self, item: Item) -> Decoded | None:
        try:
            key = self._source_key(item)
        except OSError:  # Reading the item will report the cause.
            return None
        if (payload := self.cache.get("sources", key)) is None:
            return None
        self.cache.touch("sources", key)
        self.cache.touch("sources", digest(key, "signature"))
        decoded = Decoded(**json.loads(bytes(payload)))
        keys = (digest(CODE, fingerprint, self.canvas) for fingerprint in decoded.fingerprints)
        return decoded if all(self.cache.touch("slices", key) for key in keys) else None

    def _decode(self, item: Item) -> tuple[Decoded, Entries]:
        try:
            reading = take(
                replace(item, screened=False) if self.for_unet else item,
                self.intake,
                self.reading,
                masks=self._reads_masks(item),
                choose=not self.for_unet,
            )
        except MaskError:
            decoded, entries = Decoded(unsuitable=A_MASK), Entries()
        else:
            decoded, entries = self._slices(item, reading)
        entries["sources", self._source_key(item)] = json.dumps(asdict(decoded)).encode()
        return decoded, entries

    def _slices(self, item: Item, reading: Reading) -> tuple[Decoded, Entries]:
        scan, masks = reading.scan, reading.masks
        slices = scan.slices
        decoded = Decoded(
            open=reading.open,
            lesion=masks["lesions"].flatten(1).any(1).tolist() if "lesions" in masks else [],
            unsuitable=reading.oddity,
            notes=[*scan.notes, *(f"Caution: {text}." for text in reading.cautions)],
            first=reading.positions.start,
            stride=reading.positions.step,
            has_hu=scan.in_hu,
        )
        entries = Entries()
        # `segment` shows the U-Net a scan's lungs alone, so it has to train on the same crop.
        cropped = self.for_unet and masks
        rows, columns = lung_box(next(iter(masks.values()))) if cropped else (slice(None),) * 2
        side = min(COPY_SIDE, *slices.shape[2:])
        for index, image in enumerate(slices):
            slice_masks = {kind: mask[index, None].float() for kind, mask in masks.items()}
            layers = torch.stack([image, *(slice_masks.values() if self.for_unet else ())])
            decoded.fingerprints.append(fingerprint := _hash(layers))
            on_canvas = self.canvas(layers[..., rows, columns])
            entries["slices", digest(CODE, fingerprint, self.canvas)] = _levels(on_canvas)
            thumbnail = resize(image[None], (side, side)).clamp(0, 1)
            entries["sources", digest(CODE, fingerprint, "thumbnail")] = _levels(thumbnail)
            if slice_masks and not self.for_unet:
                given = torch.stack([slice_masks.get(kind, image * 0) for kind in KINDS])
                decoded.marks.append(mask_hash := _hash(given))
                entries["masks", digest(CODE, mask_hash, self.canvas)] = _levels(self.canvas(given))
        middle = signature(slices[len(slices) // 2, 0].numpy())
        entries["sources", digest(self._source_key(item), "signature")] = middle.tobytes()
        return decoded, entries
