"""What follows from the records of a training's epochs: the best one, plateaus, and the end."""

import math
from collections.abc import Sequence

from covnet.evaluation.metrics import METRICS

Record = dict[str, float]
"""An epoch's number, its losses, its validation metrics and its learning rate."""

AVERAGED = "averaged"
"""The key that marks the record of weights that were averaged when training ended."""
_SMALLEST_GAIN = 1e-4  # This is the default of torch's ReduceLROnPlateau.


def badness(record: Record, monitor: str) -> tuple[float, float]:
    """Return a key by which better records sort first. The validation loss breaks ties."""
    if monitor not in record:
        return math.inf, math.inf
    metric = METRICS.get(monitor.removeprefix("val/"))
    is_higher_better = metric.higher_is_better if metric else monitor != "val/loss"
    return record[monitor] * (-1 if is_higher_better else 1), record["val/loss"]


def best_record(history: Sequence[Record], monitor: str) -> Record:
    """Return the record of the weights to keep. Without any validation, that is the last one."""
    validated = [record for record in history if monitor in record]
    if not validated or AVERAGED in history[-1]:
        return history[-1]
    return min(validated, key=lambda record: badness(record, monitor))


def has_stalled(history: Sequence[Record], monitor: str, patience: int | None) -> bool:
    """Say whether a validation at least `patience` epochs after the best one was no better.

    >>> history = [{"epoch": 0, "val/loss": 1.0}, {"epoch": 1}, {"epoch": 2, "val/loss": 2.0}]
    >>> has_stalled(history[:2], "val/loss", 1), has_stalled(history, "val/loss", 1)
    (False, True)
    """
    epochs = [record["epoch"] for record in history if monitor in record]
    if not (patience and epochs):
        return False
    return epochs[-1] - best_record(history, monitor)["epoch"] >= patience


def plateaus(history: Sequence[Record], length: int) -> int:
    """Count how often `length` validations in a row have not lowered the loss.

    This is the rule of torch's `ReduceLROnPlateau`. Lightning steps that scheduler after it has
    saved a checkpoint, so a resumed run would lose a step. The history loses none.
    """
    lowest, waited, count = math.inf, 0, 0
    for loss in (record["val/loss"] for record in history if "val/loss" in record):
        lowest, waited = (loss, 0) if loss < lowest * (1 - _SMALLEST_GAIN) else (lowest, waited + 1)
        if waited == length:
            waited, count = 0, count + 1
    return count
