"""The CSV files that covnet writes. Text in them stays text when a spreadsheet opens them."""

import re
from pathlib import Path

import pandas as pd

from covnet.errors import CovnetError
from covnet.storage.atomic import atomic_path

_TEXT_COLUMNS = ("path", "scan", "patient", "label", "predicted", "part", "fingerprint")
# A leading apostrophe disarms a formula. Text that already has one gets another, so that reading
# can always take one off.
_FORMULA = r"'*\s*[=+\-@\t\r]"


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table atomically."""
    with atomic_path(path) as scratch:
        guarded = table.replace(re.compile(f"^(?={_FORMULA})"), "'", regex=True)
        guarded.to_csv(scratch, index=False, errors="surrogateescape")


def read_csv(path: Path) -> pd.DataFrame:
    """Read back what `write_csv` wrote. Ids such as `007` and `NA` stay as they were."""
    try:
        table = pd.read_csv(
            path,
            dtype=dict.fromkeys(_TEXT_COLUMNS, str),
            keep_default_na=False,
            encoding_errors="surrogateescape",
        )
    except (OSError, ValueError) as error:
        raise CovnetError(f"Cannot read {path}: {error}. Restore the run's file.") from error
    return table.replace(re.compile(f"^'(?={_FORMULA})"), "", regex=True)
