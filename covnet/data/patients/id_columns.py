"""Patient ids that stand under a heading which covnet does not read by itself."""

import re
from collections import defaultdict
from collections.abc import Sequence

from covnet.columns import MIN_PATIENTS, category, plain
from covnet.data.items import Item
from covnet.errors import CovnetError

_PERSON = r"pa[tcz]ient(en|e|s)?|subject|participant|proband(en)?|person|患者"
# These name a person only together with a word for a number.
_RECORD = rf"{_PERSON}|pat|pt|subj|case|fall|study|record|anon"
_NUMBER = r"id|nr|no|n|num|number|nummer|n[uú]m[eé]ro|code|identifier|番号|编号"
_ID_HEADING = re.compile(
    rf"({_PERSON})(name)?|({_RECORD})({_NUMBER})|({_NUMBER})(d[eu]l?)?({_RECORD})"
    "|id|pid|mrn|pseudonym"
)


def check_no_ids_are_ignored(items: Sequence[Item]) -> None:
    """Refuse a column of ids that joins scans which would otherwise count as different people."""
    unnamed = [item for item in items if not item.patient]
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
