"""Lung masks and open-lung slices from grey levels alone, as the papers find them."""
