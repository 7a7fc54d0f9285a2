"""COVID-CT (Yang, He, Zhao et al. 2020, arXiv:2003.13865)."""

import sys
from collections.abc import Iterator
from pathlib import Path

from covnet.data.download import download
from covnet.data.items import Finder, Item, unwrap
from covnet.data.module import SliceData
from covnet.data.splits import PARTS
from covnet.data.tables.sheets import read_file_list, read_sheet
from covnet.errors import CovnetError
from covnet.imaging.identifiers import identifier

URL = "https://raw.githubusercontent.com/UCSD-AI4H/COVID-CT/master/"
_LABELS = {"COVID": "covid", "NonCOVID": "non-covid"}
_SUFFIXES = (".png", ".jpg")
_TABLES = ("COVID-CT-MetaInfo.xlsx", "NonCOVID-CT-MetaInfo.csv")
_IMAGES = {group: f"Images-processed/CT_{group}" for group in _LABELS}
_LISTS = {
    (group, part): f"Data-split/{group}/{part}CT_{group}.txt" for group in _LABELS for part in PARTS
}


def _by_hand(root: Path) -> str:
    return (
        f"From https://github.com/UCSD-AI4H/COVID-CT, put {', '.join(_TABLES)}, Data-split/ and "
        f"Images-processed/ in {root}, and unpack the two zip files inside Images-processed/."
    )


def patient_ids(root: Path) -> dict[str, str]:
    """Return the patient of each `identifier` file name, from the dataset's two tables."""
    ids = {}
    for table in _TABLES:
        columns = {"file": ["File name", "image name"], "patient": ["Patient ID"]}
        for file, patient in read_sheet(root / table, columns)[["file", "patient"]].to_numpy():
            # The workbook leaves the suffix off some names.
            name = identifier(file)
            ids[name if name.endswith(_SUFFIXES) else f"{name}.png"] = patient
    return ids


def _official_parts(root: Path, group: str) -> dict[str, str]:
    parts: dict[str, str] = {}
    for part in PARTS:
        path = root / _LISTS[group, part]
        for row, name in read_file_list(path, _SUFFIXES).items():
            if parts.setdefault(name, part) != part:
                raise CovnetError(f"{path}, row {row}: {name} is in the {parts[name]} list too.")
    return parts


class CovidCT(SliceData):
    """Slices cut from papers, with an official split by patient."""

    title = "COVID-CT"
    folder = "covid-ct"

    def fetch(self, root: Path) -> None:
        """Download from the authors' repository."""
        import pooch

        def fill(folder: Path) -> None:
            pooch.get_logger().setLevel("WARNING")
            for name in (
                *_TABLES,
                *_LISTS.values(),
                *(f"{images}.zip" for images in _IMAGES.values()),
            ):
                path, zipped = folder / name, name.endswith(".zip")
                # The authors publish no checksums. A short body fails on its stated length, and
                # a damaged archive on its own checksums.
                pooch.retrieve(
                    URL + name,
                    known_hash=None,
                    fname=path.name,
                    path=path.parent,
                    processor=pooch.Unzip(extract_dir=".") if zipped else None,
                    progressbar=zipped and sys.stderr.isatty(),
                )
                if zipped:
                    path.unlink()

        download(self.title, root, fill, _by_hand(root))

    def list_items(self, root: Path, find: Finder) -> Iterator[Item]:
        """List the images with their patients and official parts."""
        base = unwrap(root, "Data-split") or root
        for name in (*_TABLES, *_LISTS.values(), *_IMAGES.values()):
            if not (base / name).exists():
                raise CovnetError(f"{base / name} is missing. {_by_hand(root)}")
        patients = patient_ids(base)
        for group, label in _LABELS.items():
            parts = _official_parts(base, group)
            for source in find(base / _IMAGES[group]):
                name = identifier(source.path.name)
                if (part := parts.pop(name, None)) is None:
                    find.faults.append(f"{source.path}: in none of the lists in Data-split/")
                # The papers draw their own split by slice.
                official = part if self.protocol == "patient" else None
                yield Item(source, label, patients.get(name) or None, official, screened=False)
            find.faults += [f"{name}: listed in Data-split/{group}, but missing" for name in parts]
