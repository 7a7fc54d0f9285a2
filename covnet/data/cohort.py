"""The cohort: a row per slice with its scan, patient, label and whatever else is known of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from covnet.columns import find_column
from covnet.data.exclusions import Exclusion
from covnet.data.items import Item
from covnet.data.store.slices import SliceStore

ROW_COLUMNS = ["path", "slice", "scan", "patient", "label"]
SPLIT_COLUMNS = [*ROW_COLUMNS, "part", "fingerprint"]


@dataclass(frozen=True, eq=False)
class Cohort:
    """Labelled slices. It never changes: splitting and selecting return a new one.

    `SliceData.read` makes it.

    Attributes:
        title: The dataset's name in reports.
        classes: The class names, with a binary task's positive one last; none for a U-Net.
        patients: Whether the data says who every slice belongs to.
        store: The pixels, and the items that they come from.
        excluded: Every scan of the dataset that is not used, with its patient, label and reason.
        in_other_window: The places in `items` of the scans that are not in a lung window.
        has_hounsfield_units: Whether any scan was windowed from HU, and not stored as grey levels.
    """

    title: str
    classes: tuple[str, ...]
    patients: Literal["given", "inferred"]
    store: SliceStore
    excluded: tuple[Exclusion, ...]
    in_other_window: frozenset[int]
    _table: pd.DataFrame = field(repr=False)
    has_hounsfield_units: bool = False

    def __len__(self) -> int:
        return len(self._table)

    @property
    def table(self) -> pd.DataFrame:
        """A copy of the rows: the columns of `split.csv`, and `item`, a place in `items`."""
        return self._table.copy()

    @property
    def items(self) -> tuple[Item, ...]:
        """The images, volumes and series."""
        return self.store.items

    @cached_property
    def headings(self) -> list[str]:
        """The names of the dataset's other columns."""
        return list(dict.fromkeys(heading for item in self.items for heading in item.columns))

    @cached_property
    def columns(self) -> pd.DataFrame:
        """The dataset's other columns as text, with a row per slice."""
        by_item = pd.DataFrame([dict(item.columns) for item in self.items], dtype=str).fillna("")
        return by_item.iloc[self._table["item"].to_numpy()].reset_index(drop=True)

    def column(self, name: str) -> pd.Series:
        """Return one of those columns, under any spelling of its heading."""
        return self.columns[find_column(name, self.headings)]

    @property
    def labels(self) -> Tensor:
        """Each row's place among the classes."""
        return torch.tensor(pd.Index(self.classes).get_indexer(pd.Index(self._table["label"])))

    def rows(self, *parts: str) -> list[int]:
        """Return the rows of `train`, `val` or `test`."""
        return list(map(int, np.flatnonzero(self._table["part"].isin(parts))))

    def with_parts(self, parts: pd.Series | None) -> "Cohort":
        """Return the cohort under another split, or under none."""
        return replace(self, _table=self._table.assign(part=parts))

    def select(self, kept: "pd.Series[bool] | np.ndarray") -> "Cohort":
        """Return the cohort of some rows, numbered anew."""
        return replace(self, _table=self._table[np.asarray(kept)].reset_index(drop=True))

    def following(self, other: pd.DataFrame) -> "Cohort":
        """Return the cohort with the rows, patients and parts of a table of the same files."""
        taken = other[["path", "slice", "scan", "patient", "part"]]
        slices = self._table.drop(columns=["scan", "patient", "part"])
        return replace(self, _table=slices.merge(taken))

    @cached_property
    def addresses(self) -> list[tuple[int, str, str]]:
        """Each row's item, and the hashes under which the store has its pixels and given masks."""
        return list(self._table[["item", "fingerprint", "mark"]].itertuples(False, None))

    def layers(self, rows: Sequence[int]) -> Tensor:
        """Return (B, 1, S, S) slices in [0, 1]. For a U-Net, its masks are further channels."""
        return torch.stack([self.store.slice(*self.addresses[row][:2]) for row in rows]) / 255

    def thumbnail(self, row: int) -> np.ndarray:
        """Return a small square image of a slice, which no setting changes."""
        return self.store.thumbnail(*self.addresses[row][:2])
