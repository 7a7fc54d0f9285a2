"""The DataModule that every dataset extends by listing its items."""

import copy
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import pandas as pd
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from covnet.data.assembly import assemble, outline, relative_path
from covnet.data.batches import Batch, Batcher, OrderedBatches, Steps, TrainingBatches
from covnet.data.changes import require_columns
from covnet.data.cohort import Cohort
from covnet.data.intake import Intake, OpenLungs
from covnet.data.items import Finder, Item, Listing, refuse, report
from covnet.data.needs import Needs
from covnet.data.open_slices import keep_open_slices
from covnet.data.patients.numbering import numbered
from covnet.data.renaming import renamed
from covnet.data.siblings import NoSuchFoldError, check_siblings, has_fold
from covnet.data.splits import PublishedSplit, Splitter, group_values
from covnet.data.tables.classes import order_classes, order_grades
from covnet.errors import CovnetError
from covnet.imaging import SLICE_STEP, Canvas, ReadOptions
from covnet.process import ranks

# One core augments about 100 slices a second for a U-Net, and 1,000 for a classifier.
_MAX_WORKERS = {"train": 16, "other": 4}
# In Python, these settings may be dicts, as they are in YAML.
_SECTIONS: dict[str, type] = {"published": PublishedSplit, "canvas": Canvas, "reading": ReadOptions}


def _as_is(batch: Any) -> Any:
    return batch


@dataclass(eq=False)
class SliceData(LightningDataModule):
    """Labelled CT slices, split by patient.

    Args:
        root: The dataset's folder. Built-in sets default to theirs under `COVNET_DATA`.
        protocol: `patient` keeps each patient in one set. `published` splits by slice, as the
            papers do, which makes every result optimistically biased.
        fold: The fold to test on. By default the dataset's own split, or else the first fold.
        folds: The number of folds.
        group: A column, such as the hospital. Each of its values is then a fold.
        numbered_within: A column, such as the hospital, if each of its values numbers its own
            patients; `folder` if each folder in the root does; `all` if ids are unique.
        seed: The split's seed. `seed_everything` never changes the split.
        positive: The positive class of a binary task, if the class names do not show it.
        order: The classes from the lowest to the highest, if they are grades.
        rename: New names for classes, as in `{COVID-19: covid, CAP: other}`. Several classes may
            get one name.
        published: The split of the `published` protocol.
        canvas: The square that slices are resized to, so that they form batches.
        reading: How volumes and series become slices.
        open_lungs: Which slices of a volume are used: those with enough lung area, by the
            built-in segmenter or by the fuzzy mask (`lung_area`); those that a HOG + SVM fitted
            to the latter accepts; or all.
        slice_step: From a volume with thinner slices, take one slice in this many millimetres.
            0 takes every slice, and so does `open_lungs: all`.
        views: How often an epoch shows each training slice. A fitted head gets the slice as it
            is, and augmented for each further view.
        batch_size: Slices per step, over all devices together.
        num_workers: Loader processes per device. By default up to 16 on a GPU, none on a CPU.
    """

    root: str | None = None
    protocol: Literal["patient", "published"] = "patient"
    fold: int | None = None
    folds: int = 5
    group: str | None = None
    seed: int = 0
    positive: str | int | None = None
    order: list[str | int] | None = None
    published: PublishedSplit = field(default_factory=PublishedSplit)
    canvas: Canvas = field(default_factory=Canvas)
    reading: ReadOptions = field(default_factory=ReadOptions)
    open_lungs: OpenLungs = "builtin"
    slice_step: float = SLICE_STEP
    views: int = 1
    batch_size: int = 32
    num_workers: int | None = None
    numbered_within: str | None = field(default=None, kw_only=True)
    rename: dict[str, str] | None = field(default=None, kw_only=True)

    title: ClassVar[str]
    """The dataset's name in reports."""
    folder: ClassVar[str | None] = None
    """A built-in set's folder under `COVNET_DATA`."""
    known_to_builtin: ClassVar[bool] = False
    """Whether the built-in segmenter was trained on this dataset's masks."""

    def __post_init__(self) -> None:
        super().__init__()
        for name, kind in _SECTIONS.items():
            if isinstance(value := getattr(self, name), Mapping):
                setattr(self, name, kind(**value))
        self.splitter = Splitter(
            self.protocol, self.fold, self.folds, self.group, self.seed, self.published
        )
        if self.batch_size < 2:
            raise CovnetError("data.batch_size must be at least 2: scaling uses batch statistics.")
        if (self.num_workers or 0) < 0 or self.views < 1:
            raise CovnetError("data.num_workers must be 0 or more, and data.views 1 or more.")
        if not 0 <= self.slice_step < math.inf:
            raise CovnetError("data.slice_step is a number of millimetres, or 0 for every slice.")
        # In a cross-validation: the splits that its folds have stored so far, by their number.
        self.siblings: Mapping[int, pd.DataFrame] | None = None
        self._cohort: Cohort | None = None
        self._needs: Needs | None = None
        self._is_fixed = False

    def list_items(self, root: Path, find: Finder) -> Iterable[Item]:
        """List the dataset. Each dataset implements this, finding its scans with `find`."""
        raise NotImplementedError

    def fetch(self, root: Path) -> None:
        """Create a built-in set's missing folder, or say how to."""
        raise NotImplementedError

    def identify(self, items: Sequence[Item]) -> list[Item]:
        """Add what the layout says about patients, once masks and other files are left out."""
        return list(items)

    def _identified(self, items: Sequence[Item]) -> list[Item]:
        return numbered(self.identify(items), self.location, self.numbered_within, self.group)

    @property
    def location(self) -> Path:
        """The dataset's folder.

        It is absolute, so that one listing holds for all folds, whose stored `root` is absolute.
        """
        if self.root is not None:
            return Path(os.path.normpath(Path(self.root).expanduser().absolute()))
        if self.folder is None:
            raise CovnetError("Say where the scans are with --data.root=FOLDER.")
        return Path(os.environ.get("COVNET_DATA") or "data").expanduser().absolute() / self.folder

    def prepare_data(self) -> None:
        """Fetch a built-in set if it is missing."""
        root = self.location
        if self.root is None and not (root.is_dir() and any(root.iterdir())):
            self.fetch(root)

    def listing(self) -> Listing:
        """List the dataset afresh, after fetching it if need be. No pixels are read."""
        root, finder = self.location, Finder()
        try:
            self.prepare_data()
            if not root.is_dir():
                raise CovnetError(f"There is no folder {self.root or root}. Check --data.root.")
            items = list(self.list_items(root, finder))
        except OSError as error:
            raise CovnetError(f"Cannot use {error.filename}: {error.strerror}.") from error
        if not items:
            refuse(finder.faults)
            raise CovnetError(f"{root} holds no images or scans. Check --data.root.")
        return renamed(finder.listing(items), self.rename or {})

    @cached_property
    def found(self) -> Listing:
        """The dataset's listing, which all ranks share."""
        found = ranks.on_first(self.listing)
        report("Left out", found.left_out)
        return found

    @property
    def label_names(self) -> list[str]:
        """The labels that occur, in alphabetical order."""
        labels = sorted({label for item in self.found.items for label in item.labels})
        if len(labels) < 2:
            refuse(self.found.faults)
        return labels

    @property
    def classes(self) -> list[str]:
        """The classes in a model's order, with the positive one of a binary task last."""
        if self.order is not None:
            return order_grades(self.label_names, list(map(str, self.order)))
        return order_classes(
            self.label_names, None if self.positive is None else str(self.positive)
        )

    @property
    def fold_count(self) -> int:
        """The most folds that a cross-validation can have. Reading may yet empty a group."""
        if self.group is None:
            return self.folds
        return len(group_values(self.group, self._identified(self.found.items)))

    @property
    def intake(self) -> Intake:
        """The rules that these settings ask a new model to follow."""
        return Intake(self.canvas, self.reading.window, self.open_lungs, self.slice_step)

    def needs(self, classes: Sequence[str]) -> Needs:
        """Return the needs of a classifier that takes the data as these settings give it."""
        return Needs(**vars(self.intake), classes=tuple(classes))

    def reading_for(self, needs: Needs) -> ReadOptions:
        """Return how the files are read for a model, which keeps its own window."""
        return replace(self.reading, window=needs.hu_window)

    def outline(self, needs: Needs) -> Cohort:
        """Return a row for each file, split as far as tables and headers tell, without pixels.

        It has at least as many patients as the true cohort, so what it fails, that would fail too.
        """
        cohort = outline(
            self.title, self.found, self.location, needs, self.reading, self._identified
        )
        if self.protocol != "patient" or any(item.slice_labels for item in cohort.items):
            return cohort.with_parts(pd.Series("train", cohort.table.index))
        cohort = cohort.with_parts(self.splitter.parts(cohort))
        self.splitter.check(cohort)
        return cohort

    def read(
        self, needs: Needs, stored: pd.DataFrame | None = None, *, only_stored: bool = False
    ) -> Cohort:
        """Return all slices, before they are split. Every cohort is made here.

        Args:
            needs: What the model asks of the data.
            stored: A run's split, which then gives the rows, patients and parts.
            only_stored: Pass over the scans that this split lacks, in place of refusing them.
        """
        found, root = self.found, self.location
        if stored is not None and only_stored:
            paths = set(stored["path"])
            found = Listing([item for item in found.items if relative_path(item, root) in paths])
        reading = self.reading_for(needs)
        settled: dict[str, str] = {}
        for split in map(require_columns, (self.siblings or {}).values()):
            settled = dict(zip(split["path"], split["patient"], strict=True)) | settled
        return assemble(self.title, found, root, needs, reading, self._identified, stored, settled)

    def split(self, needs: Needs) -> Cohort:
        """Return the slices that count, in their training, validation and test sets."""
        everything = self.read(needs)
        if (siblings := self.siblings) is not None:
            ranks.on_first_patiently(
                lambda: check_siblings(everything, needs, self.splitter, siblings)
            )
            if not has_fold(everything, self.splitter):
                raise NoSuchFoldError(
                    f"There is no fold {self.fold}: each {self.group} with a usable scan has a "
                    "fold with a lower number. Folds count from 0."
                )
        parts = ranks.on_first(lambda: self.splitter.parts(everything))
        cohort = keep_open_slices(everything.with_parts(parts), needs)
        ranks.on_first(lambda: self.splitter.check(cohort))
        return cohort

    def with_cohort(self, cohort: Cohort) -> Self:
        """Return a DataModule that serves this cohort, whatever its own settings would give."""
        other = copy.copy(self)
        other._cohort, other._is_fixed = cohort, True
        return other

    @property
    def cohort(self) -> Cohort:
        """The slices with their split, as the Trainer's model gets them, or as any would."""
        if self._cohort is None:
            self._cohort = self.split(self.needs(self.classes))
        return self._cohort

    def setup(self, stage: str) -> None:
        """Read and split the data for the Trainer's model, and compute the masks that it needs."""
        module = self.trainer.lightning_module if self.trainer else None
        needs: Needs = getattr(module, "needs", None) or self.needs(self.classes)
        if not self._is_fixed and needs != self._needs:
            self._check_agrees(needs)
            self._cohort = self.split(needs)
        self._needs = needs

    def _check_agrees(self, needs: Needs) -> None:
        """A model keeps its own canvas and window, so another choice here would have no effect."""
        wanted, usual = self.intake, Intake()
        rules = ("hu_window", "open_lungs", "slice_step") if needs.classes else ()
        for name in ("canvas", *rules):
            if getattr(wanted, name) not in (getattr(usual, name), getattr(needs, name)):
                raise CovnetError(
                    f"The data's {name} is {getattr(wanted, name)}, and the model's is "
                    f"{getattr(needs, name)}. Give the model `intake=data.intake`."
                )

    @property
    def step_size(self) -> int:
        """The global size of a training batch."""
        return min(self.batch_size, len(self.cohort.rows("train")))

    def train_dataloader(self) -> DataLoader[Batch]:
        """Return shuffled, augmented batches of the training set."""
        if self.step_size < ranks.world():
            raise CovnetError(
                f"A batch of {self.step_size} slices cannot be shared among {ranks.world()} "
                "devices. Raise --data.batch_size or use fewer devices."
            )
        rows, epoch, seed = self.cohort.rows("train"), 0, 0
        if self.trainer is not None:
            # Workers prefetch before Lightning sets the epoch, and after a resume `current_epoch`
            # is still one too low here.
            epoch = (
                len(getattr(self.trainer.lightning_module, "history", ()))
                or self.trainer.current_epoch
            )
            seed = getattr(self.trainer.lightning_module, "seed", 0)
        batches = TrainingBatches(self._batcher(rows), rows * self.views, self.step_size, seed)
        return self._loader(batches, epoch)

    def val_dataloader(self) -> DataLoader[Batch]:
        """Return the validation set in order."""
        return self._in_order("val", even=True)

    def test_dataloader(self) -> DataLoader[Batch]:
        """Return the test set in order."""
        return self._in_order("test", even=True)

    def predict_dataloader(self) -> DataLoader[Batch]:
        """Return the test set in order, with each batch on one rank only."""
        return self._in_order("test", even=False)

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        """Let the model add the features that it has cached."""
        module = self.trainer.lightning_module if self.trainer else None
        completed: Batch = getattr(module, "completed", _as_is)(batch)
        return completed

    def _batcher(self, rows: Sequence[int]) -> Batcher:
        return Batcher(self.cohort, self._needs or self.needs(self.classes), rows)

    def _in_order(self, part: str, *, even: bool) -> DataLoader[Batch]:
        rows = self.cohort.rows(part)
        return self._loader(OrderedBatches(self._batcher(rows), rows, self.batch_size, even=even))

    def _loader(
        self, batches: TrainingBatches | OrderedBatches, epoch: int = 0
    ) -> DataLoader[Batch]:
        trainer, workers = self.trainer, self.num_workers or 0
        on_gpu = trainer is not None and trainer.strategy.root_device.type == "cuda"
        # On a CPU, workers would only take cores from the model.
        if trainer is not None and on_gpu and self.num_workers is None:
            most = _MAX_WORKERS["train" if isinstance(batches, TrainingBatches) else "other"]
            workers = min(most, ranks.cores(trainer.num_devices) - 1)
        return DataLoader(
            batches,
            batch_size=None,
            sampler=Steps(batches, epoch),
            collate_fn=_as_is,
            num_workers=workers,
            persistent_workers=workers > 0,
            # Another way to start them would run the user's script again, and copy the cohort.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            pin_memory=on_gpu,
            # Without its own generator, starting a loader would draw from the model's.
            generator=torch.Generator(),
        )
