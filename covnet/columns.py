"""The columns of a user's table: their headings, and their values as numbers or categories."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache

from covnet.errors import CovnetError, suggestion
from covnet.imaging.identifiers import identifier

# A formula's error in any language (#N/A, #NV, #DIV/0!, Err:502), or a program's missing value.
MISSING = r"#[^\W\d_][^#]*|#[¡¿].*|#+|err:\d+|n/a|n\.a\.|nan|null|<na>|\?+"
MIN_PATIENTS = 5
"""A value that fewer patients have could identify a person, so it is not shown or stored."""
_SYNONYMS = {"sex": "gender", "gender": "sex"}
_FILLERS = {"patient", "patients", "subject", "s", "in", "years", "year", "yrs", "y"}
_ANSWERS = (
    ("m", "male", "man"),
    ("f", "female", "woman"),
    ("yes", "y", "true"),
    ("no", "n", "false"),
    ("+", "(+)", "+ve", "pos", "positive"),
    ("-", "(-)", "-ve", "neg", "negative"),
)
_ANSWER_OF = {word: words[0] for words in _ANSWERS for word in words}
_DASHES = "[-\u02d7\u2500\u2796\u30fc]+"  # Unicode does not count these look-alikes as dashes.
_PLUS = r"\(?(\++|[1-4]\+|\+/?-|-/?\+|±|\+ve)\)?"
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


def heading_key(heading: str) -> str:
    """Return what the headings of one column have in common. Units and signs tell columns apart.

    >>> [heading_key(h) for h in ("Patient Age (years)", "Gender", "Age (months)", "CD4+", "cd4-")]
    ['age', 'sex', 'agemonths', 'cd4+', 'cd4-']
    """
    if (words := words_of(heading) - _FILLERS) in ({"age"}, {"sex"}, {"gender"}):
        return words.pop().replace("gender", "sex")
    return plain(heading) + "".join(re.findall(r"[+%#<>]|-(?!\w)", identifier(heading)))


def under_common_headings(rows: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Put each column under its first heading. Headings stay apart if any row disagrees in them.

    >>> under_common_headings([{"age": "61", "AGE": ""}, {"Age": "47"}])
    [{'age': '61'}, {'age': '47'}]
    """
    by_key: dict[str, list[str]] = {}
    for heading in dict.fromkeys(heading for row in rows for heading in row):
        by_key.setdefault(heading_key(heading) or heading, []).append(heading)
    first_heading: dict[str, str] = {}
    for headings in (group for group in by_key.values() if len(group) > 1):
        values_by_row = ({category(row.get(heading, "")) for heading in headings} for row in rows)
        if all(sum(map(_is_value, values)) < 2 for values in values_by_row):
            first_heading |= dict.fromkeys(headings, headings[0])
    joined: list[dict[str, str]] = [{} for _ in rows]
    for row, merged in zip(rows, joined, strict=True):
        for heading, text in row.items():
            name = first_heading.get(heading, heading)
            merged[name] = max(merged[name], text, key=_informativeness) if name in merged else text
    return joined


def _informativeness(text: str) -> tuple[bool, bool, bool]:
    """Return a sort key that prefers a value to a dash, a dash to NA, and NA to an empty cell."""
    value = category(text)
    return _is_value(value), value not in ("", "na"), bool(value)


def find_column(name: str, headings: Collection[str]) -> str:
    """Return the heading that equals a name, or else the only one that has the name as a word.

    >>> find_column("sex", ["Patient Gender", "Patient Age", "Stage"])
    'Patient Gender'
    """
    if name in headings:
        return name
    distinct, wanted = list(dict.fromkeys(headings)), plain(name)
    for key in (heading_key, plain):
        if same := [heading for heading in distinct if key(heading) == key(name)]:
            return same[0]
    containing = [
        heading for heading in distinct if {wanted, _SYNONYMS.get(wanted)} & words_of(heading)
    ]
    if len(containing) == 1:
        return containing[0]
    by_spelling = {heading.casefold(): heading for heading in distinct}
    close = suggestion(name.casefold(), by_spelling)
    for lower_case, heading in by_spelling.items():
        close = close.replace(f" {lower_case}?", f" {heading}?")
    raise CovnetError(
        f"The data has no column {name!r}.{close} Its columns are: "
        f"{', '.join(distinct) or 'none beyond the path, label, patient and part'}."
    )


def matching_columns(name: str, headings: Collection[str]) -> list[str]:
    """Return the headings that a name with `*` stands for. Any other name stands for itself.

    >>> matching_columns("Original_*", ["original_mean", "age", "original_skewness"])
    ['original_mean', 'original_skewness']
    """
    if "*" not in name or name in headings:
        return [name]
    pattern = re.compile(".*".join(map(re.escape, name.split("*"))), re.IGNORECASE)
    if not (matches := list(filter(pattern.fullmatch, headings))):
        raise CovnetError(f"No column fits {name!r}.{suggestion(name, headings)}")
    return matches


def category(text: str) -> str:
    """Return a cell in a standard spelling, or nothing if it is missing in any column."""
    value = identifier(text)
    if re.fullmatch(_DASHES, value):
        return "-" * len(value)
    return "" if re.fullmatch(MISSING, value) else value


def is_doubtful(value: str) -> bool:
    """Say whether a category stands for a missing value in some columns, and not in others."""
    return re.fullmatch("na|-+", value) is not None


def _is_value(value: str) -> bool:
    return bool(value) and not is_doubtful(value)


def is_stock_answer(value: str) -> bool:
    """Say whether a category is a standard answer, such as `yes` or `F`, that names nobody."""
    return value in _ANSWER_OF or is_doubtful(value) or bool(re.fullmatch(rf"{_PLUS}|\d", value))


def fits_among(value: str, others: Iterable[str]) -> bool:
    """Say whether a doubtful category is a real value: `-` among signs, `NA` among codes."""
    values = set(filter(_is_value, others))
    if value != "na":
        return any(re.fullmatch(_PLUS, other) for other in values)
    return 2 * sum(bool(re.fullmatch("[a-z]{2}", other)) for other in values - {"no"}) > len(values)


def categories(column: Iterable[str]) -> dict[str, str]:
    """Return the category of each of a column's cells, and nothing for a missing one.

    Spellings of one value get one category. A dash or `NA` is a value among others of its kind,
    and where the column would otherwise have one value only.

    >>> categories(["+", "−", "NA"]), categories(["M", "Male", "F", "-"])
    ({'+': '+', '−': '-', 'NA': ''}, {'M': 'm', 'Male': 'm', 'F': 'f', '-': ''})
    """
    category_of = {text: category(text) for text in dict.fromkeys(column)}
    present = set(category_of.values())
    kept = set(filter(_is_value, present))
    for value in sorted(filter(is_doubtful, present)):
        if fits_among(value, kept) or len(set(map(meaning, kept))) == 1:
            kept.add(value)
    by_meaning = {meaning(value): value for value in sorted(kept, reverse=True)}
    return {
        text: by_meaning[meaning(value)] if value in kept else ""
        for text, value in category_of.items()
    }


def meaning(value: str) -> str:
    """Return what the spellings of one answer share, such as `male`, `m` and `m.`."""
    bare = re.sub(r"(?<=[^\W\d])([-_.](?=[^\W\d])|\.$)", "", value)
    return _ANSWER_OF.get(bare, bare)


@lru_cache(maxsize=2**18)  # Each epoch reads every cell again.
def number(text: str) -> float | None:
    """Return a value as a number: NaN if it is missing, and None if it is text.

    >>> number("039Y"), number("72,5"), number("old"), number("NA")
    (39.0, 72.5, None, nan)
    """
    if not _is_value(value := category(text)):
        return math.nan
    if age := re.fullmatch(r"(\d{3})([ymwd])|(\d+)(y)(ears?|rs?)?", value):  # as DICOM writes it
        return int(age[1] or age[3]) / _PER_YEAR[age[2] or age[4]]
    # One cell cannot show whether 1,250 has decimals. `without_separators` decides by the column.
    if re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+|\d+,(\d\d?|\d{4,})|0,\d+)(e[-+]?\d+)?%?", value):
        return float(value.replace(",", ".").removesuffix("%"))
    return None


def content(text: str) -> float | str:
    """Return what a cell says, however it was written. A missing value is the empty text.

    >>> content("72,0") == content("72"), content("MALE") == content("m"), content("#N/A")
    (True, True, '')
    """
    value = number(text)
    return meaning(category(text)) if value is None or math.isnan(value) else value


def is_numeric(values: Iterable[str]) -> bool:
    """Say whether a column holds numbers: most of its values are, and more than two differ."""
    parsed = [number(text) for text in values if _is_value(category(text))]
    numbers = [value for value in parsed if value is not None]
    return 2 * len(numbers) > len(parsed) and len(set(numbers)) > 2
