"""LightningModules, their callbacks and plugins, launching, and W&B."""

from covnet.training.classifier import Classifier
from covnet.training.losses import Loss
from covnet.training.optimizer import Optimization
from covnet.training.plugins import SyncBatchNorm
from covnet.training.segmenter import Segmenter

__all__ = ["Classifier", "Loss", "Optimization", "Segmenter", "SyncBatchNorm"]
