"""Moved."""

from covnet.segmentation.measuring.drawing import contact_sheet

__all__ = ["contact_sheet"]
