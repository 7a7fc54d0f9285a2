"""The SARS-CoV-2 CT-scan dataset (Soares et al. 2020, doi:10.1101/2020.04.24.20078584)."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from covnet.data.download import download
from covnet.data.items import Finder, Item, unwrap
from covnet.data.module import SliceData
from covnet.errors import CovnetError

_HANDLE = "plameneduardo/sarscov2-ctscan-dataset"
_LABELS = {"COVID": "covid", "non-COVID": "non-covid"}


def _by_hand(root: Path) -> str:
    return (
        f"Download https://www.kaggle.com/datasets/{_HANDLE} and unpack it so that the images "
        f"lie in {root / 'COVID'} and {root / 'non-COVID'}."
    )


class SarsCov2(SliceData):
    """Slices of 120 patients, with no patient ids."""

    title = "SARS-CoV-2"
    folder = "sars-cov-2"

    def fetch(self, root: Path) -> None:
        """Download from Kaggle."""
        import kagglehub

        def fill(folder: Path) -> None:
            downloaded = Path(kagglehub.dataset_download(_HANDLE, output_dir=str(folder)))
            # In Kaggle's and Colab's notebooks, the dataset is mounted somewhere else.
            if not downloaded.resolve().is_relative_to(folder.resolve()):
                shutil.copytree(
                    downloaded, folder, copy_function=shutil.copyfile, dirs_exist_ok=True
                )
                folder.chmod(0o755)  # The copy has the mount's read-only permissions.

        download(self.title, root, fill, _by_hand(root))

    def list_items(self, root: Path, find: Finder) -> Iterator[Item]:
        """List the two class folders."""
        base = unwrap(root, "COVID") or root
        for name, label in _LABELS.items():
            sources = find(base / name) if (base / name).is_dir() else []
            if not sources:
                raise CovnetError(
                    f"{base / name} is missing or empty. {_by_hand(root)} "
                    "For your own scans, add --config data/folder.yaml."
                )
            yield from (Item(source, label, screened=False) for source in sources)
