"""k nearest neighbours."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from covnet.models.fitted.head import FeatureFile, FittedHead, squared_distances


class NearestNeighbours(FittedHead):
    """The vote of the nearest training slices. It stores the features of them all."""

    title = "nearest neighbours"
    settings = ("neighbours",)
    takes_class_weights = False
    keeps_examples = True
    tensors = ("examples", "labels")
    examples: Tensor
    labels: Tensor

    def fit(self, features: FeatureFile, labels: np.ndarray, weights: np.ndarray, seed: int) -> Any:
        """Remember the training set, which is all that this estimator does."""
        self._store(examples=features.read(), labels=labels)

    def scores(self, features: Tensor) -> Tensor:
        """Return the votes. One neighbour's vote would rank nothing, so k = 1 gives nearness."""
        distances = squared_distances(features, self.examples)
        if self.spec.neighbours == 1:
            nearest = [distances[:, self.labels == k].amin(1) for k in range(self.classes)]
            return -(torch.stack(nearest, 1) + 1e-6).log()
        voters = distances.topk(min(self.spec.neighbours, len(self.labels)), largest=False).indices
        return torch.nn.functional.one_hot(self.labels[voters], self.classes).double().mean(1)
