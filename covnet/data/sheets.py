"""Tables that people made: CSV, TSV and Excel files, read as the text that was typed."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from zipfile import BadZipFile

import pandas as pd

from covnet.errors import CovnetError

_HEADER_WITHIN = 20  # rows

Rows = list[list[str]]


def caseless(name: str) -> str:
    """Return a name in one letter case, and with accents encoded in one way."""
    return unicodedata.normalize("NFKC", name).casefold()


def plain(name: str) -> str:
    """Reduce a name to its letters and digits, so that spellings of it compare equal.

    >>> plain("Non-COVID") == plain("non covid")
    True
    """
    return re.sub(r"[\W_]", "", caseless(name))


def read_text(path: Path) -> str:
    """Read a UTF-8 text file, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CovnetError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8, or .xlsx)."
        ) from None
    except OSError as error:
        raise CovnetError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _readings(path: Path) -> Iterator[Rows]:
    """Yield each sheet of a workbook, or a text file as each delimiter would cut it."""
    if path.suffix.lower() == ".xlsx":
        try:
            sheets = pd.read_excel(
                path, None, header=None, dtype=str, keep_default_na=False, engine="openpyxl"
            )
        except (OSError, BadZipFile, KeyError, ValueError) as error:
            raise CovnetError(f"Cannot read {path} as an Excel workbook: {error}") from error
        yield from (sheet.fillna("").to_numpy().tolist() for sheet in sheets.values())
        return
    text = read_text(path)
    for delimiter in ",;\t|":
        try:
            yield list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise CovnetError(f"Cannot read {path} as a table: {error}") from error


def read_sheet(
    path: Path, required: Mapping[str, Sequence[str]], optional: Mapping[str, Sequence[str]] = {}
) -> pd.DataFrame:
    """Read the named columns of a table, indexed by the row numbers that a spreadsheet shows.

    Titles above the header, empty rows and spaces around cells are passed over.

    Args:
        path: The file.
        required: Each column that must exist, with the headings that it may have.
        optional: The same for columns that may be absent.
    """
    column_of = {plain(h): column for column, hs in {**required, **optional}.items() for h in hs}
    tables = []
    for rows in _readings(path):
        for at, row in enumerate(rows[:_HEADER_WITHIN]):
            columns = [column_of.get(plain(cell)) for cell in row]
            if set(required) <= set(columns):
                tables.append(_body(path, rows, at, columns))
                break
    if not tables:
        wanted = " and ".join(repr(headings[0]) for headings in required.values())
        raise CovnetError(f"{path} has no header row with the columns {wanted}. Add one.")
    if len(tables) > 1:
        raise CovnetError(f"{path} holds {len(tables)} tables with these columns. Keep one.")
    return tables[0]


def read_file_list(path: Path, suffixes: tuple[str, ...]) -> dict[int, str]:
    """Read a list with a file on each row, as each file's `caseless` name by its row number.

    Titles above the first file, empty rows, quotes, empty cells and folders are passed over.
    """
    names = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        name = caseless(PureWindowsPath(line.strip(' \t,;"\xa0')).name)
        if name.endswith(suffixes):
            names[number] = name
        elif name and names:
            raise CovnetError(f"{path}, row {number}: {line!r} is not the name of one picture.")
    return names


def _body(path: Path, rows: Rows, at: int, columns: list[str | None]) -> pd.DataFrame:
    header = [cell.strip() for cell in rows[at]]
    for column in filter(None, columns):
        rivals = [heading for heading, c in zip(header, columns, strict=True) if c == column]
        if len(rivals) > 1:
            raise CovnetError(
                f"{path}, row {at + 1}: the columns {' and '.join(map(repr, rivals))} could each "
                f"be the {column}. Rename the one that is not."
            )
    records = {}
    for number, row in enumerate(rows[at + 1 :], at + 2):
        cells = [cell.strip() for cell in row]
        if any(cells[len(header) :]):
            raise CovnetError(
                f"{path}, row {number} has more cells than the header. Put quotes around a value "
                "that contains the delimiter."
            )
        record = {column: cell for column, cell in zip(columns, cells, strict=False) if column}
        if any(record.values()) and cells != header:
            records[number] = record
    named = [column for column in columns if column]
    return pd.DataFrame(list(records.values()), list(records), named, dtype=str).fillna("")
