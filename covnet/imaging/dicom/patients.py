"""Telling people apart by their headers, without keeping what the headers say."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from covnet.imaging.identifiers import identifier

_PLACEHOLDER = re.compile(
    r"(anon|anonym(ous|i[sz]ed)?|de-?identified|unknown|removed|redacted|none|null|n/?a|no|not"
    r"|patient|test|dummy|name|id|[\W_])*|[\W_0x]+"
)
_PLACEHOLDER_DATES = {"00010101", "18000101", "19000101", "19010101", "19700101"}
# A person can be under a second name or a mistyped date, but hardly under a third.
_MAX_VARIANTS = 2


class Identity(NamedTuple):
    """Digests of a header's patient fields, each empty where the field says nothing."""

    id: str
    name: str
    born: str


def identity_of(patient_id: str, name: str, born: str) -> Identity:
    """The identity behind a header's PatientID, PatientName and PatientBirthDate."""
    born = "" if born in _PLACEHOLDER_DATES else born
    return Identity(*map(key_of, (patient_id, name.replace("^", " "), born)))


def patient_keys(identities: Iterable[Identity]) -> dict[Identity, str | None]:
    """A key per person: by id; by name and birth date where the id is blank or many people's.

    Doubt merges rather than splits, since one person under two keys would leak across a split.
    """
    holders: dict[str, set[Identity]] = defaultdict(set)
    for identity in identities:
        holders[identity.id].add(identity)
    keys: dict[Identity, str | None] = {}
    for patient_id, people in holders.items():
        names, dates = {one.name for one in people} - {""}, {one.born for one in people} - {""}
        shared = max(len(names), len(dates)) > _MAX_VARIANTS or min(len(names), len(dates)) > 1
        for one in people:
            if patient_id and not shared:
                keys[one] = patient_id
            else:
                keys[one] = one.name + one.born if one.name else None
    return _joined_by_name(keys)


def _joined_by_name(keys: dict[Identity, str | None]) -> dict[Identity, str | None]:
    """Give one key to the ids of a person who was registered again, with a name and birth date."""
    namesakes = defaultdict(set)
    for one, key in keys.items():
        if key and one.name and one.born:
            namesakes[one.name, one.born].add(key)
    everyone = len(set(keys.values()))
    for own in namesakes.values():
        # A name and date that most of an export shares is the work of an anonymiser.
        if 1 < len(own) <= max(_MAX_VARIANTS, everyone / 4):
            now = {keys[one] for one in keys if one.id in own or keys[one] in own}
            keys = {one: min(own) if key in now else key for one, key in keys.items()}
    return keys


def key_of(text: str) -> str:
    """A digest of an id, name or date, which is empty if the text is a placeholder."""
    text = identifier(text)
    return "" if _PLACEHOLDER.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()[:32]
