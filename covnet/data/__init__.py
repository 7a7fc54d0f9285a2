"""Datasets, reduced to one manifest, and their splits and batches."""
