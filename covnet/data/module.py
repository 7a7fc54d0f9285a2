"""The DataModule that every dataset extends by listing its items."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import pandas as pd
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from covnet import ranks
from covnet.data import splits
from covnet.data.batches import Batch, ShuffledBatches, Slices, ordered_batches
from covnet.data.classes import match_classes, order_classes
from covnet.data.items import Finder, Item, refuse
from covnet.data.manifest import (
    has_patient,
    name_patients,
    rejoin,
    relative_path,
    slice_rows,
    with_patients,
)
from covnet.data.splits import PublishedSplit
from covnet.data.store import SliceStore
from covnet.errors import CovnetError
from covnet.imaging import Canvas


def _as_is(batch: Any) -> Any:
    return batch


@dataclass(eq=False)
class SliceData(LightningDataModule):
    """Labelled CT slices, split by patient.

    Args:
        root: The dataset's folder. Built-in sets default to theirs under `COVNET_DATA`.
        protocol: `patient` keeps each patient in one part. `published` splits by slice, as the
            papers do, which inflates every figure.
        fold: The fold to test on. By default the dataset's own split, or else the first fold.
        folds: The number of folds.
        seed: The split's seed. `seed_everything` never changes the split.
        positive: The positive class of a binary task, where the names do not settle it.
        published: The split of the `published` protocol.
        canvas: The size and fit that make slices batchable.
        open_lungs: Which slices of a volume are used: those with enough lung area, those that
            a HOG + SVM fitted to that rule accepts, or all.
        views: How often an epoch shows each training slice. A fitted head gets the slice as it
            is, and augmented for each further view.
        batch_size: Slices per step, over all devices together.
        num_workers: Loader processes per device. By default up to four on a GPU, none on a CPU.
    """

    root: str | None = None
    protocol: Literal["patient", "published"] = "patient"
    fold: int | None = None
    folds: int = 5
    seed: int = 0
    positive: str | int | None = None
    published: PublishedSplit = field(default_factory=PublishedSplit)
    canvas: Canvas = field(default_factory=Canvas)
    open_lungs: Literal["lung_area", "hog_svm", "all"] = "lung_area"
    views: int = 1
    batch_size: int = 32
    num_workers: int | None = None

    title: ClassVar[str]
    """The dataset's name in reports."""
    folder: ClassVar[str | None] = None
    """A built-in set's folder under `COVNET_DATA`."""

    def __post_init__(self) -> None:
        super().__init__()
        if self.folds < 2 or not 0 <= (self.fold or 0) < self.folds:
            raise CovnetError(
                f"data.fold is {self.fold} and data.folds is {self.folds}. There must be at least "
                "two folds, and they count from 0."
            )
        if self.batch_size < 2:
            raise CovnetError("data.batch_size must be at least 2: scaling uses batch statistics.")
        if self.seed < 0 or (self.num_workers or 0) < 0 or self.views < 1:
            raise CovnetError("data.seed and data.num_workers start at 0, and data.views at 1.")
        self.items: list[Item] = []
        self.classes: list[str] = []
        self.manifest = pd.DataFrame()
        self._faults: list[str] = []

    def list_items(self, root: Path, find: Finder) -> Iterable[Item]:
        """List the dataset. Each dataset implements this, finding its scans with `find`."""
        raise NotImplementedError

    def fetch(self, root: Path) -> None:
        """Create a built-in set's missing folder, or say how to."""
        raise NotImplementedError

    @property
    def location(self) -> Path:
        """The dataset's folder."""
        if self.root is not None:
            return Path(os.path.normpath(Path(self.root).expanduser()))
        if self.folder is None:
            raise CovnetError("Say where the scans are with --data.root=FOLDER.")
        return Path(os.environ.get("COVNET_DATA") or "data").expanduser() / self.folder

    @property
    def patients(self) -> Literal["given", "inferred"]:
        """Whether the data says who every slice belongs to."""
        return "given" if all(map(has_patient, self.items)) else "inferred"

    def find(self) -> None:
        """List the items, after fetching a missing built-in set. No pixels are read."""
        self.items, self._faults = ranks.on_first(self.listing)

    def listing(self) -> tuple[list[Item], list[str]]:
        """Return the items, and what is wrong with any others."""
        root, finder = self.location, Finder()
        try:
            if self.root is None and not (root.is_dir() and any(root.iterdir())):
                self.fetch(root)
            if not root.is_dir():
                raise CovnetError(f"There is no folder {root}. Check --data.root.")
            items = list(self.list_items(root, finder))
        except OSError as error:
            raise CovnetError(f"Cannot use {error.filename}: {error.strerror}.") from error
        if not items:
            refuse(finder.faults)
            raise CovnetError(f"{root} holds no pictures or scans. Check --data.root.")
        return items, finder.faults

    def name_classes(self) -> list[str]:
        """Settle the classes of a classification task, the positive one last."""
        positive = None if self.positive is None else str(self.positive)
        if len({item.label for item in self.items}) < 2:
            refuse(self._faults)
        self.classes = order_classes((item.label for item in self.items), positive)
        return self.classes

    def adopt_classes(self, classes: Sequence[str]) -> None:
        """Use a trained model's classes, matching the labels to them by name."""
        names = match_classes((item.label for item in self.items), classes)
        self.items = [replace(item, label=names[item.label]) for item in self.items]
        self.classes = list(classes)

    def keep(self, paths: Iterable[str]) -> None:
        """Forget all items but those with these manifest paths."""
        wanted, root = set(paths), self.location
        self.items = [i for i in self.items if relative_path(i, root) in wanted]
        self._faults = []

    def read(self, *, masks: bool = False, split: pd.DataFrame | None = None) -> None:
        """Decode the items and build the manifest.

        Args:
            masks: Load the masks as well.
            split: A run's stored split, which then gives the rows, patients and parts.
        """
        self.store = SliceStore(self.items, self.canvas, masks=masks)
        decoded = self.store.fill(self._faults)
        rows = self.label_slices(slice_rows(self.items, decoded, self.location))
        if split is not None:
            self.manifest = ranks.on_first(lambda: rejoin(rows, split))
            return
        # A dataset's own split is kept even if it files one picture under two labels, since that
        # cannot flatter a model.
        by_label = self._has_own_split()
        names = ranks.on_first(lambda: name_patients(self.store, decoded, by_label=by_label))
        self.manifest = with_patients(rows, self.items, names)

    def label_slices(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows with their labels. Override this if a scan's slices differ in label."""
        return rows

    def _has_own_split(self) -> bool:
        parts = {item.part for item in self.items}
        return self.fold is None and None not in parts and {"train", "test"} <= parts

    def split(self) -> None:
        """Fill the manifest's `part` column."""
        self.manifest = self.manifest.assign(part=ranks.on_first(self.draw_parts))
        by_patient = self.protocol == "patient"
        ranks.on_first(lambda: splits.check_parts(self.manifest, by_patient=by_patient))

    def follow(self, manifest: pd.DataFrame) -> None:
        """Take the rows, patients and parts of another manifest of the same files."""
        taken = manifest[["path", "slice", "scan", "patient", "part"]]
        self.manifest = self.manifest.drop(columns=["scan", "patient", "part"]).merge(taken)

    def draw_parts(self) -> pd.Series:
        """Return each row's part, whether or not the split is fit to train on."""
        manifest, by_patient = self.manifest, self.protocol == "patient"
        if self._has_own_split():
            parts = manifest["part"]
            if not (parts == "val").any():
                parts = splits.add_validation(manifest, parts, self.seed, by_patient=by_patient)
        elif by_patient:
            parts = splits.fold_by_patient(manifest, self.fold or 0, self.folds, self.seed)
        else:
            parts = splits.split_by_slice(
                manifest, self.published, self.fold, self.folds, self.seed
            )
        return parts

    def rows(self, *parts: str) -> list[int]:
        """Return the manifest rows of some parts."""
        return list(self.manifest.index[self.manifest["part"].isin(parts)])

    @property
    def step_size(self) -> int:
        """The global size of a training batch."""
        return min(self.batch_size, len(self.rows("train")))

    def slices(self) -> Slices:
        """Return the manifest as a torch dataset."""
        return Slices(self.store, self.manifest, self.classes)

    def train_dataloader(self) -> DataLoader[Batch]:
        """Return shuffled batches of the training part."""
        assert self.trainer is not None
        if self.step_size < ranks.world():
            raise CovnetError(
                f"A batch of {self.step_size} slices cannot be shared among {ranks.world()} "
                "devices. Raise --data.batch_size or use fewer devices."
            )
        # Workers prefetch before Lightning sets the epoch, and after a resume `current_epoch` is
        # still one too low here.
        epoch = self.trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        return self._loader(
            ShuffledBatches(self.rows("train") * self.views, self.step_size, seed, epoch)
        )

    def val_dataloader(self) -> DataLoader[Batch]:
        """Return the validation part in order."""
        return self._loader(ordered_batches(self.rows("val"), self.batch_size, even=True))

    def _loader(self, batches: Iterable[list[int]]) -> DataLoader[Batch]:
        assert self.trainer is not None
        on_gpu = self.trainer.strategy.root_device.type == "cuda"
        workers = self.num_workers
        if workers is None:
            # On a CPU, workers would only take cores from the model.
            workers = min(4, max(ranks.cores() // self.trainer.num_devices - 1, 0)) if on_gpu else 0
        return DataLoader(
            self.slices(),
            batch_size=None,
            sampler=batches,
            collate_fn=_as_is,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=on_gpu,
            # Without its own generator, starting a loader would draw from the model's.
            generator=torch.Generator(),
        )
