"""One run with its stages, resuming it, and the folds of a cross-validation."""
