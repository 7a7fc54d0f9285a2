"""The weights of the classes in a loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from covnet.data.tables.classes import spelling
from covnet.errors import CovnetError


class Balance:
    """Gives each class its weight, as `model.balance` asks.

    Args:
        setting: True makes all classes count the same, and False all examples. A dict gives the
            weights by class, and a class without one gets 1.
        classes: The class names.
    """

    def __init__(self, setting: bool | dict[str, float], classes: Sequence[str]) -> None:
        self.setting, self.classes = setting, classes
        given = setting if isinstance(setting, dict) else {}
        for name, weight in given.items():
            if spelling(name) not in map(spelling, classes) or weight <= 0:
                raise CovnetError(
                    f"model.balance has `{name}: {weight}`. It gives weights above 0 to any of: "
                    f"{', '.join(classes)}."
                )
        by_spelling = {spelling(name): float(weight) for name, weight in given.items()}
        self.given = [by_spelling.get(spelling(name), 1.0) for name in classes]

    def counts(self, labels: Tensor) -> Tensor:
        """Return the size of each class among some examples, and at least 1."""
        return labels.bincount(minlength=len(self.classes)).clamp_min(1)

    def weights(self, labels: Tensor) -> Tensor:
        """Return the weight of each class in a loss over some examples."""
        if self.setting is not True:
            return torch.tensor(self.given)
        counts = self.counts(labels)
        return counts.sum() / (len(counts) * counts)
