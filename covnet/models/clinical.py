"""A branch over the columns of a table, such as age and sex."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median, pstdev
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
    heading_key,
    is_doubtful,
    is_numeric,
    is_stock_answer,
    meaning,
    number,
    plain,
)
from covnet.errors import CovnetError

WIDTH = 16
"""The number of features of one column. It is fixed, as a network is built before fitting."""
Columns = Mapping[str, np.ndarray]
"""Text values by heading."""
_USUAL_DEVIATIONS = 5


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
            Numbers have the `heading`, which may give their unit, and their `usual` range.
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
            column = columns[heading := find_column(name, columns)]
            if is_numeric(values := column[training]) or self.numbers:
                parsed = (value for text in values if (value := number(text)) is not None)
                present = [value for value in parsed if not math.isnan(value)]
                self.encodings[name] = _of_numbers(heading, present or [0.0])
                continue
            category_of = categories(column)
            patient_categories = dict.fromkeys(
                zip(patients[training], map(category_of.get, values), strict=True)
            )
            common = _common(name, Counter(value for _, value in patient_categories if value))
            spellings = {
                category(text): value for text, value in category_of.items() if value in common
            }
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
                if (names := encoding["categories"]) is not None:
                    row[: len(names)] = np.array(names) == _encoded_as(text, encoding)
                elif (value := number(text)) is None:
                    raise CovnetError(_no_number(name, text))
                else:
                    row[0] = encoding["fill"] if math.isnan(value) else value
        return torch.from_numpy(np.hstack(blocks))

    def forward(self, slices: Tensor) -> Tensor:
        """Raise, because these features come from a table and not from the slices."""
        raise CovnetError(
            f"The model needs the columns {', '.join(self.columns)}. Give `predict` a table with "
            "them and a `path` column."
        )


def unknown_values(encoders: Sequence[Clinical], columns: Columns) -> dict[int, str]:
    """Return the rows of a table that a model cannot answer, each with the reason.

    Args:
        encoders: Those of all folds. A category that any fold knows is accepted by all.
        columns: The whole table, since a dash is a value only in a column that has a plus.
    """
    reasons: dict[int, str] = {}
    for name in dict.fromkeys(name for encoder in encoders for name in encoder.encodings):
        encodings = [encoder.encodings[name] for encoder in encoders if name in encoder.encodings]
        column = columns[find_column(name, columns)]
        if any(encoding["categories"] is None for encoding in encodings):
            refused = {text: _no_number(name, text) for text in set(column) if number(text) is None}
        else:
            accepted = {
                value
                for encoding in encodings
                for value in (*encoding["categories"], *encoding.get("spellings", ()))
            }
            category_of = {text: category(text) for text in set(column)}
            all_values = accepted | set(category_of.values())
            refused = {
                text: f"The model does not know {str(text)!r} in the column {name!r}. Write one "
                f"of {', '.join(map(repr, sorted(accepted)))}, or leave the cell empty."
                for text, value in category_of.items()
                if value and not any(_known_category(value, encoding) for encoding in encodings)
                if not is_doubtful(value) or fits_among(value, all_values)
            }
        reasons = {
            row: refused[text] for row, text in enumerate(column) if text in refused
        } | reasons
    return reasons


def value_cautions(encoders: Sequence[Clinical], row: Mapping[str, str]) -> list[str]:
    """Say if a row's inputs are missing, and which numbers may have another unit than in training.

    Args:
        encoders: Those of all folds. A number that is usual for any fold is accepted.
        row: The cells by heading.
    """
    encodings = defaultdict(list)
    for encoder in encoders:
        for name, encoding in encoder.encodings.items():
            encodings[find_column(name, row)].append(encoding)
    cautions = [
        f"the value or the unit of {heading!r} is unlike those in training"
        for heading, of_folds in encodings.items()
        if all(_is_unusual(heading, row[heading], encoding) for encoding in of_folds)
    ]
    if missing := sum(_is_filled_in(row[heading], each[0]) for heading, each in encodings.items()):
        cautions.append(f"it lacks {missing} of the model's {len(encodings)} input columns")
    return cautions


def _is_filled_in(text: str, encoding: Mapping[str, Any]) -> bool:
    value = category(text)
    return not value or (is_doubtful(value) and value not in (encoding["categories"] or ()))


def _is_unusual(heading: str, text: str, encoding: Mapping[str, Any]) -> bool:
    if "usual" not in encoding or (value := number(text)) is None or math.isnan(value):
        return False
    low, high = encoding["usual"]
    return not low <= value <= high or len({_unit(heading), _unit(encoding["heading"])} - {""}) > 1


def _unit(heading: str) -> str:
    """Return what a heading has in brackets.

    >>> _unit("CRP [mg/L]"), _unit("CRP"), _unit("Age (yrs)")
    ('mgl', '', '')
    """
    in_brackets = re.search(r"[(\[](.*)[)\]]", heading)
    return plain(in_brackets[1]) if in_brackets and heading_key(heading) != "age" else ""


def _of_numbers(heading: str, numbers: Sequence[float]) -> dict[str, Any]:
    """Return the encoding of numbers. It holds no extreme, as that is one patient's value."""
    mean, reach = fmean(numbers), _USUAL_DEVIATIONS * pstdev(numbers)
    usual = [mean - reach, mean + reach]
    return {"fill": median(numbers), "categories": None, "heading": str(heading), "usual": usual}


def _no_number(name: str, text: str) -> str:
    return f"The column {name!r} holds numbers, and {str(text)!r} is none."


def _common(name: str, patients: Counter[str]) -> list[str]:
    """Return the categories that get a feature, the commonest first."""
    if not patients:
        raise CovnetError(f"The column {name!r} is empty in the training set.")
    shared = [value for value, count in patients.most_common(WIDTH) if count > 1]
    common = [
        value for value in shared if patients[value] >= MIN_PATIENTS or is_stock_answer(value)
    ]
    if not common or sum(patients[value] for value in shared) < patients.total() / 2:
        raise CovnetError(
            f"The column {name!r} has {len(patients):,} different values. An input is a number, "
            f"or one of up to {WIDTH} categories with {MIN_PATIENTS} or more training patients."
        )
    return common


def _known_category(value: str, encoding: Mapping[str, Any]) -> str | None:
    """Return the category that a value is a spelling of, such as `m` for `male`."""
    value = str(encoding.get("spellings", {}).get(value, value))
    if value in encoding["categories"]:
        return value
    alike = (str(name) for name in encoding["categories"] if meaning(name) == meaning(value))
    return None if is_doubtful(value) else next(alike, None)  # A dash may be a missing value.


def _encoded_as(text: str, encoding: Mapping[str, Any]) -> str:
    value = category(text)
    if known := _known_category(value, encoding):
        return known
    return str(encoding["fill"] if not value or is_doubtful(value) else value)
