"""Support vector machines."""

from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covnet.models.fitted.head import FeatureFile, FittedHead, squared_distances

_BATCH = 512
_PASSES = 10


def _both_sides(margins: Tensor) -> Tensor:
    """Turn a binary task's one margin into a score for each class."""
    return torch.cat([-margins, margins], 1) / 2


class KernelSVM(FittedHead):
    """An SVM with an RBF kernel, one class against another."""

    title = "an RBF support vector machine"
    settings = ("c", "gamma")
    keeps_examples = True
    max_examples = 30_000  # The kernel matrix then takes 7 GB.
    tensors = ("vectors", "duals", "intercepts", "gamma")
    vectors: Tensor
    duals: Tensor
    intercepts: Tensor
    gamma: Tensor

    def fit(self, features: FeatureFile, labels: np.ndarray, weights: np.ndarray, seed: int) -> Any:
        """Fit on a kernel from one matrix product, which is far quicker than libsvm's own."""
        from sklearn.svm import SVC

        rows = torch.from_numpy(features.read())
        gamma = self.spec.gamma / (features.width * rows.var(correction=0).clamp_min(1e-12))
        svm = SVC(
            C=self.spec.c,
            kernel="precomputed",
            class_weight=dict(enumerate(weights)),
            break_ties=True,
        )
        svm.fit(squared_distances(rows, rows).mul_(-gamma).exp_().numpy(), labels)
        # libsvm keeps, for each vector, a coefficient against each class but its own.
        owner = labels[svm.support_]
        duals = [
            np.where(owner == i, svm.dual_coef_[j - 1], 0)
            + np.where(owner == j, svm.dual_coef_[i], 0)
            for i, j in combinations(range(self.classes), 2)
        ]
        self._store(
            vectors=rows[svm.support_],
            duals=np.stack(duals, 1),
            intercepts=svm.intercept_,
            gamma=gamma,
        )
        return svm

    def scores(self, features: Tensor) -> Tensor:
        """Return the margin, or with more classes the votes, with margins to break their ties."""
        kernel = (squared_distances(features, self.vectors) * -self.gamma).exp()
        margins = kernel.double() @ self.duals + self.intercepts
        if self.classes == 2:
            return _both_sides(margins)
        pairs = torch.tensor(list(combinations(range(self.classes), 2)), device=features.device)
        first, second = torch.eye(self.classes).to(margins)[pairs].unbind(1)
        votes = (margins >= 0).double() @ first + (margins < 0).double() @ second
        confidence = margins @ (first - second)
        return votes + confidence / (3 * (confidence.abs() + 1))


class LinearSVM(FittedHead):
    """A linear SVM, fitted batch by batch with averaged SGD, each class against the rest."""

    title = "a linear support vector machine"
    settings = ("c",)
    tensors = ("coefficients", "intercepts")
    coefficients: Tensor
    intercepts: Tensor

    def fit(self, features: FeatureFile, labels: np.ndarray, weights: np.ndarray, seed: int) -> Any:
        """Make several passes in random order, with one batch in memory at a time."""
        from sklearn.linear_model import SGDClassifier

        rows, rng = features.rows, np.random.default_rng(seed)
        passes = max(_PASSES, 20_000 // rows)
        # The first half of the steps is too noisy to average.
        svm = SGDClassifier(
            alpha=1 / (self.spec.c * rows), average=rows * passes // 2, shuffle=False
        )
        for _ in range(passes):
            for batch in np.array_split(rng.permutation(rows), -(-rows // _BATCH)):
                truth = labels[batch]
                svm.partial_fit(
                    features.read(batch), truth, np.arange(self.classes), weights[truth]
                )
        self._store(coefficients=svm.coef_, intercepts=svm.intercept_)
        return svm

    def scores(self, features: Tensor) -> Tensor:
        """Return the margins."""
        margins = features.double() @ self.coefficients.double().T + self.intercepts
        return _both_sides(margins) if self.classes == 2 else margins
