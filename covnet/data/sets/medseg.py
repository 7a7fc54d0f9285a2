"""MedSeg's COVID-19 CT segmentation set no. 2: nine whole volumes from Radiopaedia."""

from pathlib import Path

from covnet.data.sets.masks import Masks
from covnet.errors import CovnetError


class MedSeg(Masks):
    """829 slices of eight patients, with lung and lesion masks."""

    title = "MedSeg volumes"
    folder = "medseg"
    known_to_builtin = True
    screened = False

    def fetch(self, root: Path) -> None:
        """Say what to put where: the download is not filed by patient."""
        raise CovnetError(
            f"MedSeg's volumes are not in {root}. Get segmentation set no. 2 from "
            "https://medicalsegmentation.com/covid19, and put it in images/, lungs/ and lesions/ "
            "there, with a folder per patient. Its volumes 2 and 3 are one patient."
        )
