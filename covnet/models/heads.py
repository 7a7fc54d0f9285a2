"""The heads by name. Each is made from the number of features and of classes, and gives logits."""

import inspect

from torch import Tensor, nn

from covnet import registry
from covnet.models.fitted import FittedHead
from covnet.models.fitted.attention import ScanAttention
from covnet.models.fitted.logistic import Logistic
from covnet.models.fitted.neighbours import NearestNeighbours
from covnet.models.fitted.svm import KernelSVM, LinearSVM
from covnet.models.fitted.trees import AdaBoost, BaggedTrees, RUSBoost


class FullyConnected(nn.Sequential):
    """Linear layers with ReLU and dropout between them."""

    title = "a fully connected head"

    def __init__(self, features: int, classes: int, hidden: list[int], dropout: float) -> None:
        super().__init__()
        for width in hidden:
            self.extend([nn.Linear(features, width), nn.ReLU(), nn.Dropout(dropout)])
            features = width
        self.append(nn.Linear(features, classes))


def squared_weights(head: nn.Module) -> Tensor | float:
    """Return the sum over a head's linear layers, for an L2 penalty."""
    layers = (layer for layer in head.modules() if isinstance(layer, nn.Linear))
    return sum(layer.weight.square().sum() for layer in layers)


def fitted_head(kind: str) -> type[FittedHead] | None:
    """Return the class of a head if it is fitted once, and None if gradients train it."""
    head = registry.find("head", kind)
    return head if isinstance(head, type) and issubclass(head, FittedHead) else None


def settings_read_by(kind: str) -> set[str]:
    """Return the fields of `HeadSpec` that have an effect on a head."""
    if fitted := fitted_head(kind):
        return set(fitted.settings)
    return {"l2", *inspect.signature(registry.find("head", kind)).parameters}


registry.add_built_in(
    "head",
    fc=FullyConnected,
    logistic=Logistic,
    attention=ScanAttention,
    svm=KernelSVM,
    linear_svm=LinearSVM,
    knn=NearestNeighbours,
    adaboost=AdaBoost,
    bagging=BaggedTrees,
    rusboost=RUSBoost,
)
