"""Heads that are fitted once, and that are stored and applied as tensors."""

from covnet.models.fitted.attention import ScanAttention
from covnet.models.fitted.head import FeatureFile, FittedHead
from covnet.models.fitted.logistic import Logistic
from covnet.models.fitted.neighbours import NearestNeighbours
from covnet.models.fitted.svm import KernelSVM, LinearSVM
from covnet.models.fitted.trees import AdaBoost, BaggedTrees, RUSBoost

FITTED_HEADS: dict[str, type[FittedHead]] = {
    "logistic": Logistic,
    "attention": ScanAttention,
    "svm": KernelSVM,
    "linear_svm": LinearSVM,
    "knn": NearestNeighbours,
    "adaboost": AdaBoost,
    "bagging": BaggedTrees,
    "rusboost": RUSBoost,
}

__all__ = ["FITTED_HEADS", "FeatureFile", "FittedHead", "ScanAttention"]
