"""Tables that people made: CSV, TSV and Excel files, read as the text that was typed."""

import csv
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path, PureWindowsPath
from zipfile import BadZipFile

import pandas as pd

from covnet.columns import plain, under_common_headings
from covnet.errors import CovnetError, suggestion
from covnet.imaging.identifiers import identifier
from covnet.storage.text import read_text

_HEADER_WITHIN = 20  # rows that are not empty
_END = "\x03"  # a last line, which an unclosed quote swallows

Rows = dict[int, list[str]]
"""The rows that hold anything, by the number that a spreadsheet shows."""


def read_sheet(
    path: Path, required: Mapping[str, Sequence[str]], optional: Mapping[str, Sequence[str]] = {}
) -> pd.DataFrame:
    """Read a table, indexed by the row numbers that a spreadsheet shows.

    Titles above the header, empty rows and spaces around cells are passed over. Columns that are
    not asked for keep their own headings, and those that spell one heading differently become one.
    The others' headings are in `attrs["headings"]`.

    Args:
        path: The file.
        required: Each column that must exist, with the headings that it may have.
        optional: The same for columns that may be absent.
    """
    column_of = {plain(h): column for column, hs in {**optional, **required}.items() for h in hs}
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    tables, cells = [], set[str]()
    for delimiter, rows in _sheets(path) if is_workbook else _cuts(path):
        for number, row in islice(rows.items(), _HEADER_WITHIN):
            cells.update(row)
            named = {column_of[plain(cell)] for cell in row if plain(cell) in column_of}
            if named and set(required) <= named:
                header = _header(f"{path}, row {number}", row, column_of)
                body = {n: own for n, own in rows.items() if n > number and own != row}
                if delimiter:
                    _check_cells(path, body, header, delimiter, list(required or named))
                tables.append(_table(body, header, set(column_of.values())))
                tables[-1].attrs["headings"] = dict(zip(header, row, strict=True))
                break
    if not tables:
        first = [headings[0] for headings in required.values()] or list(optional)[:1]
        close = "".join(suggestion(heading, cells) for heading in first if heading not in cells)
        wanted = " and ".join(map(repr, first))
        raise CovnetError(
            f"{path} has no header row with the columns {wanted}.{close or ' Add one.'}"
        )
    if len(tables) > 1:
        raise CovnetError(f"{path} holds {len(tables)} tables with these columns. Keep one.")
    return tables[0]


def read_file_list(path: Path, suffixes: tuple[str, ...]) -> dict[int, str]:
    """Read a list with a file on each row, as each file name's `identifier` by its row number.

    Titles above the first file, empty rows, quotes, empty cells and folders are passed over.
    """
    names = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        name = identifier(PureWindowsPath(line.strip(' \t,;"\xa0')).name)
        if name.endswith(suffixes):
            names[number] = name
        elif name and names:
            raise CovnetError(f"{path}, row {number}: {line!r} is not the name of one image.")
    return names


def _sheets(path: Path) -> Iterator[tuple[str, Rows]]:
    """Yield each sheet of a workbook. A merged cell counts for every row that it spans."""
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            whole = load_workbook(path, data_only=True)
            # Only the streaming reader passes over the empty cells ahead of a stray one.
            streamed = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (OSError, BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise CovnetError(f"Cannot read {path} as an Excel workbook: {error}") from error
    for sheet in streamed.worksheets:
        sheet.reset_dimensions()
        rows = {
            number: ["" if value is None else str(value).strip() for value in values]
            for number, values in enumerate(sheet.iter_rows(values_only=True), 1)
            if any(value is not None for value in values)
        }
        for merged in whole[sheet.title].merged_cells.ranges:
            column = merged.min_col - 1
            value = rows.get(merged.min_row, [])[column : column + 1]
            for number in rows.keys() & range(merged.min_row + 1, merged.max_row + 1):
                rows[number] += [""] * (column - len(rows[number]))
                rows[number][column : column + 1] = value or [""]
        yield "", rows


def _cuts(path: Path) -> Iterator[tuple[str, Rows]]:
    """Yield a text file as each delimiter would cut it."""
    text = f"{read_text(path)}\n{_END}"
    for delimiter in ",;\t|":
        rows: Rows = {}
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        number = 0
        try:
            for number, row in enumerate(reader, 1):
                if any(cells := [cell.strip() for cell in row]) and row != [_END]:
                    rows[number] = cells
        except csv.Error:  # a cell of over 100,000 characters
            rows[number + 1] = [_END]
        yield delimiter, rows


def _header(where: str, row: list[str], column_of: Mapping[str, str]) -> list[str]:
    taken = set(
        column_of.values()
    )  # A column headed `label` need not be the one that was asked for.
    header = [column_of.get(plain(cell), f"{cell}_" if cell in taken else cell) for cell in row]
    for column in dict.fromkeys(column_of.values()):
        rivals = [cell for cell, name in zip(row, header, strict=True) if name == column]
        if len(rivals) > 1:
            raise CovnetError(
                f"{where}: the columns {' and '.join(map(repr, rivals))} could each be the "
                f"{column}. Rename the one that is not."
            )
    return header


def _check_cells(
    path: Path, body: Rows, header: list[str], delimiter: str, required: list[str]
) -> None:
    """Refuse a text table whose quotes or delimiters put values into the wrong cell."""
    places = [header.index(column) for column in required]
    values = {(at, row[at]) for row in body.values() for at in places if "".join(row[at : at + 1])}

    def is_row(line: str) -> bool:
        cells = [cell.strip(' "') for cell in line.split(delimiter)]
        return line == _END or (len(cells) > 1 and not values.isdisjoint(enumerate(cells)))

    for number, row in body.items():
        # A second stray quote closes the first, and the rows between them become one cell.
        if row == [_END] or any(is_row(line) for cell in row for line in cell.split("\n")[1:]):
            raise CovnetError(
                f'{path}, row {number}: a quote (") is not closed, so the rows after it would be '
                "lost. Close or remove it."
            )
        if any(row[len(header) :]):
            raise CovnetError(
                f"{path}, row {number} has more cells than the header. Put quotes around a value "
                "that contains the delimiter."
            )


def _table(body: Rows, header: list[str], asked: set[str]) -> pd.DataFrame:
    places = {name: at for at, name in reversed(list(enumerate(header))) if name}
    columns = sorted(places, key=places.__getitem__)
    records = {n: {c: "".join(row[places[c] :][:1]) for c in columns} for n, row in body.items()}
    others = under_common_headings(
        [{c: cell for c, cell in record.items() if c not in asked} for record in records.values()]
    )
    columns = [c for c in columns if c in asked or not others or c in others[0]]
    rows = [record | own for record, own in zip(records.values(), others, strict=True)]
    table = pd.DataFrame(rows, list(records), columns, dtype=str)
    return table[(table[[name for name in columns if name in asked]] != "").any(axis=1)]
