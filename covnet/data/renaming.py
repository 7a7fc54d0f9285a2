"""Giving a dataset's classes other names, without editing its table or its folders."""

from collections.abc import Mapping
from dataclasses import replace

from covnet.data.items import Item, Listing
from covnet.data.tables.classes import spelling
from covnet.errors import CovnetError


def renamed(listing: Listing, new_names: Mapping[str, str]) -> Listing:
    """Return a listing with new names for some classes, which are matched in any spelling."""
    if not new_names:
        return listing
    labels = {spelling(label) for item in listing.items for label in item.labels}
    for name in new_names:
        if spelling(name) not in labels:
            raise CovnetError(f"data.rename names {name!r}, which is no class of the data.")
    by_spelling = {spelling(old): new for old, new in new_names.items()}

    def new_name(label: str) -> str:
        return by_spelling.get(spelling(label), label)

    def with_new_names(item: Item) -> Item:
        if item.slice_labels is not None:
            clear, marked = (label and new_name(label) for label in item.slice_labels)
            item = replace(item, slice_labels=(clear, marked))
        return replace(item, label=new_name(item.label))

    return replace(
        listing,
        items=tuple(map(with_new_names, listing.items)),
        omitted=[scan._replace(item=with_new_names(scan.item)) for scan in listing.omitted],
    )
