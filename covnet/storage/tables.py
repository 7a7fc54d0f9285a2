"""The CSV files that covnet writes. Text in them stays text when a spreadsheet opens them."""

import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from covnet.errors import CovnetError
from covnet.storage.atomic import atomic_path

_TEXT_COLUMNS = ("path", "scan", "patient", "label", "predicted", "part", "fingerprint")
# A spreadsheet takes a formula for text if an apostrophe precedes it. Writing adds one even to a
# formula that has some already, so that reading can always remove exactly one.
_FORMULA = r"'*\s*[=+\-@\t\r]"
_NEGATIVE_NUMBER = r"-[0-9]+(?:\.[0-9]+)?"


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table atomically."""
    guard = re.compile(rf"^(?!{_NEGATIVE_NUMBER}\Z)(?={_FORMULA})")
    with atomic_path(path) as scratch:
        guarded = table.replace(guard, "'", regex=True).rename(columns=lambda c: guard.sub("'", c))
        guarded.to_csv(scratch, index=False, errors="surrogateescape")


def read_csv(path: Path, text: Iterable[str] = (), only: list[str] | None = None) -> pd.DataFrame:
    """Read back what `write_csv` wrote. Ids such as `007`, and the `text` columns, stay text."""
    guard, names = re.compile(f"^'(?={_FORMULA})"), [*_TEXT_COLUMNS, *text]
    try:
        table = pd.read_csv(
            path,
            usecols=only,
            dtype=dict.fromkeys([*names, *(f"'{name}" for name in names)], str),
            keep_default_na=False,
            encoding_errors="surrogateescape",
        )
    except (OSError, ValueError) as error:
        raise CovnetError(f"Cannot read {path}: {error}. Restore the run's file.") from error
    return table.replace(guard, "", regex=True).rename(columns=lambda name: guard.sub("", name))
