"""Chest CT classification by a CNN fused with handcrafted descriptors."""
