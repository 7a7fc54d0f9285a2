"""A user's scans with lung and lesion masks, for the U-Net."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from covnet.data.items import Finder, Item, unwrap
from covnet.data.module import SliceData
from covnet.data.splits import part_folders
from covnet.data.store import read_masks
from covnet.errors import CovnetError
from covnet.imaging import read_scan

_CLASSES = ["clear", "lesion"]


def _stem(path: Path, folder: Path) -> Path:
    name = path.relative_to(folder)
    return (name.with_suffix("") if name.suffix.lower() == ".gz" else name).with_suffix("")


class Masks(SliceData):
    """`images/`, `lungs/` and `lesions/`, matched by name, alone or under `train/` and `test/`.

    A folder inside `images/` is a patient. For a classifier, a slice is `lesion` where its mask
    marks one, and `clear` elsewhere.
    """

    title = "your own masks"

    def name_classes(self) -> list[str]:
        """Return the two classes that lesion masks give."""
        self.adopt_classes(_CLASSES)
        return self.classes

    def adopt_classes(self, classes: Sequence[str]) -> None:
        """Check that a model has those classes."""
        if list(classes) != _CLASSES or not all(item.lesions for item in self.items):
            raise CovnetError(
                "Data with masks needs a lesions/ folder to classify, and gives the classes clear "
                f"and lesion; the model has {', '.join(classes)}."
            )
        self.classes = list(classes)

    def label_slices(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Label each slice by its lesion mask, if the task is to classify."""
        if not self.classes:
            return rows
        labels = []
        for item in self.items:
            lesions = read_masks(item, read_scan(item.source).slices)["lesions"]
            labels += [_CLASSES[marked] for marked in lesions.flatten(1).any(1).tolist()]
        return rows.assign(label=labels)

    def list_items(self, root: Path, find: Finder) -> Iterator[Item]:
        """List each scan with its masks."""
        for top, part in (part_folders(root) or {root: None}).items():
            base = unwrap(top, "images") or top
            kinds = [kind for kind in ("lungs", "lesions") if (base / kind).is_dir()]
            if not (base / "images").is_dir() or not kinds:
                raise CovnetError(
                    f"{base} needs images/, with masks of the same names in lungs/ and lesions/."
                )
            masks = {
                kind: {_stem(mask.path, base / kind): mask.path for mask in find(base / kind)}
                for kind in kinds
            }
            for source in find(base / "images"):
                stem = _stem(source.path, base / "images")
                own = {kind: masks[kind].get(stem) for kind in kinds}
                find.faults += [f"{source.path}: no mask in {base / k}" for k in own if not own[k]]
                patient = stem.parts[0] if len(stem.parts) > 1 else None
                yield Item(source, "scan", patient, part, own.get("lungs"), own.get("lesions"))
