"""Files on disk: atomic writes, tables, checkpoints, run folders and the cache."""
