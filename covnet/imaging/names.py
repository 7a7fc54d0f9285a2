"""What file names say: their order, and whether a person put the file there."""

import re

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
