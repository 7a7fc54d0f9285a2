"""Which X-ray energies an image stands for (PS3.3, C.8.2.1.1.1, and PS3.17, JJJJ).

A multi-energy scanner makes several images of one acquisition. All that are in HU can be read, but
the HU of iodine, bone and soft tissue depend on the energy, so conventional images are preferred.
"""

import re
from typing import NamedTuple

from pydicom.dataset import Dataset

from covnet.imaging.dicom.tags import code, number

# A monoenergetic image at about 70 keV has the HU of a conventional one at 120 kV.
_EQUIVALENT_KEV, _KEV_TOLERANCE = 70, 10
_USUAL_KVP, _KVP_TOLERANCE = 120, 20
# Older scanners lack the standard's tags, and say in their own words what an image is.
_DESCRIPTIONS = ("SeriesDescription", "ImageComments")
_KEV = re.compile(r"(?<![\d.])(\d{2,3}(?:\.\d+)?)[ _]?KEV")
_NON_CONTRAST = re.compile(r"MAT_REMOVED|(?<![A-Z])(VNC|VUE)(?![A-Z])")


class Spectrum(NamedTuple):
    """The energies of one image.

    Attributes:
        kvp: The tube voltage, or 0 if it is not stated.
        monoenergetic: Whether it is a virtual monoenergetic image.
        kev: The energy of such an image, or 0 if it is not stated.
        non_contrast: Whether it is a virtual non-contrast image.
    """

    kvp: float
    monoenergetic: bool
    kev: float
    non_contrast: bool

    @property
    def deviation(self) -> float:
        """How far its HU are from conventional ones, as a key to sort by. 0 is conventional."""
        if self.unconventional_kev:
            return 3 + abs(self.kev - _EQUIVALENT_KEV)
        if self.monoenergetic:
            return 1 if self.kev else 3
        return 2 if self.non_contrast else 0

    @property
    def preference(self) -> tuple[float, float, float]:
        """A sort key that puts conventional images first, and then voltages near the usual one."""
        return self.deviation, abs(self.kvp - _USUAL_KVP), -self.kvp

    @property
    def has_usual_voltage(self) -> bool:
        """Whether the voltage is that of routine CT, unlike those of a dual-energy scan's tubes."""
        return not self.kvp or -_KVP_TOLERANCE <= self.kvp - _USUAL_KVP < _KVP_TOLERANCE

    @property
    def unconventional_kev(self) -> float | None:
        """The energy of a monoenergetic image, if its HU clearly differ from conventional ones."""
        return self.kev if self.kev and abs(self.kev - _EQUIVALENT_KEV) > _KEV_TOLERANCE else None

    @property
    def notes(self) -> tuple[str, ...]:
        """What a user should know about its HU."""
        if self.unconventional_kev:
            return (f"It is a {self.kev:g} keV image, whose HU differ from conventional ones.",)
        return ("It is a virtual non-contrast image.",) if self.non_contrast else ()


def spectrum_of(data: Dataset, image_type: set[str]) -> Spectrum:
    """Return the spectrum of a slice, from its header and the values of its `ImageType`."""
    words = " ".join([*sorted(image_type), *(code(data, keyword) for keyword in _DESCRIPTIONS)])
    # In a multi-frame file, the item of this sequence has been merged into the frame's tags.
    characteristics = (data.get("MultienergyCTCharacteristicsSequence") or [data])[0]
    kev = float(characteristics.get("MonoenergeticEnergyEquivalent") or 0)
    if not kev and (described := _KEV.search(words)):
        kev = float(described[1])
    monoenergetic = bool(kev) or "VMI" in image_type
    # Some scanners record the voltage that they measured, which varies a little between slices.
    kvp = round(number(data, "KVP"), -1)
    return Spectrum(kvp, monoenergetic, kev, bool(_NON_CONTRAST.search(words)))
