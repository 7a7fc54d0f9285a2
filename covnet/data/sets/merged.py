"""Several datasets as one, with their labels mapped to common classes."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from covnet.data.classes import Spellings, spelling
from covnet.data.items import Finder, Item
from covnet.data.module import SliceData
from covnet.data.sets import dataset_class
from covnet.errors import CovnetError


@dataclass(frozen=True)
class Member:
    """One dataset of a merged one.

    Args:
        name: The dataset, as in `data.name`. By default the member's own key.
        root: Its folder, if it is not a built-in set in its usual place.
        labels: The common class for each of its labels, or null to leave that label's scans out.
            Without this, its labels stay as they are.
    """

    name: str | None = None
    root: str | None = None
    labels: dict[str, str | None] | None = None


@dataclass(eq=False)
class Merged(SliceData):
    """The members' scans together, split afresh.

    Args:
        sets: The members by name.
    """

    sets: dict[str, Member] = field(default_factory=dict)

    title = "merged datasets"

    def _members(self) -> dict[str, SliceData]:
        if not self.sets or self.root is not None:
            raise CovnetError("Merged data takes its members, and their roots, from data.sets.")
        return {
            key: dataset_class(member.name or key)(root=member.root, canvas=self.canvas)
            for key, member in self.sets.items()
        }

    @property
    def location(self) -> Path:
        """The folder that holds all members."""
        return Path(os.path.commonpath([m.location.absolute() for m in self._members().values()]))

    def fetch(self, root: Path) -> None:
        """Create the common folder alone: each member fetches its own."""
        root.mkdir(parents=True, exist_ok=True)

    def list_items(self, root: Path, find: Finder) -> Iterator[Item]:
        """List each member, keeping its patients apart from the others'."""
        spelt = Spellings()
        for key, data in self._members().items():
            items, faults = data.listing()
            find.faults += faults
            classes = _classes(key, self.sets[key], {item.label for item in items})
            for item in items:
                if (label := classes[item.label]) is not None:
                    patient = item.patient and f"{key}:{item.patient}"
                    yield replace(item, label=spelt(label), patient=patient, part=None)


def _classes(key: str, member: Member, labels: set[str]) -> dict[str, str | None]:
    if member.labels is None:
        return {label: label for label in labels}
    mapping = {spelling(old): new for old, new in member.labels.items()}
    if set(mapping) != set(map(spelling, labels)):
        raise CovnetError(
            f"data.sets.{key}.labels maps {', '.join(member.labels)}, and that dataset has "
            f"{', '.join(sorted(labels))}. Map each of its labels to a class, or to null."
        )
    return {label: mapping[spelling(label)] for label in labels}
