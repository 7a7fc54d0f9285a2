"""A user's spreadsheets: their cells, labels, classes and columns."""
