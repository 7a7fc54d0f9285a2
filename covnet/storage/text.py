"""Text files that people saved."""

from pathlib import Path

from covnet.errors import CovnetError


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 with a byte-order mark, or Windows-1252, with any kind of line end."""
    from bs4.dammit import UnicodeDammit

    try:
        content = path.read_bytes()
    except OSError as error:
        raise CovnetError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n")
