"""CC-CCII (Zhang et al. 2020, doi:10.1016/j.cell.2020.04.045), filed by class and patient."""

from collections.abc import Iterator
from pathlib import Path

from covnet.data.items import Finder, Item, unwrap
from covnet.data.module import SliceData
from covnet.errors import CovnetError

# Each class, with the name of its folder in the authors' archives.
_FOLDERS = {"covid": "NCP", "pneumonia": "CP", "normal": "Normal"}


class CCCCII(SliceData):
    """Slices of COVID-19, other pneumonia and normal lungs from Chinese hospitals."""

    title = "CC-CCII"
    folder = "cc-ccii"

    def fetch(self, root: Path) -> None:
        """Say where to get the data, which is too large to download unasked."""
        raise CovnetError(
            f"CC-CCII is not in {root}. Get it from http://ncov-ai.big.ac.cn/download, and put a "
            "folder per patient into covid/, pneumonia/ and normal/ there (or NCP/, CP/ and "
            "Normal/), or set --data.root."
        )

    def list_items(self, root: Path, find: Finder) -> Iterator[Item]:
        """List each class's patients."""
        for label, original in _FOLDERS.items():
            folders = (
                base / name
                for name in (label, original)
                if (base := unwrap(root, name)) is not None
            )
            if (folder := next(folders, None)) is None:
                return self.fetch(root)
            for source in find(folder):
                patient = source.path.relative_to(folder).parts[0]
                # The authors number each class's patients anew.
                name = f"{original}_{patient}" if patient.isdigit() else patient
                yield Item(source, label, name, screened=False)
        return None
