"""The reasons to doubt a scan's masks or its grade."""

from enum import StrEnum


class Caution(StrEnum):
    """A doubt about a scan. Its value is the text that users read."""

    PART_OF_LUNGS = "it covers only a part of the lungs"
    FIELD_CUTS_LUNGS = "the field of view cuts the lungs"
    ONE_LUNG = "only one lung was found and measured"
    SIDEWAYS = "the image may lie on its side, so right and left are unknown"
    OPACITY_LEFT_OUT = "an opacity beside the lungs is in neither mask"
    AIR_LEFT_OUT = "air beside the lungs, which may be bullae, is missing from them and from laa950"
    AIRLESS_AREAS = "the grade depends on airless areas, which may be fluid or lung"
    HEAVY_NOISE = "heavy noise may hide lesions"
    HEAD_AND_FEET = "its header may swap head and feet"
    LEFT_AND_RIGHT = "its header may swap left and right"


WITHOUT_GRADE = frozenset(
    {
        Caution.PART_OF_LUNGS,
        Caution.FIELD_CUTS_LUNGS,
        Caution.ONE_LUNG,
        Caution.SIDEWAYS,
        Caution.AIRLESS_AREAS,
        Caution.HEAVY_NOISE,
    }
)
"""The cautions under which a scan gets no grade, because its true grade could be another."""
