"""Telling people apart by their headers, without keeping what the headers say."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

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
    name = " ".join(name.replace("^", " ").split())
    born = "" if born in _PLACEHOLDER_DATES else born
    return Identity(*(_digest(text.casefold()) for text in (patient_id, name, born)))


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
    return keys


def _digest(text: str) -> str:
    return "" if _PLACEHOLDER.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()[:32]
