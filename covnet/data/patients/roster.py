"""What a run keeps of its patients, so that it can recognise them when its data is gone."""

import hashlib
import io
import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
import pandas as pd
from PIL import Image

from covnet.data.cohort import Cohort
from covnet.data.items import Item
from covnet.errors import CovnetError
from covnet.imaging.dicom.patients import key_of
from covnet.imaging.identifiers import identifier
from covnet.segmentation.probes import spread
from covnet.storage.atomic import atomic_path

_PSEUDONYM = re.compile(r"(patient|inferred)-\d{4,}x*")
_SLICES_PER_VOLUME = 16
_QUALITY = 90
# An attacker could try every possible record number, so each try costs 2 MB and about 5 ms.
_SCRYPT = {"n": 2**11, "r": 8, "p": 1, "dklen": 16}
_INDEX = "index.json"

Holders = dict[str, list[tuple[str, str]]]


class Id(NamedTuple):
    """An id from the `dataset` or from a `header`, as a key to compare and as text."""

    origin: str
    key: str
    text: str


@dataclass(frozen=True)
class Roster:
    """The ids of a cohort's patients, and thumbnails of their slices.

    Attributes:
        owners: The patient of each path.
        ids: For the key of each id, its origins and patients. `holders` looks one up.
        salt: For the keys of patients with a pseudonym, whose ids are written nowhere.
        images: The patient, the label and the JPEG file of each thumbnail.
    """

    owners: dict[str, str]
    ids: Holders
    salt: str | None
    images: list[tuple[str, str, bytes]]

    @classmethod
    def of(cls, cohort: Cohort) -> "Roster":
        """Return a cohort's roster."""
        table = cohort.table
        salt = secrets.token_hex(16)
        ids, is_sealed = Holders(), False
        for name, (origin, key, _) in patient_ids(cohort):
            is_sealed |= (secret := bool(_PSEUDONYM.fullmatch(name)))
            ids.setdefault(_sealed(key, salt) if secret else key, []).append((origin, name))
        shown = table[table["open"].astype(bool)]
        rows = [
            scan_rows[at]
            for scan_rows in shown.groupby("item").groups.values()
            for at in spread(len(scan_rows), _SLICES_PER_VOLUME)
        ]
        names, labels = table["patient"].tolist(), table["label"].tolist()
        images = [(names[row], labels[row], _encoded(cohort.thumbnail(row))) for row in rows]
        return cls(owners_in(table), ids, salt if is_sealed else None, images)

    @classmethod
    def of_split(cls, split: pd.DataFrame) -> "Roster":
        """Return the little that a split alone tells: the ids that are no pseudonyms."""
        ids = Holders()
        for name in split["patient"].unique():
            for text in () if _PSEUDONYM.fullmatch(name) else _spellings(name):
                ids.setdefault(_key(text), []).append(("dataset", name))
        return cls({}, ids, None, [])

    def holders(self, key: str) -> list[tuple[str, str]]:
        """Return the patients who have an id, each after its origin."""
        sealed = self.ids.get(_sealed(key, self.salt), ()) if self.salt else ()
        return [*self.ids.get(key, ()), *sealed]

    def covers(self, table: pd.DataFrame) -> bool:
        """Say whether it has all files of a table, under the same patients."""
        return owners_in(table).items() <= self.owners.items()

    def image(self, number: int) -> np.ndarray:
        """Return a thumbnail in [0, 1]."""
        return np.asarray(Image.open(io.BytesIO(self.images[number][2])), np.float32) / 255

    def write(self, path: Path) -> None:
        """Write it as a zip archive."""
        index = vars(self) | {"images": [image[:2] for image in self.images]}
        with atomic_path(path) as scratch, ZipFile(scratch, "w") as archive:
            archive.writestr(_INDEX, json.dumps(index))
            for number, (*_, content) in enumerate(self.images):
                archive.writestr(f"{number}.jpg", content)

    @classmethod
    def read(cls, path: Path) -> "Roster":
        """Read what `write` wrote."""
        try:
            with ZipFile(path) as archive:
                index = json.loads(archive.read(_INDEX))
                entries = enumerate(index.pop("images"))
                images = [(name, label, archive.read(f"{n}.jpg")) for n, (name, label) in entries]
            return cls(**index, images=images)
        except (BadZipFile, OSError, KeyError, ValueError, TypeError) as error:
            raise CovnetError(f"Cannot read {path}. Restore the file, or delete it.") from error


def owners_in(table: pd.DataFrame) -> dict[str, str]:
    """Return the patient of each path of a table."""
    return dict(zip(table["path"], table["patient"], strict=True))


def patient_ids(cohort: Cohort) -> Iterator[tuple[str, Id]]:
    """Yield each patient with every id that they have."""
    rows = cohort.table.drop_duplicates("item")
    pairs = zip(rows["item"], rows["patient"], strict=True)
    yield from dict.fromkeys(
        (name, one_id) for number, name in pairs for one_id in _ids_of(cohort.items[number])
    )


def _ids_of(item: Item) -> Iterator[Id]:
    # A pseudonym does not show its patient's site, so the origin names it.
    site = f" at {item.site}" if item.site and item.source.kind == "dicom" else ""
    if item.patient:
        yield from (Id(f"dataset{site}", _key(text), text) for text in _spellings(item.patient))
    if key := item.source.patient:
        header = item.source.tag("PatientID") or ""
        yield Id(f"header{site}", key, header if key_of(header) == key else key)


def _spellings(patient: str) -> list[str]:
    """Return an id with and without its dataset and its site, which other data may not give.

    >>> _spellings("old:North/7"), _spellings("12/2020")
    (['old:North/7', 'North/7', '7'], ['12/2020'])
    """
    in_dataset = patient.partition(":")[2] or patient
    site, _, number = in_dataset.rpartition("/")
    has_site = bool(re.search(r"[^\W\d]", site))
    return list(dict.fromkeys([patient, in_dataset, *[number] * has_site]))


def _key(text: str) -> str:
    return key_of(text) or identifier(text)


def _sealed(key: str, salt: str) -> str:
    return hashlib.scrypt(key.encode(), salt=salt.encode(), **_SCRYPT).hex()


def _encoded(thumbnail: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray((thumbnail * 255).round().astype(np.uint8)).save(file, "JPEG", quality=_QUALITY)
    return file.getvalue()
