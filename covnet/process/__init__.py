"""How a process runs: among other ranks, with its workers, its memory and its arithmetic."""
