"""Which scans of a dataset are not used, whose they are, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class Reason(StrEnum):
    """Why a scan of a dataset is not in its cohort."""

    UNSUITABLE = "unsuitable"
    """It was read, and it is not an axial chest CT with lungs that the model can use."""
    UNKNOWN_VALUE = "unknown_value"
    """Its row has a clinical value that the model does not know."""
    MASK = "mask"
    """It is a mask that lies beside no scan."""
    NO_SCAN = "no_scan"
    """The table has a row, and no scan fits that row."""
    NO_LABEL = "no_label"
    """Its row has no label."""
    NO_ROW = "no_row"
    """The table has no row for it."""
    UNUSED_CLASS = "unused_class"
    """A merged dataset maps its label to no class."""

    @property
    def has_no_answer(self) -> bool:
        """Whether the scan belongs to the study, and the model refuses to answer for it."""
        return self in (Reason.UNSUITABLE, Reason.UNKNOWN_VALUE)


@dataclass(frozen=True)
class Exclusion:
    """One image, volume or series that is not used.

    `scan` and `patient` use the names of the cohort's table. If the table has the same name too,
    only a part of that scan or of that patient's scans is excluded.

    Attributes:
        path: Its path as in `split.csv`, or the table's row if there is no file.
        scan: Its scan. The loose images of one patient's visit share a scan.
        patient: Its patient. Those of whom nothing is used are named `excluded-0001` and so on.
        label: Its class, if it has one of the model's classes.
        part: Its set, if the dataset has its own split.
        reason: Why it is not used.
        message: The reason as a sentence, which never holds a value from the user's data.
        columns: The table's other columns for it.
    """

    path: str
    scan: str
    patient: str
    label: str | None
    part: str | None
    reason: Reason
    message: str
    columns: Mapping[str, str] = field(default_factory=dict, repr=False)
