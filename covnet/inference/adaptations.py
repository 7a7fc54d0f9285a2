"""The record that a model keeps of each time that it was adapted to a hospital."""

from dataclasses import dataclass
from typing import Literal, TypedDict

Change = Literal["none", "threshold", "correction"]
"""What an adaptation changes besides the calibration: nothing, the thresholds, or the ranking."""


class Earlier(TypedDict):
    """The model that an adaptation started from.

    Attributes:
        weights: The start of the SHA-256 hash of its tensors.
        dataset: The title of the data that it was last trained or adapted on, if that is known.
        patients: How many patients, or inferred groups, it had seen. None if that is not known.
        flags: The checks that the audit of that data had flagged.
    """

    weights: str
    dataset: str | None
    patients: int | None
    flags: list[str]


@dataclass(frozen=True)
class Adaptation:
    """One adaptation. It holds nothing of any one patient.

    Attributes:
        change: What the local patients gave reason to change.
        dataset: The title of the local data.
        patients: The number of local patients, or inferred groups, of each class.
        earlier: The model before.
        target: The `sensitivity` or the `specificity` that the threshold was set for, if any.
        reached: With a target, both of these at that threshold, in the folds that set it.
    """

    change: Change
    dataset: str
    patients: dict[str, int]
    earlier: Earlier
    target: dict[str, float]
    reached: dict[str, float]
