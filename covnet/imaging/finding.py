"""Finding every scan in a file or a tree, without reading pixels."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from covnet.imaging.formats import kind_of
from covnet.imaging.names import is_litter, natural_key
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.source import Found, Source


def find_scans(path: str | Path) -> Found:
    """Find the scans in a file or a tree, and account for every other file but litter.

    A picture or NIfTI file is one scan. A DICOM study gives one, its main axial series; a single
    DICOM file stands for the series that it belongs to. Bad input is listed, never raised.
    """
    path = Path(path)
    found = Found()
    # Counting the folders above as entered keeps a link from leading the search up and out.
    if dicom := _sort_out(_walk(path, found, set(Path(os.path.realpath(path)).parents)), found):
        from covnet.imaging.dicom import series

        if dicom == [path]:
            beside = _sort_out(_entries(path.parent), Found())
            series.add_series_of(path, beside, found)
        else:
            series.add_studies(dicom, found)
    found.sources.sort(key=lambda source: _path_key(source.path))
    for notes in (found.left_out, found.failed):
        notes.sort(key=lambda note: _path_key(note[0]))
    return found


def find_scan(path: Path) -> Source:
    """The one scan that a path stands for: a folder's own DICOM series, or else its only scan."""
    found = find_scans(path)
    for source in found.sources:
        if source.path == path:
            return source
    if found.failed:
        raise UnreadableError(*found.failed[0])
    if len(found.sources) == 1:
        return found.sources[0]
    if found.sources:
        raise UnreadableError(
            path,
            f"It holds {len(found.sources)} scans. Name one of them, such as "
            f"{found.sources[0].path}, or list them with `find_scans`.",
        )
    raise UnreadableError(path, "It holds no scan. Name a picture, a NIfTI file or a DICOM series.")


def _walk(path: Path, found: Found, seen: set[Path]) -> Iterator[Path]:
    """Yield the files under `path`, entering no folder twice."""
    try:
        if not path.is_dir():
            yield path
        elif (real := path.resolve()) in seen:
            found.left_out.append((path, "It leads to a folder that was already entered."))
        else:
            seen.add(real)
            for entry in _entries(path):
                yield from _walk(entry, found, seen)
    except OSError as error:
        found.failed.append((path, _denied(error)))


def _entries(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not is_litter(entry.name))
    return sorted(entries, key=lambda entry: natural_key(entry.name))


def _sort_out(files: Iterable[Path], found: Found) -> list[Path]:
    """Enter in `found` all but the DICOM files, and return those."""
    dicom = []
    for file in files:
        try:
            kind = kind_of(file)
        except UnreadableError as error:
            found.failed.append((file, error.reason))
        except OSError as error:
            found.failed.append((file, _denied(error)))
        else:
            if kind is None:
                found.left_out.append((file, "It is not a scan."))
            elif kind == "dicom":
                dicom.append(file)
            else:
                found.sources.append(Source(file, kind, (file,)))
    return dicom


def _denied(error: OSError) -> str:
    return f"{error.strerror}. Make it readable, or move it away."


def _path_key(path: Path) -> list[tuple[tuple[str | int, ...], str]]:
    return [natural_key(part) for part in path.parts]
