"""How data differs from a split that was stored earlier."""

from collections.abc import Mapping

import pandas as pd

from covnet.data.cohort import SPLIT_COLUMNS
from covnet.data.needs import Needs
from covnet.errors import CovnetError, listing
from covnet.storage.coverage import SLICE


def require_columns(split: pd.DataFrame) -> pd.DataFrame:
    """Return a stored split, unless it has lost a column."""
    if missing := [column for column in SPLIT_COLUMNS if column not in split]:
        raise CovnetError(f"The run's split.csv lacks {', '.join(missing)}. Restore the file.")
    return split[SPLIT_COLUMNS]


def changed_files(rows: pd.DataFrame, split: pd.DataFrame, needs: Needs) -> dict[str, pd.Series]:
    """Return the paths of a cohort's rows that are not what a split says, by kind of change."""
    both = split.merge(rows, "left", on=SLICE, suffixes=("", "_now"))
    present = both["item"].notna()
    counted = rows if needs.open_lungs == "all" else rows[rows["open"].astype(bool)]
    return {
        "missing": both["path"][~present],
        "new": counted["path"][~counted["path"].isin(split["path"])],
        "other pixels": both["path"][present & (both["fingerprint"] != both["fingerprint_now"])],
        "another label": both["path"][present & (both["label"] != both["label_now"])],
    }


def describe(changes: Mapping[str, pd.Series]) -> str:
    """Return a line for each kind of change that has any path, to follow a message."""
    return listing(
        f"{change}: {paths.nunique()} file(s), such as {paths.iloc[0]}"
        for change, paths in changes.items()
        if len(paths)
    )
