"""Generated chest phantoms, for the demo and the tests."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from covnet.data.download import create_whole
from covnet.data.items import Finder, Item
from covnet.data.module import SliceData
from covnet.data.phantom import draw_patient
from covnet.errors import CovnetError
from covnet.storage.cache import Cache, digest

_SMALLEST = 48


@dataclass(eq=False)
class Phantoms(SliceData):
    """Drawn patients with lung and lesion masks. Every second one is diseased.

    Args:
        people: The number of patients.
        depth: Slices per patient.
        decoys: Give healthy lungs as much haze as diseased ones, but scattered, so that the
            grey histogram does not predict the label.
    """

    people: int = 100
    depth: int = 8
    decoys: bool = True

    title = "generated phantoms"

    @property
    def _size(self) -> int:
        # Resampling would change the grey histogram, which is drawn equal in both classes.
        return max(self.canvas.size, _SMALLEST)

    @property
    def location(self) -> Path:
        """A folder in the cache, named after a sample so that new drawing code gets a new one."""
        if self.root is not None:
            raise CovnetError(
                "Phantoms are generated, so --data.root does not apply. For your own scans, add "
                "--config data/folder.yaml."
            )
        sample = draw_patient(0, diseased=True, slices=1, size=_SMALLEST).slices.tobytes()
        return Cache().generated(digest(self.people, self.depth, self.decoys, self._size, sample))

    def fetch(self, root: Path) -> None:
        """Draw the patients."""
        create_whole(root, self._draw)

    def _draw(self, root: Path) -> None:
        for number in range(self.people):
            diseased = number % 2 == 1
            phantom = draw_patient(
                number, diseased=diseased, slices=self.depth, size=self._size, decoys=self.decoys
            )
            layers = {
                "images": phantom.slices,
                "lungs": phantom.lungs.astype(np.uint8) * 255,
                "lesions": phantom.lesions.astype(np.uint8) * 255,
            }
            for kind, slices in layers.items():
                folder = root / kind / ("covid" if diseased else "non-covid") / f"p{number:03}"
                folder.mkdir(parents=True)
                for index, pixels in enumerate(slices):
                    Image.fromarray(pixels).save(folder / f"{index}.png", compress_level=1)

    def list_items(self, root: Path, find: Finder) -> Iterator[Item]:
        """List the drawn slices with their masks."""
        for source in find(root / "images"):
            name = source.path.relative_to(root / "images")
            label, patient, _ = name.parts
            lungs, lesions = root / "lungs" / name, root / "lesions" / name
            yield Item(source, label, patient, None, lungs, lesions, screened=False)
