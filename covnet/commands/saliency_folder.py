"""The folder that `covnet predict --saliency` fills."""

from pathlib import Path

import pandas as pd

from covnet.evaluation.saliency import draw
from covnet.imaging import Source, free_name
from covnet.inference.saliency import Explanation
from covnet.storage.atomic import atomic_path
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import write_csv


class SaliencyFolder:
    """An image for each explained slice, and `shares.csv` with each branch's share in it."""

    def __init__(self, path: Path) -> None:
        RunFolder(path).require_empty()
        self.path = path
        self._taken: set[str] = set()
        self._rows: list[dict[str, object]] = []

    def add(self, source: Source, explanations: dict[int, Explanation]) -> None:
        """Draw the explanations of some of a scan's slices."""
        name = free_name(source.path, self._taken)
        for index, explanation in explanations.items():
            file = f"{name}_{index}.png"
            with atomic_path(self.path / file) as scratch:
                draw(explanation, f"evidence about {explanation.target}").save(scratch)
            shares = {f"share_{key}": round(share, 4) for key, share in explanation.shares.items()}
            row = {"path": str(source.path), "slice": index, "explained": explanation.target}
            self._rows.append({**row, "image": file, **shares})

    def write_shares(self) -> None:
        """Write the table, if anything was explained."""
        if self._rows:
            write_csv(self.path / "shares.csv", pd.DataFrame(self._rows))
