"""Slices of three kinds of emphysema and of normal lungs (GitHub muhammedtalo/Emphysema)."""

import sys
from collections.abc import Iterator
from pathlib import Path

from covnet.data.download import download
from covnet.data.items import Finder, Item, subfolders, unwrap
from covnet.data.module import SliceData
from covnet.errors import CovnetError

_HOME = "https://github.com/muhammedtalo/Emphysema"
URL = f"{_HOME}/archive/2f153b15b09cdb6d37df17bb859b74f64953d497.zip"
_LABELS = {
    "normal": "normal",
    "panlobler": "panlobular",
    "paraseptal": "paraseptal",
    "sentroasiner": "centrilobular",
}


def _by_hand(root: Path) -> str:
    return f"Download {_HOME}, and put its folder Dataset into {root}."


class Emphysema(SliceData):
    """1,108 slices from one hospital, in varying lung windows and without patient ids."""

    title = "Emphysema"
    folder = "emphysema"

    def fetch(self, root: Path) -> None:
        """Download from the authors' repository."""
        import pooch

        def fill(folder: Path) -> None:
            pooch.get_logger().setLevel("WARNING")
            # GitHub does not keep an archive's bytes the same, so only its own checksums apply.
            unzip, shown = pooch.Unzip(extract_dir="."), sys.stderr.isatty()
            pooch.retrieve(URL, None, "archive.zip", folder, unzip, progressbar=shown)
            (folder / "archive.zip").unlink()

        download(self.title, root, fill, _by_hand(root))

    def list_items(self, root: Path, find: Finder) -> Iterator[Item]:
        """List each class's images. Two of the authors' folder names end in a space."""
        base = unwrap(root, "Dataset")
        folders = {
            folder.name.strip().lower(): folder
            for folder in subfolders(base / "Dataset" if base else root)
        }
        for name, label in _LABELS.items():
            if name not in folders:
                raise CovnetError(f"{root} lacks the class {name.upper()}. {_by_hand(root)}")
            yield from (Item(source, label, screened=False) for source in find(folders[name]))
