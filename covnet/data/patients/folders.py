"""Which folders of a user's tree are patients."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from covnet.data.given_masks import stem_of
from covnet.data.items import Item
from covnet.data.patients.numbering import SITE, under
from covnet.data.splits import PART_NAMES
from covnet.data.tables.classes import spelling
from covnet.errors import CovnetError
from covnet.imaging.identifiers import identifier

_MIN_PATIENTS = 6  # three folds of two classes
_MAX_IDS = 2  # One person may have a second id. A folder with more holds several people.
# If the typical folder has this many scans, it could be a site as well as a patient.
_MIN_SCANS_OF_SITE = 3
_DATE = r"(19|20)\d\d[-_.]?[01]\d([-_.]?[0-3]\d)?|\d\d?[-_.]\d\d?[-_.](19|20)\d\d"
_PERSON = re.compile(r"patient|subject|person|case|^(p|pt|pat|sub)[-_]?\d+$")
_SCAN = re.compile(
    rf"study|series|visit|scan|session|ses-|follow|baseline|dicom|nifti|kernel|{_DATE}"
    r"|(?<![a-z])(ct|se|st|t|day|pre|post|thin|thick|soft|lung|png|jpe?g)(?![a-z])|(\d+\.){4}"
)

Placed = tuple[Item, Path]
"""An item, and the folder whose subfolders may be patients."""


def in_class_folders(placed: Sequence[Placed], levels: bool | str) -> list[Item]:
    """Name patients after the folders inside each item's class folder.

    Args:
        placed: Each item with its class folder.
        levels: The setting `data.patient_folders`.
    """
    if isinstance(levels, str):
        return [_by_levels(item, top, levels.strip("/").split("/")) for item, top in placed]
    return _named_after_folders(_unwrapped(placed)) if levels else [item for item, _ in placed]


def beside_a_table(items: Sequence[Item], root: Path, levels: bool | str) -> list[Item]:
    """Add what the folders say to a table's ids, if they are patients' folders at all."""
    if levels is False or not items:
        return list(items)
    placed = [(item, _below_labels(item, root)) for item in items]
    if isinstance(levels, str):
        return [
            replace(named, patient=item.patient or named.patient)
            for item, named in zip(items, in_class_folders(placed, levels), strict=True)
        ]
    # The patients are the first level with enough folders. Above it lie wrappers, classes or sites.
    while (
        0
        < len(folders := {_subfolder(*placement) for placement in placed} - {None})
        < _MIN_PATIENTS
    ):
        placed = [(item, _subfolder(item, top) or top) for item, top in placed]
    if not folders or any(re.fullmatch(_DATE, folder.name) for folder in folders if folder):
        return list(items)
    if not any(item.patient or item.source.patient for item in items):
        return _named_after_folders(placed)
    ids = defaultdict(set)
    for item, top in placed:
        ids[_subfolder(item, top)].add(identifier(item.patient or "") or item.source.patient)
    sizes = {folder: len(folder_ids - {None}) for folder, folder_ids in ids.items() if folder}
    if median(sizes.values()) > _MAX_IDS:
        return list(items)
    return [
        replace(item, folder=folder) if folder and sizes[folder] <= _MAX_IDS else item
        for item, folder in ((item, _subfolder(item, top)) for item, top in placed)
    ]


def _folders(item: Item, top: Path) -> tuple[str, ...]:
    """Return the names of the folders between `top` and an item's files."""
    folder = item.source.folder
    return folder.relative_to(top).parts if folder.is_relative_to(top) else ()


def _subfolder(item: Item, top: Path) -> Path | None:
    """Return the folder directly inside `top` that holds an item, if there is one."""
    return top / names[0] if (names := _folders(item, top)) else None


def _below_labels(item: Item, root: Path) -> Path:
    """Return the root, or the last folder on the way that is named after a part or the class."""
    names = _folders(item, root)
    ends = [
        at
        for at, name in enumerate(names, 1)
        if name.lower() in PART_NAMES
        or (spelling(name) == spelling(item.label) and (at == 1 or not name.isdigit()))
    ]
    return root.joinpath(*names[: max(ends, default=0)])


def _unwrapped(placed: Sequence[Placed]) -> list[Placed]:
    """Pass over a lone folder inside a class, as unzipping leaves it."""
    subfolders = defaultdict(set)
    for item, top in placed:
        subfolders[top].add(_subfolder(item, top))
    patients = {
        identifier(folder.name)
        for folders in subfolders.values()
        if len(folders) > 1
        for folder in folders
        if folder
    }

    def below(item: Item, top: Path) -> Path:
        if len(subfolders[top]) > 1 or (only_folder := _subfolder(item, top)) is None:
            return top
        # The validation or test folder of a small class may hold one patient.
        is_patient = identifier(only_folder.name) in patients or (
            bool(patients and item.part) and spelling(only_folder.name) != spelling(item.label)
        )
        return top if is_patient else only_folder

    deeper = [(item, below(item, top)) for item, top in placed]
    return deeper if deeper == placed else _unwrapped(deeper)


def _by_levels(item: Item, top: Path, levels: list[str]) -> Item:
    """Take an item's patient and further columns from the folder levels that the user named."""
    if sum(level in ("patient", "number") for level in levels) != 1:
        raise CovnetError(
            "data.patient_folders is true, false, or the folders inside a class, with one of them "
            "called `patient` or `number`: for example site/patient."
        )
    names = _folders(item, top)
    if item.source.kind not in ("image", "dicom"):  # A volume's name can be its patient's id.
        names += (stem_of(item.source.path).name,)
    by_level = dict(zip(levels, names, strict=False))
    patient, number = by_level.pop("patient", None), by_level.pop("number", None)
    named = replace(item, patient=patient or number, columns={**by_level, **item.columns})
    return under("/".join([top.name, *names[: levels.index("number")]]), named) if number else named


def _named_after_folders(placed: Sequence[Placed]) -> list[Item]:
    """Take each item's first folder as its patient, unless the tree can be read in two ways."""
    contents = defaultdict(list)
    for item, top in placed:
        if folder := _subfolder(item, top):
            contents[folder].append(item)
    if contents:
        _check_not_sites(contents)
        _check_not_numbered(contents)
    return [
        replace(item, patient=folder.name) if (folder := _subfolder(item, top)) else item
        for item, top in placed
    ]


def _check_not_sites(contents: dict[Path, list[Item]]) -> None:
    """Refuse folders that could be sites with several patients each."""
    scans = {
        folder: {
            identifier(names[0])
            for item in items
            if (names := item.source.place.relative_to(folder).parts)
            and (len(names) > 1 or item.source.kind != "image")
        }
        for folder, items in contents.items()
    }

    def mostly(pattern: re.Pattern[str], names: Sequence[str]) -> bool:
        return 2 * sum(bool(pattern.search(name)) for name in names) > len(names)

    outer = [identifier(folder.name) for folder in contents]
    inner = [name for names in scans.values() for name in names]
    header_ids = [{item.source.patient for item in items} for items in contents.values()]
    if mostly(_PERSON, outer) or all(len(ids) == 1 and None not in ids for ids in header_ids):
        return
    size = median(map(len, scans.values()))
    has_many_scans = size >= _MIN_SCANS_OF_SITE and not mostly(_SCAN, inner)
    if has_many_scans or mostly(SITE, outer) or (size > 1 and mostly(_PERSON, inner)):
        example = max(contents, key=lambda folder: len(scans[folder]))
        raise CovnetError(
            f"It is ambiguous whether {example} is one patient or a site with several patients. "
            "Pass --data.patient_folders=patient for the first, or site/patient for the second "
            "(site/number if each site numbers its patients anew)."
        )


def _check_not_numbered(contents: dict[Path, list[Item]]) -> None:
    """Refuse folder names that recur in several classes, which may each number their patients."""
    classes = defaultdict(set)
    for folder, items in contents.items():
        classes[identifier(folder.name)].add(items[0].label)
    sizes = Counter(label for labels in classes.values() for label in labels)
    shared = Counter(label for labels in classes.values() if len(labels) > 1 for label in labels)
    if any(count > 1 and 2 * count > sizes[label] for label, count in shared.items()):
        name = next(folder.name for folder in contents if len(classes[identifier(folder.name)]) > 1)
        raise CovnetError(
            f"Most patient folders, such as {name!r}, appear in more than one class, so it is "
            "ambiguous whether they are the same people. Pass --data.patient_folders=number if "
            "each class numbers its patients anew, patient if they are the same people, or "
            "site/patient if these folders are sites."
        )
