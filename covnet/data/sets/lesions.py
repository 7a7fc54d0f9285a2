"""MedSeg's COVID-19 CT segmentation slices, as cropped and split by Fan et al. 2020 (Inf-Net)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from covnet.data.sets.masks import Masks
from covnet.errors import CovnetError


@dataclass(eq=False)
class Lesions(Masks):
    """50 training and 48 test slices.

    Args:
        protocol: `published` by default, since the set's own split is not by patient.
    """

    protocol: Literal["patient", "published"] = "published"

    title = "MedSeg lesions"
    folder = "lesions"
    known_to_builtin = True
    screened = False

    def fetch(self, root: Path) -> None:
        """Say what to put where: the set has no download with lung masks in this layout."""
        raise CovnetError(
            f"The lesion set is not in {root}. Put MedSeg's slices, as split by Fan et al. 2020 "
            "(Inf-Net), in train/ and test/ there, each with images/, lungs/ and lesions/. For "
            "your own masks, add --config data/masks.yaml --data.root=FOLDER."
        )
