"""Lightning modules, the feature cache, checkpoints, hardware and W&B."""
