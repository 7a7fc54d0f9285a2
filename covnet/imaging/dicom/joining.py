"""Joining slices to which an anonymiser gave a series, or a study, each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

import numpy as np

from covnet.imaging.dicom.headers import Header

JOINED = "JOINED"
_MIN_STUDIES = 3


def groups(headers: Iterable[Header], key: Callable[[Header], Hashable]) -> list[list[Header]]:
    """The headers that share a key, in their order."""
    found = defaultdict(list)
    for header in headers:
        found[key(header)].append(header)
    return list(found.values())


def join_lone_slices(headers: list[Header]) -> list[Header]:
    """Give one series to lone slices of one patient and day that stack up.

    Its UID starts with `JOINED`. Where each slice had a study too, their folder is the study.
    """
    studies = Counter(header.study for header in _distinct(headers))
    series = Counter((header.study, header.series) for header in _distinct(headers))

    def visit(header: Header) -> Hashable:
        shared = header.study and studies[header.study] > 1
        return header.identity, header.date, header.study if shared else header.path.parent

    def geometry(header: Header) -> Hashable:
        axes = tuple(round(x, 3) for axis in header.plane.axes for x in axis)
        return visit(header), header.unfit, header.kernel, header.original, header.shape, axes

    lone = [one for one in headers if series[one.study, one.series] == 1]
    numbered = groups(lone, lambda header: (geometry(header), header.series_number))
    # The anonymiser may have given each slice a series number too.
    unnumbered = groups((group[0] for group in numbered if len(group) == 1), geometry)
    changed: dict[int, Header] = {}
    visits = set()
    for number, group in enumerate([*numbered, *unnumbered]):
        own_studies = studies[group[0].study] == 1
        if len({one.place for one in group}) > 1 and (not own_studies or _stacks_up(group)):
            for one in group:
                changed[id(one)] = replace(
                    one, series=f"{JOINED}{number}", series_number=group[0].series_number
                )
            visits.add(visit(group[0]))
    return [
        replace(new, study="") if studies[one.study] == 1 and visit(one) in visits else new
        for one in headers
        for new in [changed.get(id(one), one)]
    ]


def _distinct(headers: list[Header]) -> Iterable[Header]:
    """The slices less their copies."""
    return {
        (one.study, one.series, one.instance, one.frame, one.place): one for one in headers
    }.values()


def _stacks_up(group: list[Header]) -> bool:
    """Whether most steps repeat, as they would not between the slices of different scans."""
    steps = np.diff(np.unique([header.plane.depth for header in group]))
    repeated = np.isclose(steps[1:], steps[:-1], atol=0.11)
    return len(steps) >= _MIN_STUDIES - 1 and bool(repeated.mean() >= 0.5)
