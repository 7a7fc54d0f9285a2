"""The Python function behind each command that trains nothing."""
