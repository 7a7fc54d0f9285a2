"""Why an answer is doubtful, although the scan is a chest CT."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from covnet.inference.familiarity import traits
from covnet.inference.predictor import Predictor
from covnet.segmentation.probes import spread

_MEASURED_SLICES = 16
_MIN_DISAGREEMENT = 0.4


class Evidence(NamedTuple):
    """What is kept of one input's counted slices.

    Attributes:
        traits: (n, traits) of some of them.
        probabilities: (N, networks, classes) of all.
        cautions: What reading the input has noticed.
    """

    traits: np.ndarray
    probabilities: np.ndarray
    cautions: list[str]

    @classmethod
    def of(
        cls,
        model: Predictor,
        slices: Tensor,
        probabilities: np.ndarray,
        counted: np.ndarray,
        cautions: list[str],
    ) -> "Evidence":
        """Measure an input."""
        rows = np.flatnonzero(counted)
        sample = slices[rows[spread(len(rows), _MEASURED_SLICES)].tolist()]
        return cls(traits(model.canvas(sample)), probabilities[rows], cautions)

    @staticmethod
    def caution(model: Predictor, inputs: Sequence["Evidence"]) -> str:
        """Return why the answer for the scan of these inputs is doubtful, or nothing."""
        reasons = list(dict.fromkeys(text for one in inputs for text in one.cautions))
        measured = np.concatenate([one.traits for one in inputs])
        if model.familiar is not None and (odd := model.familiar.oddities(measured)):
            reasons.append(f"unlike the training data in its {' and '.join(odd)}")
        by_fold = np.concatenate([one.probabilities for one in inputs]).mean(0)
        if len(set(by_fold.argmax(1))) > 1 and np.ptp(by_fold, axis=0).max() >= _MIN_DISAGREEMENT:
            reasons.append("the folds disagree")
        return "; ".join(reasons)
