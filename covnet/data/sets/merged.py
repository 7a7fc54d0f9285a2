"""Several datasets as one, with their labels mapped to common classes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from covnet import registry
from covnet.columns import under_common_headings
from covnet.data.items import Finder, Item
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
            raise CovnetError("Merged data takes its members, and their roots, from data.sets.")
        return {key: self._member(key, dict(settings)) for key, settings in self.sets.items()}

    def _member(self, key: str, settings: dict[str, Any]) -> SliceData:
        kind: Any = registry.find("dataset", settings.pop("name", None) or key)
        if not isinstance(settings.get("labels"), str):
            settings.pop("labels", None)
        if table := settings.pop("table", None):
            settings["labels"] = table
        own = {f.name for f in fields(kind)} - {f.name for f in fields(SliceData)} | {"root"}
        if strangers := sorted(settings.keys() - own):
            raise CovnetError(
                f"data.sets.{key} cannot set {strangers[0]!r}.{suggestion(strangers[0], own)} "
                f"Besides name and labels, this member takes: {', '.join(sorted(own))}."
            )
        root = settings.pop("root", None)
        member: SliceData = kind(root=root and str(root), canvas=self.canvas, **settings)
        return member

    @property
    def location(self) -> Path:
        """The folder that holds all members."""
        return Path(os.path.commonpath([m.location.absolute() for m in self._members.values()]))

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
        spelt = Spellings()
        for key, member in self._members.items():
            found = member.listing()
            find.faults += found.faults
            find.left_out += found.left_out
            labels = {label for item in found.items for label in item.labels}
            mapped = _classes(key, self.sets[key].get("labels"), labels)
            common = {old: new and spelt(str(new)) for old, new in mapped.items()}
            for item in found.items:
                if not any(map(common.get, item.labels)):
                    continue
                clear, lesion = (common.get(str(n)) for n in item.slice_labels or (None, None))
                yield (
                    key,
                    replace(
                        item,
                        label=common.get(item.label) or item.label,
                        slice_labels=(clear, lesion) if item.slice_labels else None,
                        # A published split is set aside. A user's test set is never trained on.
                        part="test" if item.screened and item.part == "test" else None,
                    ),
                )

    def identify(self, items: Sequence[Item]) -> list[Item]:
        """Let each member name its patients, and keep them apart from the others'."""
        named = []
        for key, member in self._members.items():
            own = member.identify([item for item in items if item.columns[_SOURCE] == key])
            named += [replace(i, patient=i.patient and f"{key}:{i.patient}") for i in own]
        return named


def _classes(key: str, mapping: object, labels: set[str]) -> dict[str, str | None]:
    if not isinstance(mapping, Mapping):
        return {label: label for label in labels}
    by_spelling = {spelling(str(old)): new for old, new in mapping.items()}
    if set(by_spelling) != set(map(spelling, labels)):
        raise CovnetError(
            f"data.sets.{key}.labels maps {', '.join(map(str, mapping))}, and that dataset has "
            f"{', '.join(sorted(labels))}. Map each of its labels to a class, or to null."
        )
    found = {label: by_spelling[spelling(label)] for label in labels}
    return {label: None if new is None else str(new) for label, new in found.items()}
