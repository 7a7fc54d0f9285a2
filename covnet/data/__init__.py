"""Datasets as one cohort, and its splits and batches."""
