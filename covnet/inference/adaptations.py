"""The record that a model keeps of each time that it was adapted to a hospital."""

from dataclasses import dataclass
from typing import Literal

Change = Literal["none", "threshold", "correction"]
"""What an adaptation changes besides the calibration: nothing, the thresholds, or the ranking."""


@dataclass(frozen=True)
class Adaptation:
    """One adaptation. It holds nothing of any one patient.

    Attributes:
        change: What the local patients gave reason to change.
        dataset: The title of the local data.
        patients: The number of local patients, or inferred groups, of each class.
        earlier_dataset: The title of the data that the model came from. None if that is not known.
        earlier_weights: The start of the SHA-256 hash of the tensors of the model before.
        sensitivity: The sensitivity that the threshold was chosen for, if any.
        specificity: The specificity that it was chosen for, if any.
    """

    change: Change
    dataset: str
    patients: dict[str, int]
    earlier_dataset: str | None
    earlier_weights: str
    sensitivity: float | None = None
    specificity: float | None = None
