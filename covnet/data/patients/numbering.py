"""Patient ids that are running numbers, which two sites may give to different people."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from covnet.columns import category, find_column, plain
from covnet.data.items import Item
from covnet.errors import CovnetError
from covnet.imaging.identifiers import identifier

SITE = re.compile(
    r"(?<![a-z])site|hospital|cent(er|re|ro)|clinic(?!al)|klinik|institut|facility|scanner|batch"
)
_COLLECTION = re.compile(r"source|cohort|dataset|origin|city|country")
_COUNTER = re.compile(
    r"(.*[/:])?((pt|pat|patient|paciente|sub|subj|subject|case|person|participant|id|no|study|scan"
    r"|anon|anonymous|covid|normal|control|healthy)[\W_]*)*([pnsc][\W_]*)?(0*\d{1,3}|[a-z])"
)
_ALL, _FOLDER = "all", "folder"
_MAX_SITES = 200
# A share of the number of ids that two sites would have in common if each numbered its own
# patients. If a fifth of the patients truly visit both sites, the share is 0.56.
_MIN_SHARED = 0.6
_MIN_OTHER_LABELS = 0.25

Site = dict[str, set[str]]
"""The labels of each id."""


def is_counter(patient: str) -> bool:
    """Say whether an id is a small running number, which any other dataset may use too.

    >>> [is_counter(text) for text in ("1", "patient_007", "4711", "NCP_277")]
    [True, True, False, False]
    """
    return bool(_COUNTER.fullmatch(identifier(patient)))


def numbered(
    items: Sequence[Item], root: Path, within: str | None, group: str | None
) -> list[Item]:
    """Put each id under its site, or ask if it is ambiguous whether sites share their patients.

    Args:
        items: A dataset.
        root: Its folder.
        within: The setting `data.numbered_within`.
        group: The setting `data.group`.
    """
    headings = list(dict.fromkeys(heading for item in items for heading in item.columns))
    if within is None:
        _check_unique(items, root, headings, group)
    if within in (None, _ALL):
        return list(items)
    column = None if within == _FOLDER else find_column(str(within), headings)
    sites = [item.columns.get(column, "") if column else _folder(item, root) for item in items]
    as_typed = {category(site): site for site in reversed(sites)}
    if not all(as_typed):
        item = items[[category(site) for site in sites].index("")]
        raise CovnetError(
            f"{item.row or item.source.path} has no {column or _FOLDER}, so its patient is "
            "unknown. Give it one."
        )
    return [under(as_typed[category(site)], item) for site, item in zip(sites, items, strict=True)]


def under(site: str, item: Item) -> Item:
    """Return an item whose ids are valid within one site only."""
    return replace(item, site=site, patient=item.patient and f"{site}/{item.patient}")


def _folder(item: Item, root: Path) -> str:
    path = item.source.path
    return "".join(path.relative_to(root).parent.parts[:1]) if path.is_relative_to(root) else ""


def _check_unique(
    items: Sequence[Item], root: Path, headings: list[str], group: str | None
) -> None:
    chosen = group and find_column(group, headings)
    divisions = {
        heading: [item.columns.get(heading, "") for item in items]
        for heading in headings
        if heading == chosen or SITE.search(heading.casefold()) or _COLLECTION.match(plain(heading))
    }
    if any(item.row for item in items):  # Without a table, `folders` has checked this already.
        divisions[_FOLDER] = [_folder(item, root) for item in items]
    for name, values in divisions.items():
        if not 1 < len(set(values)) <= _MAX_SITES:
            continue
        sites: dict[str, Site] = defaultdict(lambda: defaultdict(set))
        for item, value in zip(items, values, strict=True):
            if category(value) and (patient_id := _id(item)):
                sites[category(value)][patient_id].add(item.label)
        for first, second, shared in _sites_sharing_ids(sites):
            differing = sum(
                sites[first][patient_id] != sites[second][patient_id] for patient_id in shared
            )
            # Folders may as well be visits or classes, so there the labels have to disagree too.
            labels = {category(item.label) for item in items}
            may_be_visits = name == _FOLDER and not SITE.search(first + second)
            if may_be_visits and (
                differing < _MIN_OTHER_LABELS * len(shared)
                or first in labels
                or not all(map(is_counter, shared))
            ):
                continue
            as_typed = dict(zip(map(category, values), values, strict=True))
            raise CovnetError(
                f"{len(shared):,} patient ids occur under both {name} {as_typed[first]!r} and "
                f"{as_typed[second]!r}, so it is ambiguous whether they are the same people. Pass "
                f"--data.numbered_within={name!r} if each {name} numbers its own patients, or "
                f"--data.numbered_within={_ALL} if an id is the same person everywhere."
            )


def _id(item: Item) -> str:
    """Return the dataset's id for an item, or else its header's id if that is a running number."""
    if item.patient:
        return identifier(item.patient)
    header = (item.source.tag("PatientID") or "") if item.source.patient else ""
    return identifier(header) if is_counter(header) else ""


def _sites_sharing_ids(sites: dict[str, Site]) -> Iterator[tuple[str, str, set[str]]]:
    """Yield the pairs of sites that share about as many ids as their own numbering would give."""
    ids = {patient_id for site in sites.values() for patient_id in site}
    numbers = [
        int(digits[0])
        for patient_id in ids
        if is_counter(patient_id) and (digits := re.search(r"\d+$", patient_id))
    ]
    pool = max(len(ids), max(numbers, default=0) - min(numbers, default=0) + 1)
    for first, second in combinations(sites, 2):
        shared = sites[first].keys() & sites[second].keys()
        sizes = len(sites[first]), len(sites[second])
        # Longer numbers are taken to count up from one start, so the smaller site shares all.
        by_chance = sizes[0] * sizes[1] / pool if numbers else min(sizes)
        if len(shared) >= max(_MIN_SHARED * by_chance, 2):
            yield first, second, shared
