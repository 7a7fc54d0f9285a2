"""Moved."""

from covnet.segmentation.probes import spread

__all__ = ["spread"]
