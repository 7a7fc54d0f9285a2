"""Tables that people made: CSV, TSV and Excel files, read as the text that was typed."""

import csv
import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path, PureWindowsPath
from zipfile import BadZipFile

import pandas as pd

from covnet.columns import plain, under_common_headings
from covnet.data.tables.separators import NumberCell, without_separators
from covnet.errors import CovnetError, suggestion
from covnet.imaging.identifiers import identifier
from covnet.storage.text import read_text

# The header must be among this many rows at the top, not counting empty ones.
_HEADER_WITHIN = 20
# This line is added at the end. If a quote is not closed, it ends up inside a cell.
_END = "\x03"

Rows = dict[int, list[str]]
"""The rows that hold anything, by the number that a spreadsheet shows."""


def read_sheet(
    path: Path, required: Mapping[str, Sequence[str]], optional: Mapping[str, Sequence[str]] = {}
) -> pd.DataFrame:
    """Read a table, indexed by the row numbers that a spreadsheet shows.

    Titles above the header, empty rows and spaces around cells are passed over. Columns that are
    not asked for keep their own headings, and those that spell one heading differently become one.
    Their numbers lose any thousands separators.

    `attrs["headings"]` has each column's heading as it was typed. `attrs["ambiguous"]` has, for
    each row number, a message for each heading under which the row's number has two readings.

    Args:
        path: The file.
        required: Each column that must exist, with the headings that it may have.
        optional: The same for columns that may be absent.
    """
    column_of = {
        plain(heading): column
        for column, headings in {**optional, **required}.items()
        for heading in headings
    }
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    tables, top_cells = [], set[str]()
    for delimiter, rows in _sheets(path) if is_workbook else _splittings(path):
        for number, row in islice(rows.items(), _HEADER_WITHIN):
            top_cells.update(row)
            named = {column_of[plain(cell)] for cell in row if plain(cell) in column_of}
            if named and set(required) <= named:
                header = _header(f"{path}, row {number}", row, column_of)
                body = {at: cells for at, cells in rows.items() if at > number and cells != row}
                if delimiter:
                    _check_cells(path, body, header, delimiter, list(required or named))
                asked = set(column_of.values())
                others = {at: row[at] for at, name in enumerate(header) if name not in asked}
                ambiguous = _remove_separators(path, body, others, delimiter)
                tables.append(table := _table(body, header, asked))
                table.attrs = {
                    "headings": dict(zip(header, row, strict=True)),
                    "ambiguous": ambiguous,
                }
                break
    if not tables:
        first = [headings[0] for headings in required.values()] or list(optional)[:1]
        close = "".join(suggestion(name, top_cells) for name in first if name not in top_cells)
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
            # A stray cell can make a sheet huge. Only the streaming reader skips the empty cells.
            streamed = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (OSError, BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise CovnetError(f"Cannot read {path} as an Excel workbook: {error}") from error
    for sheet in streamed.worksheets:
        sheet.reset_dimensions()
        rows = {
            number: list(map(_cell_text, values))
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


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        return NumberCell(value)
    return "" if value is None else str(value).strip()


def _splittings(path: Path) -> Iterator[tuple[str, Rows]]:
    """Yield the rows of a text file, once for each delimiter that it may have."""
    # Fixed-width exports pad their cells with NUL.
    text = f"{read_text(path)}\n{_END}".replace("\0", "")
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
    # If another column is the label, one that is headed `label` needs a name of its own.
    taken = set(column_of.values())
    header = [column_of.get(plain(cell), f"{cell}_" if cell in taken else cell) for cell in row]
    for column in dict.fromkeys(column_of.values()):
        candidates = [cell for cell, name in zip(row, header, strict=True) if name == column]
        if len(candidates) > 1:
            raise CovnetError(
                f"{where}: the columns {' and '.join(map(repr, candidates))} could each be the "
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


def _remove_separators(
    path: Path, body: Rows, headings: Mapping[int, str], delimiter: str
) -> dict[int, dict[str, str]]:
    """Remove thousands separators from some columns in place, and describe what stays ambiguous."""
    for row in body.values():
        row += [""] * (max(headings, default=-1) + 1 - len(row))
    columns = {at: [row[at] for row in body.values()] for at in headings}
    numbers, ambiguous = list(body), defaultdict[int, dict[str, str]](dict)
    for at, column in without_separators(columns, delimiter).items():
        for row, cell in zip(body.values(), column.cells, strict=True):
            row[at] = cell
        for index in column.ambiguous:
            cell = column.cells[index]
            ambiguous[numbers[index]][headings[at]] = (
                f"{path}, row {numbers[index]}: in the column {headings[at]!r}, the separator in "
                f"{cell!r} could mark thousands or decimals. Write thousands without a separator, "
                "or give decimals a fourth digit, or save the numbers in an Excel workbook."
            )
    return dict(ambiguous)


def _table(body: Rows, header: list[str], asked: set[str]) -> pd.DataFrame:
    places = {name: at for at, name in reversed(list(enumerate(header))) if name}
    columns = sorted(places, key=places.__getitem__)
    records = [
        {name: str(row[places[name]]) if places[name] < len(row) else "" for name in columns}
        for row in body.values()
    ]
    others = under_common_headings(
        [{name: cell for name, cell in record.items() if name not in asked} for record in records]
    )
    columns = [name for name in columns if name in asked or not others or name in others[0]]
    rows = [record | merged for record, merged in zip(records, others, strict=True)]
    table = pd.DataFrame(rows, list(body), columns, dtype=str)
    return table[(table[[name for name in columns if name in asked]] != "").any(axis=1)]
