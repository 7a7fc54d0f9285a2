"""Lung masks, open-lung slices, the U-Net and lesion share."""
