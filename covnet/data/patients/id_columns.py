"""Tables whose patient ids would be overlooked, so that one person could be in two sets."""

import re
from collections import defaultdict
from collections.abc import Sequence

from covnet.columns import MIN_PATIENTS, category, plain
from covnet.data.items import Item
from covnet.errors import CovnetError, listing

_PERSON = r"pa[tcz]ient(en|e|s)?|subject|participant|proband(en)?|person|患者"
# These name a person only together with a word for a number.
_RECORD = rf"{_PERSON}|pat|pt|subj|case|fall|study|record|anon"
_NUMBER = r"id|nr|no|n|num|number|nummer|n[uú]m[eé]ro|code|identifier|番号|编号"
_ID_HEADING = re.compile(
    rf"({_PERSON})(name)?|({_RECORD})({_NUMBER})|({_NUMBER})(d[eu]l?)?({_RECORD})"
    "|id|pid|mrn|pseudonym"
)


def check_no_ids_are_ignored(items: Sequence[Item]) -> None:
    """Refuse a table that joins scans which would otherwise count as different people."""
    unnamed = [item for item in items if not item.patient]
    _check_filled_in(unnamed)
    _check_headings(unnamed)


def _check_filled_in(unnamed: Sequence[Item]) -> None:
    """People often write an id only on a patient's first row."""
    empty = [item for item in unnamed if item.has_empty_id]
    if rows := dict.fromkeys(str(i.row) for i in empty if not (i.source.patient or i.folder)):
        raise CovnetError(
            f"The patient is empty in {len(rows):,} row(s). Write the id, or `unknown` if there is "
            f"none.{listing(rows)}"
        )


def _check_headings(unnamed: Sequence[Item]) -> None:
    for heading in dict.fromkeys(heading for item in unnamed for heading in item.columns):
        if not _ID_HEADING.fullmatch(plain(heading)):
            continue
        people = defaultdict(set)
        for item in unnamed:
            if value := category(item.columns.get(heading, "")):
                people[value].add(item.source.patient or item.folder or item.row)
        if len(people) >= 2 * MIN_PATIENTS and max(map(len, people.values())) > 1:
            raise CovnetError(
                f"The column {heading!r} seems to hold patient ids, and several rows share one. "
                f"Pass --data.columns.patient={heading!r}, or rename the column if it holds none."
            )
