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
# One person may have a second name or a mistyped birth date. An id with three is many people's.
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
    """Return a key for each person: the id, or the name and birth date if that is blank or shared.

    In doubt, two identities get one key, since one person under two keys could leak across a split.
    """
    by_id: dict[str, set[Identity]] = defaultdict(set)
    for identity in identities:
        by_id[identity.id].add(identity)
    keys: dict[Identity, str | None] = {}
    for patient_id, people in by_id.items():
        names, dates = (
            {identity.name for identity in people} - {""},
            {identity.born for identity in people} - {""},
        )
        shared = max(len(names), len(dates)) > _MAX_VARIANTS or min(len(names), len(dates)) > 1
        for identity in people:
            if patient_id and not shared:
                keys[identity] = patient_id
            else:
                keys[identity] = identity.name + identity.born if identity.name else None
    return _joined_by_name(keys)


def _joined_by_name(keys: dict[Identity, str | None]) -> dict[Identity, str | None]:
    """Give one key to the ids of a person who was registered again, with a name and birth date."""
    keys_by_name_and_date = defaultdict(set)
    for identity, key in keys.items():
        if key and identity.name and identity.born:
            keys_by_name_and_date[identity.name, identity.born].add(key)
    patient_count = len(set(keys.values()))
    for their_keys in keys_by_name_and_date.values():
        # A name and date that most of an export shares is the work of an anonymiser.
        if 1 < len(their_keys) <= max(_MAX_VARIANTS, patient_count / 4):
            joined_keys = {
                keys[identity]
                for identity in keys
                if identity.id in their_keys or keys[identity] in their_keys
            }
            keys = {
                identity: min(their_keys) if key in joined_keys else key
                for identity, key in keys.items()
            }
    return keys


def key_of(text: str) -> str:
    """A digest of an id, name or date, which is empty if the text is a placeholder."""
    text = identifier(text)
    return "" if _PLACEHOLDER.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()[:32]
