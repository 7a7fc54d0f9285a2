"""A predictions table as the arrays from which every metric is computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from covnet.evaluation.intervals import ALPHA, Estimate, mean_of
from covnet.evaluation.proportions import Proportion
from covnet.evaluation.ranking import Placements, auc, patient_numbers, placements, rankings
from covnet.inference.decision import Cuts
from covnet.inference.table import class_numbers, probability_columns, ranked_classes


@dataclass(frozen=True, eq=False)
class Predictions:
    """The predictions for some slices, scans or patients.

    Attributes:
        table: The columns `patient`, `label`, `predicted` and `p_<class>`, and `fold` if several
            models made the predictions.
        classes: The class names, with a binary task's positive one last.
        cuts: For each row, the thresholds that reached the fixed specificity on validation.
        ordered: Whether the classes are grades.
    """

    table: pd.DataFrame
    classes: Sequence[str]
    cuts: Sequence[Cuts] | None = None
    ordered: bool = False

    @cached_property
    def patient(self) -> np.ndarray:
        """The number of each row's patient."""
        return patient_numbers(self.table)

    @cached_property
    def truth(self) -> np.ndarray:
        """(rows, classes) whether each row has each class."""
        return self._one_hot("label")

    @cached_property
    def called(self) -> np.ndarray:
        """(rows, classes) whether the model's answer for each row is each class."""
        return self._one_hot("predicted")

    def _one_hot(self, column: str) -> np.ndarray:
        numbers = class_numbers(self.table[column], self.classes)
        return np.asarray(numbers[:, None] == np.arange(len(self.classes)))

    @cached_property
    def risks(self) -> np.ndarray:
        """(rows, classes) the probabilities."""
        return self.table[probability_columns(self.classes)].to_numpy(float)

    @property
    def ranked(self) -> list[int]:
        """The classes that are set against the rest: the positive one, or each of three or more."""
        return [list(self.classes).index(name) for name in ranked_classes(self.classes)]

    @cached_property
    def no_class(self) -> str:
        """Why a metric that needs every class is not defined."""
        absent = [name for at, name in enumerate(self.classes) if not self.truth[:, at].any()]
        return f"no slice of {', '.join(absent)}" if absent else "no fold has two classes to rank"

    def by_patient(self, values: np.ndarray) -> np.ndarray:
        """Sum (rows, ...) values for each patient."""
        sums = np.zeros((self.patient.max() + 1, *values.shape[1:]))
        np.add.at(sums, self.patient, values)
        return sums

    def proportion(self, hit: np.ndarray, among: np.ndarray, reason: str = "") -> Proportion:
        """Count, for each patient, the rows `among` some, and the hits in those."""
        hits, rows = (np.bincount(self.patient, chosen) for chosen in (hit & among, among))
        return Proportion(hits, rows, reason or self.no_class, self.inflation)

    @cached_property
    def placements(self) -> list[Placements]:
        """The placements for each ranked class. The list is empty if one of them has no AUC."""
        by_class = list(map(placements, rankings(self.table, self.classes).values()))
        defined = [placed for placed in by_class if placed is not None]
        return defined if len(defined) == len(by_class) else []

    def auc(self, inflation: float) -> Estimate:
        """Return the AUC or, with more than two classes, the mean of each against the rest."""
        if not self.placements:
            return Estimate.undefined(self.no_class)
        return mean_of([auc(placed, inflation) for placed in self.placements])

    @cached_property
    def inflation(self) -> float:
        """The factor on every variance for the dependence between folds.

        Two patients of different folds each help to train the model that scores the other. This
        hardly matters for a model that finds a real signal (Bayle et al. 2020), but it doubles the
        variance of one that fits noise. So the correction of Nadeau and Bengio (2003) applies,
        unless the AUC is above chance even with that correction.
        """
        folds = self.table["fold"].nunique() if "fold" in self.table else 1
        if folds < 2:
            return 1.0
        correction = 1 + folds / (folds - 1)
        limits = self.auc(correction).limits
        return correction if limits is not None and limits(ALPHA)[0] <= 0.5 else 1.0
