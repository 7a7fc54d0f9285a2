"""Which scans a cohort leaves out: those to which its model would give no answer."""

from collections.abc import Sequence

from covnet.data.needs import Needs
from covnet.data.store.slices import Decoded
from covnet.segmentation import OTHER_WINDOW

_MIN_ODD_SHARE = 0.1


def exclusion(known: Decoded, needs: Needs, *, any_window: bool) -> str | None:
    """Return why a scan is left out, if it is."""
    if known.unsuitable and not (any_window and known.unsuitable == OTHER_WINDOW):
        return known.unsuitable
    return None if any(known.open) or needs.open_lungs == "all" else "It shows no lungs."


def takes_any_window(decoded: Sequence[Decoded], needs: Needs) -> bool:
    """Say whether scans in other windows count. A trained model knows; else the cohort decides."""
    if needs.any_window is not None:
        return needs.any_window
    chests = [known for known in decoded if exclusion(known, needs, any_window=True) is None]
    odd = sum(known.unsuitable == OTHER_WINDOW for known in chests)
    return odd / max(len(chests), 1) >= _MIN_ODD_SHARE
