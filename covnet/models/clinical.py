"""A branch over the columns of a table, such as age and sex."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covnet.columns import (
    MIN_PATIENTS,
    categories,
    category,
    find_column,
    fits_among,
    is_doubtful,
    is_numeric,
    is_stock_answer,
    number,
)
from covnet.errors import CovnetError

WIDTH = 16
"""The features of one column. A network is built before its categories are known."""
Columns = Mapping[str, np.ndarray]
"""Text values by heading."""


class Clinical(nn.Module):
    """Encodes numbers as they are, and each category as a feature of its own.

    A missing value becomes the training set's median or commonest category. That it was missing
    is no feature, since tests are often ordered because of the diagnosis. A category that is rare
    in the training set could be personal, so it is not stored and has no feature. Values of other
    data than the model's own have to pass `unknown_values` first.

    Args:
        columns: Their headings.
        numbers: Whether all hold numbers, so that each needs only one feature.

    Attributes:
        encodings: For each column, `fill`, and the `categories` unless it holds numbers. Any
            `spellings` give the category for the other ways in which the study wrote it.
    """

    def __init__(self, columns: Sequence[str], numbers: bool = False) -> None:
        super().__init__()
        self.columns, self.numbers = list(columns), numbers
        self.features = len(self.columns) * (1 if numbers else WIDTH)
        self.encodings: dict[str, dict[str, Any]] = {}

    def fit(self, columns: Columns, patients: np.ndarray, training: np.ndarray) -> None:
        """Learn the encodings from the training scans. The others only show how cells are spelt.

        Args:
            columns: A row for each scan of the study.
            patients: Each row's patient.
            training: Whether each row is in the training set.
        """
        for name in self.columns:
            column = columns[find_column(name, columns)]
            if is_numeric(values := column[training]) or self.numbers:
                known = [n for text in values if (n := number(text)) is not None and n == n]
                self.encodings[name] = {"fill": median(known or [0.0]), "categories": None}
                continue
            meant = categories(column)
            held = dict.fromkeys(zip(patients[training], map(meant.get, values), strict=True))
            common = _common(name, Counter(value for _, value in held if value))
            spellings = {category(text): value for text, value in meant.items() if value in common}
            self.encodings[name] = {
                "fill": common[0],
                "categories": common,
                "spellings": {other: value for other, value in spellings.items() if other != value},
            }

    def encode(self, columns: Columns) -> Tensor:
        """Return (B, features), on the CPU."""
        if not self.encodings:
            raise CovnetError("The clinical branch has not been fitted to a training set.")
        blocks = []
        for name, encoding in self.encodings.items():
            values = columns[find_column(name, columns)]
            blocks.append(
                block := np.zeros((len(values), 1 if self.numbers else WIDTH), np.float32)
            )
            for row, text in zip(block, values, strict=True):
                if (known := encoding["categories"]) is not None:
                    row[: len(known)] = np.array(known) == _encoded_as(text, encoding)
                elif (value := number(text)) is None:
                    raise CovnetError(_no_number(name, text))
                else:
                    row[0] = encoding["fill"] if math.isnan(value) else value
        return torch.from_numpy(np.hstack(blocks))

    def forward(self, slices: Tensor) -> Tensor:
        """Refuse: slices alone do not tell these features."""
        raise CovnetError(
            f"The model needs the columns {', '.join(self.columns)}. Give `predict` a table with "
            "them and a `path` column."
        )


def unknown_values(encoders: Sequence[Clinical], columns: Columns) -> dict[int, str]:
    """Return the rows of a table that a model cannot answer, each with the reason.

    Args:
        encoders: The model's. A category that one fold knows is a rare one for the others.
        columns: The whole table, since a dash means something else beside a plus.
    """
    reasons: dict[int, str] = {}
    for name in dict.fromkeys(name for encoder in encoders for name in encoder.encodings):
        own = [encoder.encodings[name] for encoder in encoders if name in encoder.encodings]
        column = columns[find_column(name, columns)]
        if any(encoding["categories"] is None for encoding in own):
            refused = {text: _no_number(name, text) for text in set(column) if number(text) is None}
        else:
            known = {value for e in own for value in (*e["categories"], *e.get("spellings", ()))}
            spelt = {text: category(text) for text in set(column)}
            around = known | set(spelt.values())
            refused = {
                text: f"The model does not know {str(text)!r} in the column {name!r}. Write one "
                f"of {', '.join(map(repr, sorted(known)))}, or leave the cell empty."
                for text, value in spelt.items()
                if value and value not in known
                if not is_doubtful(value) or fits_among(value, around)
            }
        reasons = {row: refused[t] for row, t in enumerate(column) if t in refused} | reasons
    return reasons


def _no_number(name: str, text: str) -> str:
    return f"The column {name!r} holds numbers, and {str(text)!r} is none."


def _common(name: str, patients: Counter[str]) -> list[str]:
    """Return the categories that get a feature, the commonest first."""
    if not patients:
        raise CovnetError(f"The column {name!r} is empty in the training set.")
    shared = [value for value, count in patients.most_common(WIDTH) if count > 1]
    common = [v for v in shared if patients[v] >= MIN_PATIENTS or is_stock_answer(v)]
    if not common or sum(patients[value] for value in shared) < patients.total() / 2:
        raise CovnetError(
            f"The column {name!r} has {len(patients):,} different values. An input is a number, "
            f"or one of up to {WIDTH} categories with {MIN_PATIENTS} or more training patients."
        )
    return common


def _encoded_as(text: str, encoding: Mapping[str, Any]) -> str:
    value = category(text)
    value = encoding.get("spellings", {}).get(value, value)
    is_missing = not value or (is_doubtful(value) and value not in encoding["categories"])
    return str(encoding["fill"] if is_missing else value)
