"""Several datasets as one, with their labels mapped to common classes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from covnet import registry
from covnet.columns import under_common_headings
from covnet.data.exclusions import Reason
from covnet.data.given_masks import without_masks
from covnet.data.items import Finder, Item, Omitted
from covnet.data.module import SliceData
from covnet.data.tables.classes import Spellings, spelling
from covnet.errors import CovnetError, suggestion

_SOURCE = "source"


@dataclass(eq=False)
class Merged(SliceData):
    """The members' scans together. The column `source` names each scan's member.

    Args:
        sets: The members by name. Each takes `name`, the dataset, which is by default its own
            key; `root`; `labels`, the common class for each of its labels, or null to leave that
            label's scans out; `table`, its label table; and its dataset's own settings.
    """

    sets: dict[str, dict[str, Any]] = field(default_factory=dict)

    title = "merged datasets"

    @cached_property
    def _members(self) -> dict[str, SliceData]:
        if not self.sets or self.root is not None:
            raise CovnetError(
                "Merged data takes its members from data.sets, and their folders from "
                "--data.sets.NAME.root."
            )
        return {key: self._member(key, dict(settings)) for key, settings in self.sets.items()}

    def _member(self, key: str, settings: dict[str, Any]) -> SliceData:
        kind: Any = registry.find("dataset", settings.pop("name", None) or key)
        if not isinstance(settings.get("labels"), str):
            settings.pop("labels", None)
        if table := settings.pop("table", None):
            settings["labels"] = table
        shared = {setting.name for setting in fields(SliceData)} - {"root"}
        allowed = {setting.name for setting in fields(kind)} - shared
        if unknown := sorted(settings.keys() - allowed):
            raise CovnetError(
                f"data.sets.{key} cannot set {unknown[0]!r}.{suggestion(unknown[0], allowed)} "
                f"Besides name and labels, this member takes: {', '.join(sorted(allowed))}."
            )
        root = settings.pop("root", None)
        member: SliceData = kind(root=root and str(root), canvas=self.canvas, **settings)
        return member

    @property
    def location(self) -> Path:
        """The folder that holds all members."""
        folders = [member.location.absolute() for member in self._members.values()]
        return Path(os.path.commonpath(folders))

    def prepare_data(self) -> None:
        """Let each member fetch its own."""
        for member in self._members.values():
            member.prepare_data()

    def list_items(self, root: Path, find: Finder) -> Iterator[Item]:
        """List each member under the common classes and headings."""
        listed = list(self._listed(find))
        joined = under_common_headings([item.columns for _, item in listed])
        for (key, item), columns in zip(listed, joined, strict=True):
            yield replace(item, columns=columns | {_SOURCE: key})

    def _listed(self, find: Finder) -> Iterator[tuple[str, Item]]:
        """Yield each member's key with each of its items, under the common classes."""
        first_spelling = Spellings()
        for key, member in self._members.items():
            listing = member.listing()
            find.faults += listing.faults
            find.left_out += listing.left_out
            labels = {label for item in listing.items for label in item.labels}
            mapped = _classes(key, self.sets[key].get("labels"), labels)
            common = {old: new and first_spelling(new) for old, new in mapped.items()}
            for item, reason, message in listing.omitted:
                find.omitted.append(Omitted(_as_member(key, item, common), reason, message))
            scans = {item.source.path for item in without_masks(listing.items)}
            for item in listing.items:
                if any(map(common.get, item.labels)):
                    yield key, _as_member(key, item, common)
                elif item.source.path in scans:
                    unlabelled = replace(_as_member(key, item, common), label="")
                    find.omit(unlabelled, Reason.UNUSED_CLASS, "Its label is mapped to no class.")

    def identify(self, items: Sequence[Item]) -> list[Item]:
        """Let each member name its patients, and keep them apart from the others'."""
        return [
            replace(item, patient=item.patient and f"{key}:{item.patient}")
            for key, member in self._members.items()
            for item in member.identify([item for item in items if item.columns[_SOURCE] == key])
        ]


def _as_member(key: str, item: Item, common: Mapping[str, str | None]) -> Item:
    """Return a member's item with the common classes, and with the member's key as a column."""
    clear, lesion = (common.get(str(label)) for label in item.slice_labels or (None, None))
    return replace(
        item,
        label=common.get(item.label) or item.label,
        slice_labels=(clear, lesion) if item.slice_labels else None,
        # A published split is ignored. A user's test set is never trained on.
        part="test" if item.screened and item.part == "test" else None,
        columns={**item.columns, _SOURCE: key},
    )


def _classes(key: str, mapping: object, labels: set[str]) -> dict[str, str | None]:
    if not isinstance(mapping, Mapping):
        return {label: label for label in labels}
    by_spelling = {spelling(str(old)): new for old, new in mapping.items()}
    if set(by_spelling) != set(map(spelling, labels)):
        raise CovnetError(
            f"data.sets.{key}.labels maps {', '.join(map(str, mapping))}, and that dataset has "
            f"{', '.join(sorted(labels))}. Map each of its labels to a class, or to null."
        )
    classes = {label: by_spelling[spelling(label)] for label in labels}
    return {label: None if new is None else str(new) for label, new in classes.items()}
