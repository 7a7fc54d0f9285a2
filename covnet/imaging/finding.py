"""Finding every scan in a file or a tree."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from covnet.imaging.formats import kind_of
from covnet.imaging.names import is_litter, natural_key
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.source import Found, Kind, Source

if TYPE_CHECKING:
    from covnet.imaging.dicom.headers import Parsed


def find_scans(path: str | Path, parsed: "Parsed | None" = None) -> Found:
    """Find the scans in a file or a tree, and account for every other file but litter.

    An image or a volume is one scan. A DICOM study gives one, its main axial series; a single
    DICOM file stands for the series that it belongs to. Bad input is listed, never raised.
    `parsed` keeps the DICOM headers, so that a later search need not read them again.
    """
    path, parsed, found = Path(path), {} if parsed is None else parsed, Found()
    # Counting the folders above as entered keeps a link from leading the search up and out.
    if dicom := _sort_out(_walk(path, found, set(Path(os.path.realpath(path)).parents)), found):
        from covnet.imaging.dicom import series

        if dicom == [path]:
            beside = _sort_out(_entries(path.parent), Found())
            series.add_series_of(path, beside, found, parsed)
        else:
            series.add_studies(dicom, found, parsed)
    found.sources.sort(key=lambda source: _path_key(source.path))
    for notes in (found.left_out, found.failed):
        notes.sort(key=lambda note: _path_key(note[0]))
    return found


def find_scan(path: Path, parsed: "Parsed") -> Source:
    """The one scan that a path stands for: a folder's own DICOM series, or else its only scan.

    The DICOM headers that were read on the way are left in `parsed`.
    """
    found = find_scans(path, parsed)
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
    raise UnreadableError(path, "It holds no scan. Name an image, a volume or a DICOM series.")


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
    dicom, no_scans, failed = [], [], []
    for file in files:
        try:
            kind = kind_of(file)
            if kind is None:
                no_scans.append(file)
            elif kind == "dicom":
                dicom.append(file)
            else:
                found.sources.append(Source(file, kind, _files(file, kind)))
        except UnreadableError as error:
            failed.append((file, error.reason))
        except OSError as error:
            failed.append((file, _denied(error)))
    # A header's data file can have any name, and can begin like any format.
    voxels = {file for source in found.sources for file in source.files[1:]}
    found.left_out += [(file, "It is not a scan.") for file in no_scans if file not in voxels]
    found.failed += [(file, reason) for file, reason in failed if file not in voxels]
    return [file for file in dicom if file not in voxels]


def _files(path: Path, kind: Kind) -> tuple[Path, ...]:
    """A file, and the data file that its header points to."""
    if kind not in ("metaimage", "nrrd"):
        return (path,)
    from covnet.imaging.volumes import metaimage, nrrd

    voxels = (metaimage if kind == "metaimage" else nrrd).data_file(path)
    return (path,) if voxels == path else (path, voxels)


def _denied(error: OSError) -> str:
    return f"{error.strerror}. Make it readable, or move it away."


def _path_key(path: Path) -> list[tuple[tuple[str | int, ...], str]]:
    return [natural_key(part) for part in path.parts]
