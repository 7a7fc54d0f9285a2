"""The settings of reading."""

import itertools
from dataclasses import dataclass

from covnet.errors import CovnetError
from covnet.imaging.window import AIR, LUNG_WINDOW

ORIENTATIONS = frozenset(
    "".join(letters)
    for axes in itertools.permutations(["RL", "AP", "SI"])
    for letters in itertools.product(*axes)
)
STATE_ORIENTATION = (
    "State it with --data.reading.orientation in training, or --orientation in predict and "
    "segment: three letters such as LPS, for the directions in which the file's axes run."
)


@dataclass(frozen=True)
class ReadOptions:
    """How scans are read.

    Args:
        window: The Hounsfield units that become black and white. Images and volumes that hold
            grey levels keep their own window.
        orientation: For volumes whose header states none, the direction in which each of the
            file's three axes runs, such as LPS: to the patient's left or right (L, R), posterior
            or anterior (P, A), superior or inferior (S, I). By default the anatomy decides.
    """

    window: tuple[int, int] = LUNG_WINDOW
    orientation: str | None = None

    def __post_init__(self) -> None:
        match self.window:
            case (int() | float() as low, int() | float() as high) if (
                low % 1 == high % 1 == 0 and max(low, AIR) < high
            ):
                # A list from YAML or JSON must give equal options and equal cache keys.
                object.__setattr__(self, "window", (int(low), int(high)))
            case _:
                raise CovnetError(
                    f"The window {self.window} is not two whole HU, of which the second is above "
                    f"the first and above {AIR}. Give its ends, not its level and width, as in "
                    "--data.reading.window=[-1250,250]."
                )
        if self.orientation is not None:
            object.__setattr__(self, "orientation", str(self.orientation).upper())
            if self.orientation not in ORIENTATIONS:
                raise CovnetError(
                    f"The orientation {self.orientation} does not have one of R and L, one of A "
                    f"and P, and one of S and I. {STATE_ORIENTATION}"
                )
