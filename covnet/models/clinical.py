"""A branch over the columns of a table, such as age and sex."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covnet.columns import category, find_column, is_numeric, number
from covnet.errors import CovnetError

WIDTH = 16
"""The features of one column. A network is built before its categories are known."""
Columns = Mapping[str, np.ndarray]
"""Text values by heading."""


class Clinical(nn.Module):
    """Encodes numbers as they are, and each category as a feature of its own.

    A missing value becomes the training set's median or commonest category. That it was missing
    is no feature, since tests are often ordered because of the diagnosis.

    Attributes:
        encodings: For each column, `fill`, and the `categories` unless it holds numbers.
    """

    def __init__(self, columns: Sequence[str]) -> None:
        super().__init__()
        self.columns = list(columns)
        self.encodings: dict[str, dict[str, Any]] = {}

    def fit(self, columns: Columns) -> None:
        """Learn the encodings from a row for each training scan."""
        for name in self.columns:
            values = columns[find_column(name, columns)]
            if is_numeric(values):
                known = [n for text in values if (n := number(text)) is not None and n == n]
                self.encodings[name] = {"fill": median(known), "categories": None}
                continue
            counts = Counter(filter(None, map(category, values)))
            if not counts:
                raise CovnetError(f"The column {name!r} is empty in the training set.")
            # A value of one scan alone teaches nothing, and may be personal.
            common = [value for value, count in counts.most_common(WIDTH) if count > 1]
            if sum(counts[value] for value in common) < counts.total() / 2:
                raise CovnetError(
                    f"The column {name!r} has {len(counts):,} different values. "
                    f"An input is a number, or one of up to {WIDTH} categories."
                )
            self.encodings[name] = {"fill": common[0], "categories": common}

    def encode(self, columns: Columns) -> Tensor:
        """Return (B, columns × WIDTH) features, on the CPU."""
        if not self.encodings:
            raise CovnetError("The clinical branch has not been fitted to a training set.")
        blocks = []
        for name, encoding in self.encodings.items():
            values = columns[find_column(name, columns)]
            blocks.append(block := np.zeros((len(values), WIDTH), np.float32))
            for row, text in zip(block, values, strict=True):
                if (categories := encoding["categories"]) is not None:
                    row[: len(categories)] = np.array(categories) == (
                        category(text) or encoding["fill"]
                    )
                elif (value := number(text)) is None:
                    raise CovnetError(f"The column {name!r} holds numbers, and {text!r} is none.")
                else:
                    row[0] = encoding["fill"] if math.isnan(value) else value
        return torch.from_numpy(np.hstack(blocks))

    def forward(self, slices: Tensor) -> Tensor:
        """Refuse: slices alone do not tell these features."""
        raise CovnetError(
            f"The model needs the columns {', '.join(self.columns)}. Give `predict` a table with "
            "them and a `path` column."
        )
