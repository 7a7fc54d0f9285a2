"""The heads by name. Each is made from the number of features and of classes, and gives logits."""

from torch import Tensor, nn

from covnet import registry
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
    return sum(one.weight.square().sum() for one in head.modules() if isinstance(one, nn.Linear))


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
