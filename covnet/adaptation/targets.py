"""A threshold for a sensitivity or a specificity that the user asks for."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from covnet.errors import CovnetError
from covnet.inference.table import DECIMALS

_STEP = 10.0**-DECIMALS


@dataclass(frozen=True)
class Target:
    """The sensitivity or the specificity to reach, by patient. Neither need be given."""

    sensitivity: float | None = None
    specificity: float | None = None

    def __post_init__(self) -> None:
        if self.sensitivity is not None and self.specificity is not None:
            raise CovnetError("Give --sensitivity or --specificity. A threshold can fix only one.")
        if self.share is not None and not 0 < self.share < 1:
            raise CovnetError(f"--{self.name} is a share between 0 and 1, such as 0.9.")

    @property
    def name(self) -> str:
        """The metric that is asked for."""
        return "specificity" if self.sensitivity is None else "sensitivity"

    @property
    def share(self) -> float | None:
        """Its value."""
        return self.specificity if self.sensitivity is None else self.sensitivity

    def check(self, patients: dict[str, int]) -> None:
        """Refuse a target that so many patients of each class, the positive last, cannot set."""
        if self.share is None:
            return
        if len(patients) > 2:
            raise CovnetError(f"--{self.name} needs a model with two classes.")
        label, count = list(patients.items())[self.name == "sensitivity"]
        if count < (needed := math.ceil(round(self.share / (1 - self.share), 9))):
            raise CovnetError(
                f"A {self.name} of {self.share:g} needs at least {needed:,} patients of the class "
                f"{label!r}, and there are {count:,}. Add patients, or ask for less."
            )

    def threshold(self, scores: pd.Series, is_positive: pd.Series) -> float:
        """Return the threshold at which new patients are expected to reach the target.

        A new patient is equally likely to take each of the n + 1 places among n others of the same
        class. So the k-th lowest of n positive scores has a sensitivity of 1 - k / (n + 1) on
        average, as in split conformal prediction. A score is positive above the threshold.

        >>> scores = pd.Series(np.arange(1, 10) / 10)
        >>> Target(specificity=0.8).threshold(scores, scores > 1)
        0.8
        """
        assert self.share is not None
        for_positives = self.name == "sensitivity"
        ranked = np.sort(scores[is_positive == for_positives])
        missed = max(math.floor(round((1 - self.share) * (len(ranked) + 1), 9)), 1)
        threshold = ranked[missed - 1] - _STEP if for_positives else ranked[-missed]
        return float(np.clip(threshold, _STEP, 1 - _STEP))
