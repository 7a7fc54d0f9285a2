"""What stored values mean: Hounsfield units (HU), shifted or scaled HU, or grey levels."""

from covnet.imaging.units.deciding import Units, check_hu_, image_units_, stored_hu_, volume_units_

__all__ = ["Units", "check_hu_", "image_units_", "stored_hu_", "volume_units_"]
