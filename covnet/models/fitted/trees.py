"""Ensembles of decision trees."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covnet.errors import CovnetError
from covnet.models.fitted.head import FeatureFile, FittedHead


class _Trees(FittedHead):
    """All trees' nodes in one table. A leaf is its own child, and holds its tree's vote."""

    tensors = ("roots", "feature", "threshold", "branches", "votes")
    roots: Tensor
    feature: Tensor
    threshold: Tensor
    branches: Tensor
    votes: Tensor
    default_splits: int

    def _tree(self) -> Any:
        from sklearn.tree import DecisionTreeClassifier

        return DecisionTreeClassifier(max_leaf_nodes=(self.spec.splits or self.default_splits) + 1)

    def _store_trees(
        self, trees: Sequence[Any], columns: Sequence[np.ndarray], votes: Sequence[np.ndarray]
    ) -> None:
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        branches, features = [], []
        for tree, root, tree_columns in zip(trees, roots, columns, strict=True):
            pairs = np.column_stack([tree.children_left, tree.children_right])
            branches.append(root + np.where(pairs < 0, np.arange(tree.node_count)[:, None], pairs))
            features.append(tree_columns[tree.feature.clip(min=0)])
        self._store(
            roots=roots,
            feature=np.concatenate(features),
            threshold=np.concatenate([tree.threshold for tree in trees]),
            branches=np.concatenate(branches),
            votes=np.concatenate(votes),
        )

    def scores(self, features: Tensor) -> Tensor:
        """Walk all trees at once, and return the mean of their votes."""
        nodes = self.roots.expand(len(features), -1)
        while True:
            right = features.gather(1, self.feature[nodes]).double() > self.threshold[nodes]
            nodes, before = self.branches[nodes, right.long()], nodes
            if torch.equal(nodes, before):
                return self.votes[nodes].mean(1)


class BaggedTrees(_Trees):
    """Trees on bootstrap samples, averaging their leaves' class shares."""

    title = "bagged trees"
    settings = ("trees", "splits")
    default_splits = 877

    def fit(self, features: FeatureFile, labels: np.ndarray, weights: np.ndarray, seed: int) -> Any:
        """Fit scikit-learn's `BaggingClassifier`."""
        from sklearn.ensemble import BaggingClassifier

        bag = BaggingClassifier(self._tree(), self.spec.trees, random_state=seed)
        bag.fit(features.read(), labels, weights[labels])
        trees = [member.tree_ for member in bag.estimators_]
        shares = [m.tree_.value[:, 0] @ np.eye(self.classes)[m.classes_] for m in bag.estimators_]
        self._store_trees(trees, bag.estimators_features_, shares)
        return bag


class AdaBoost(_Trees):
    """Boosted trees (SAMME), each with a weighted vote for its leaf's commonest class."""

    title = "AdaBoost"
    settings = ("trees", "splits", "rate")
    default_splits = 20

    def _booster(self, seed: int) -> Any:
        from sklearn.ensemble import AdaBoostClassifier

        return AdaBoostClassifier(self._tree(), **self._settings(seed))

    def _settings(self, seed: int) -> dict[str, float]:
        return {
            "n_estimators": self.spec.trees,
            "learning_rate": self.spec.rate,
            "random_state": seed,
        }

    def fit(self, features: FeatureFile, labels: np.ndarray, weights: np.ndarray, seed: int) -> Any:
        """Fit the booster."""
        booster = self._booster(seed)
        slice_weights = weights[labels] if self.takes_class_weights else None
        try:
            booster.fit(features.read(), labels, slice_weights)
        except ValueError as error:
            raise CovnetError(
                f"Boosting failed: {error} Raise model.head.splits, or choose another head."
            ) from error
        members = booster.estimators_
        tree_weights = booster.estimator_weights_[: len(members)]
        votes = [
            np.eye(self.classes)[member.classes_[member.tree_.value[:, 0].argmax(1)]] * weight
            for member, weight in zip(members, tree_weights / tree_weights.mean(), strict=True)
        ]
        self._store_trees(
            [m.tree_ for m in members], [np.arange(features.width)] * len(tree_weights), votes
        )
        return booster


class RUSBoost(AdaBoost):
    """AdaBoost in which each tree sees the larger classes sampled down to the smallest."""

    title = "RUSBoost"
    takes_class_weights = False

    def _booster(self, seed: int) -> Any:
        from imblearn.ensemble import RUSBoostClassifier

        return RUSBoostClassifier(self._tree(), **self._settings(seed))

    def learnt_shares(self, counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return equal shares, since the sampling balances the classes."""
        return np.ones(len(counts))
