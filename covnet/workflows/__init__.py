"""From settings to a run: the Python API behind every command."""
