"""Joining slices again after an anonymiser gave each its own series UID or study UID."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

import numpy as np

from covnet.imaging.dicom.headers import Header


def groups(headers: Iterable[Header], key: Callable[[Header], Hashable]) -> list[list[Header]]:
    """Group headers by a key, and keep their order."""
    by_key = defaultdict(list)
    for header in headers:
        by_key[key(header)].append(header)
    return list(by_key.values())


def join_lone_slices(headers: list[Header]) -> list[Header]:
    """Give one series to lone slices of one patient and day that form an evenly spaced stack.

    They are marked as `joined`. Where each slice had a study too, their folder is the study.
    """
    studies = Counter(header.study for header in _distinct(headers))
    series = Counter(map(_label, _distinct(headers)))

    def in_a_study(header: Header) -> bool:
        return bool(header.study) and studies[header.study] > 1

    def visit(header: Header) -> Hashable:
        study = header.study if in_a_study(header) else header.path.parent
        return header.identity, header.date, study

    def geometry(header: Header) -> Hashable:
        axes = tuple(round(x, 3) for axis in header.plane.axes for x in axis)
        return visit(header), header.unfit, header.kernel, header.original, header.shape, axes

    lone = [header for header in headers if series[_label(header)] == 1]
    numbered = groups(lone, lambda header: (geometry(header), header.series_number))
    # The anonymiser may have given each slice a series number too.
    unnumbered = groups((group[0] for group in numbered if len(group) == 1), geometry)
    changed: dict[int, Header] = {}
    visits = set()
    for number, group in enumerate([*numbered, *unnumbered]):
        first = group[0]
        # Slices with the same study and series number are joined. Others must be evenly spaced.
        related = number < len(numbered) and in_a_study(first)
        if len({header.place for header in group}) > 1 and (related or _stacks_up(group)):
            for header in group:
                changed[id(header)] = replace(
                    header,
                    series=f"joined-{number}",
                    series_number=first.series_number,
                    joined=True,
                )
            visits.add(visit(first))
    joined = [changed.get(id(header), header) for header in headers]
    return [
        replace(header, study="") if visit(header) in visits and not in_a_study(header) else header
        for header in joined
    ]


def _label(header: Header) -> Hashable:
    return header.study, header.series, header.series_number


def _distinct(headers: list[Header]) -> Iterable[Header]:
    """Return the slices without their copies."""
    return {
        (header.study, header.series, header.instance, header.frame, header.place): header
        for header in headers
    }.values()


def _stacks_up(group: list[Header]) -> bool:
    """Whether most steps repeat, as they would not between the slices of different scans."""
    steps = np.diff(np.unique([header.plane.depth for header in group]))
    repeated = np.isclose(steps[1:], steps[:-1], atol=0.11)
    return len(steps) >= 2 and bool(repeated.mean() >= 0.5)
