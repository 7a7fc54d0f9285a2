"""Applying a trained U-Net to scans, and the built-in weights."""
