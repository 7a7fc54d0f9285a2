"""File names: their order, which belong to hidden or system files, and names for outputs."""

import re
from itertools import count
from pathlib import Path

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "$recycle.bin", "@eadir", "icon\r"}


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left behind by an operating system.

    Example:
        >>> is_litter("._slice.png"), is_litter("slice.png")
        (True, False)
    """
    return name.startswith(".") or name.lower() in _LITTER or name.endswith(":Zone.Identifier")


def natural_key(text: str) -> tuple[tuple[str | int, ...], str]:
    """A sort key that orders numbers by value and letters regardless of case.

    Example:
        >>> sorted(["Covid (10)", "Covid (2)"], key=natural_key)
        ['Covid (2)', 'Covid (10)']
    """
    parts = re.split(r"(\d+)", text.casefold())
    return tuple(int(part) if index % 2 else part for index, part in enumerate(parts)), text


def free_name(path: Path, taken: set[str]) -> str:
    """Return the input's name, numbered if an earlier input had it too."""
    stem = path.resolve().name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    name = next(name for name in names if name.casefold() not in taken)
    taken.add(name.casefold())
    return name


def path_key(path: Path) -> list[tuple[tuple[str | int, ...], str]]:
    """A key that puts paths in natural order, folder by folder."""
    return [natural_key(part) for part in path.parts]
