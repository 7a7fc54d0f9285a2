"""The columns of a user's table: their headings, and their values as numbers or categories."""

import math
import re
from collections.abc import Iterable

from covnet.errors import CovnetError, suggestion
from covnet.imaging.identifiers import identifier

# A formula's error in any language (#N/A, #NV, #DIV/0!, Err:502), and what programs write for none.
MISSING = r"#[^\W\d_][^#]*|#[¡¿].*|#+|err:\d+|n/a|n\.a\.|nan|null|<na>|\?+"
_SYNONYMS = {"sex": "gender", "gender": "sex"}
_PER_YEAR = {"y": 1, "m": 12, "w": 365.25 / 7, "d": 365.25}


def plain(heading: str) -> str:
    """Reduce a heading to its letters and digits, so that spellings of it compare equal.

    >>> plain("Patient_ID") == plain("patient id")
    True
    """
    return re.sub(r"[\W_]", "", identifier(heading))


def words_of(heading: str) -> set[str]:
    """Return the words of a heading, in lower case.

    >>> sorted(words_of("PatientAge (years)"))
    ['age', 'patient', 'years']
    """
    return set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).casefold()))


def find_column(name: str, headings: Iterable[str]) -> str:
    """Return the heading that a name stands for: its own, or the only one that has it as a word.

    >>> find_column("sex", ["Patient Gender", "Patient Age", "Stage"])
    'Patient Gender'
    """
    known, wanted = list(dict.fromkeys(headings)), plain(name)
    if same := [heading for heading in known if plain(heading) == wanted]:
        return name if name in same else same[0]
    holders = [heading for heading in known if {wanted, _SYNONYMS.get(wanted)} & words_of(heading)]
    if len(holders) == 1:
        return holders[0]
    by_spelling = {heading.casefold(): heading for heading in known}
    close = suggestion(name.casefold(), by_spelling)
    for spelt, heading in by_spelling.items():
        close = close.replace(f" {spelt}?", f" {heading}?")
    raise CovnetError(
        f"The data has no column {name!r}.{close} Its columns are: "
        f"{', '.join(known) or 'none beyond the path, label, patient and part'}."
    )


def category(text: str) -> str:
    """Return what spellings of one value have in common; nothing for a missing value."""
    value = identifier(text)
    return "" if re.fullmatch(f"{MISSING}|na|-+", value) else value


def number(text: str) -> float | None:
    """Return a value as a number: NaN if it is missing, and None if it is text.

    >>> number("039Y"), number("72,5"), number("old"), number("NA")
    (39.0, 72.5, None, nan)
    """
    if not (value := category(text)):
        return math.nan
    if age := re.fullmatch(r"(\d{3})([ymwd])|(\d+)(y)(ears?|rs?)?", value):  # as DICOM writes it
        return int(age[1] or age[3]) / _PER_YEAR[age[2] or age[4]]
    # In 1,250 the comma could as well separate thousands.
    if re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+|\d+,(\d\d?|\d{4,})|0,\d+)(e[-+]?\d+)?%?", value):
        return float(value.replace(",", ".").removesuffix("%"))
    return None


def is_numeric(values: Iterable[str]) -> bool:
    """Say whether a column holds numbers: most of its values are, and more than two differ."""
    found = [number(text) for text in values if category(text)]
    numbers = [value for value in found if value is not None]
    return 2 * len(numbers) > len(found) and len(set(numbers)) > 2
