"""Moved."""

from covnet.segmentation.classical.morphology import Mask, boundary

__all__ = ["Mask", "boundary"]
