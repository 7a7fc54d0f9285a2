"""Numbers with thousands separators, such as 1.040,5 or 1,040.5, in a user's table.

One cell often does not show what its separator means: `1.040` is 1040 in a German table and 1.04
in an English one. So each column is judged as a whole, and the result is never a silent guess.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from covnet.columns import number

_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = re.compile(r"(?P<sign>[-+]?)(?P<digits>[\d.,' ]*\d)(?P<percent> ?%)?")
# One separator before exactly three digits can mark decimals or thousands.
_TWO_READINGS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# Groups have three digits, except in India, where all but the last have two.
_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<separator>[.,' ])(\d{2,3}(?P=separator))*\d{3}")


class NumberCell(str):
    """The text of a cell that a workbook stores as a number, so that it has only one reading."""


class Column(NamedTuple):
    """A column's cells without thousands separators.

    Attributes:
        cells: Each cell's text. A column that needs no change keeps the text that was typed.
        ambiguous: The indices of the cells that still have two readings.
    """

    cells: list[str]
    ambiguous: list[int]


def without_separators(columns: Mapping[int, Sequence[str]], delimiter: str) -> dict[int, Column]:
    """Write the numbers of a table's columns without thousands separators.

    Args:
        columns: The cells of each column.
        delimiter: What divides the cells of a text table. It is empty for a workbook.

    Example:
        >>> without_separators({0: ["850", "1.040", "12.300,5"]}, ";")[0].cells
        ['850', '1040', '12300.5']
        >>> without_separators({0: ["850", "1.040"]}, ",")[0].ambiguous
        [1]
    """
    numeric = {key: cells for key, cells in columns.items() if _mostly_numbers(cells)}
    table_marks = _decimal_marks(cell for cells in numeric.values() for cell in cells)
    table_mark = table_marks.pop() if len(table_marks) == 1 else None
    return {key: _column(cells, table_mark, delimiter) for key, cells in numeric.items()}


def _column(cells: Sequence[str], table_mark: str | None, delimiter: str) -> Column:
    unclear = [index for index, cell in enumerate(cells) if _has_two_readings(cell)]
    mark = _column_mark(cells, table_mark, delimiter) if unclear else None
    if unclear and mark is None:
        return Column(list(cells), unclear)
    plain = [_plain(cell, _decimal_mark(cell) or mark or ".") or cell for cell in cells]
    # Stored models know categories as they were typed, so a column is rewritten only if needed.
    changed = (new for old, new in zip(cells, plain, strict=True) if new != old)
    typed = (old for old, new in zip(cells, plain, strict=True) if new != old)
    is_needed = any(number(old) != number(new) for old, new in zip(typed, changed, strict=True))
    return Column(plain if is_needed else list(cells), [])


def _column_mark(cells: Sequence[str], table_mark: str | None, delimiter: str) -> str | None:
    """Return the decimal mark of a column that has cells with two readings, if it is clear."""
    if marks := _decimal_marks(cells):
        return marks.pop() if len(marks) == 1 else None
    unclear = [_digits(cell) for cell in cells if _has_two_readings(cell)]
    separators = {digits[-4] for digits in unclear}
    if len(separators) > 1:
        return None
    separator = separators.pop()
    # Spreadsheets divide cells by semicolons in the countries that write a decimal comma.
    usual_mark = table_mark or ("," if delimiter == ";" else ".")
    if _look_like_thousands(unclear, cells):
        return usual_mark if usual_mark != separator else None
    return usual_mark if usual_mark == separator and (table_mark or separator == ".") else None


def _look_like_thousands(unclear: Sequence[str], cells: Sequence[str]) -> bool:
    """Say whether a column's whole numbers are nearer to 1040 than to 1.04, on a log scale."""
    whole = [float(digits) for digits in map(_digits, cells) if digits.isdecimal()]
    if not any(whole):
        return False
    as_decimals = median(float(digits.replace(",", ".")) for digits in unclear)
    return median(filter(None, whole)) > as_decimals * math.sqrt(1000)


def _mostly_numbers(cells: Sequence[str]) -> bool:
    readable = [any(_plain(cell, mark) for mark in _OTHER_MARK) for cell in cells]
    text = [cell for cell, is_number in zip(cells, readable, strict=True) if not is_number]
    return sum(readable) > sum(number(cell) is None for cell in text)


def _decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that typed cells prove. A workbook's numbers were not typed so."""
    typed = {cell for cell in cells if not isinstance(cell, NumberCell)}
    return {mark for cell in typed if (mark := _decimal_mark(cell))}


def _decimal_mark(cell: str) -> str | None:
    """Return the only decimal mark under which a cell is a number, if just one of the two fits."""
    if isinstance(cell, NumberCell):
        return "."
    marks = [mark for mark in _OTHER_MARK if _plain(cell, mark)]
    return marks[0] if len(marks) == 1 else None


def _has_two_readings(cell: str) -> bool:
    return not isinstance(cell, NumberCell) and bool(_TWO_READINGS.fullmatch(_digits(cell)))


def _parts(cell: str) -> re.Match[str] | None:
    # NFKC turns the narrow and the non-breaking space into a plain one.
    text = unicodedata.normalize("NFKC", cell).replace("’", "'").replace("−", "-")
    return _NUMBER.fullmatch(text)


def _digits(cell: str) -> str:
    """Return a number's digits and separators, or nothing if the cell is not a number."""
    return parts["digits"] if (parts := _parts(cell)) else ""


def _plain(cell: str, mark: str) -> str | None:
    """Return a cell as a plain number, given the decimal mark, or None if it is then no number."""
    if (parts := _parts(cell)) is None:
        return None
    whole, has_mark, fraction = parts["digits"].partition(mark)
    if has_mark and not fraction.isdecimal():
        return None
    if grouped := _GROUPED.fullmatch(whole):
        whole = whole.replace(grouped["separator"], "")
    if whole and not whole.isdecimal():
        return None
    return f"{parts['sign']}{whole}{'.' if has_mark else ''}{fraction}{parts['percent'] or ''}"
