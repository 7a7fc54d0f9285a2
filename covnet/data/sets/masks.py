"""A user's scans with lung and lesion masks, for the U-Net."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from covnet.data.given_masks import KINDS, stem_of
from covnet.data.items import Finder, Item, unwrap
from covnet.data.module import SliceData
from covnet.data.splits import part_folders
from covnet.errors import CovnetError


def _stem(path: Path, folder: Path) -> Path:
    return stem_of(path.relative_to(folder))


class Masks(SliceData):
    """`images/`, `lungs/` and `lesions/`, matched by name, alone or under `train/` and `test/`.

    A folder inside `images/` is a patient. For a classifier, a slice is `lesion` where its mask
    marks one, and `clear` elsewhere.
    """

    title = "your own masks"
    screened: ClassVar[bool] = True
    """Whether a classifier leaves out the scans that `predict` refuses."""

    def list_items(self, root: Path, find: Finder) -> Iterator[Item]:
        """List each scan with its masks."""
        for top, part in (part_folders(root) or {root: None}).items():
            base = unwrap(top, "images") or top
            kinds = [kind for kind in KINDS if (base / kind).is_dir()]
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
                mask_of = {kind: masks[kind].get(stem) for kind in kinds}
                find.faults += [
                    f"{source.path}: no mask in {base / kind}"
                    for kind in mask_of
                    if not mask_of[kind]
                ]
                patient = stem.parts[0] if len(stem.parts) > 1 else None
                lungs, lesions = map(mask_of.get, KINDS)
                yield Item(
                    *(source, "scan", patient, part, lungs, lesions),
                    slice_labels=("clear", "lesion"),
                    screened=self.screened,
                )
