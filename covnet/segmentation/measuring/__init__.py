"""Measuring and drawing masks: shares, grades, densities and the cautions that they raise."""
