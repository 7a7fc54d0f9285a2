"""Heads that are fitted once, and that are stored and applied as tensors."""

from covnet.models.fitted.head import FeatureFile, FittedHead

__all__ = ["FeatureFile", "FittedHead"]
