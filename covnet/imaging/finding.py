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
    from covnet.imaging.dicom.series import SeriesByFile


def find_scans(path: str | Path) -> Found:
    """Find the scans in a file or a tree, and account for every other file but litter.

    An image or a volume is one scan. A DICOM study gives one, its main axial series; a single
    DICOM file stands for the series that it belongs to. Bad input is listed, never raised.
    """
    return Search()(Path(path))


class Search:
    """Does `find_scans` for many paths, and repeats no work for those that share files.

    Paths that stand for the same thing, such as the files of one series, give the same object.

    Attributes:
        parsed: The DICOM headers that have been read.
    """

    def __init__(self) -> None:
        self.parsed: Parsed = {}
        self._found: dict[Path, Found] = {}
        self._folders: dict[Path, SeriesByFile] = {}

    def __call__(self, path: Path) -> Found:
        """Return what `find_scans` does."""
        if path not in self._found:
            self._found[path] = self._search(path)
        return self._found[path]

    def _search(self, path: Path) -> Found:
        if path.name.upper() == "DICOMDIR" and path.is_file():  # the index of a whole disc
            return self(path.parent)
        found = Found()
        # Counting the folders above as entered keeps a link from leading the search up and out.
        above = set(Path(os.path.realpath(path)).parents)
        if dicom := _sort_out(_walk(path, found, above), found):
            from covnet.imaging.dicom import series

            if dicom != [path]:
                series.add_studies(dicom, found, self.parsed)
            elif series.is_image(path, found, self.parsed):
                return self._series_of(path)
        found.sort()
        return found

    def _series_of(self, file: Path) -> Found:
        from covnet.imaging.dicom.series import SeriesByFile

        folder = self._folders.get(file.parent)
        # A file that was asked for counts even if its name is that of litter.
        if folder is None or file not in folder:
            others = (entry for entry in _entries(file.parent) if entry.suffix.lower() != ".zip")
            beside = dict.fromkeys([*_sort_out(others, Found()), file])
            folder = self._folders[file.parent] = SeriesByFile(list(beside), self.parsed)
        return folder.of(file)


def find_scan(path: Path, search: Search) -> Source:
    """The one scan that a path stands for: a folder's own DICOM series, or else its only scan."""
    found = search(path)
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


def archived_scan(folder: Path) -> Source:
    """The one scan of an unpacked archive. Images beside a volume are a viewer's, on a disc."""
    sources = (search := Search())(folder).sources
    scans = [source for source in sources if source.kind != "image"] or sources
    if len(scans) > 1:
        names = " and ".join(str(source.path.relative_to(folder)) for source in scans[:2])
        reason = f"It is an archive of {len(scans):,} scans, such as {names}."
        raise UnreadableError(folder, f"{reason} Unpack it, or move it away.")
    return scans[0] if scans and not search(folder).failed else find_scan(folder, search)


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
                found.sources.append(_source(file, kind))
        except UnreadableError as error:
            failed.append((file, error.reason))
        except OSError as error:
            failed.append((file, _denied(error)))
    # A header's data file can have any name, and can begin like any format.
    voxels = {file for source in found.sources for file in source.files[1:]}
    found.left_out += [(file, "It is not a scan.") for file in no_scans if file not in voxels]
    found.failed += [(file, reason) for file, reason in failed if file not in voxels]
    return [file for file in dicom if file not in voxels]


def _source(path: Path, kind: Kind) -> Source:
    """A file, with the data file that its header points to, or the patient of its archive."""
    if kind == "zip":
        from covnet.imaging.archives import unpacked

        with unpacked(path) as folder:
            return Source(path, kind, (path,), archived_scan(folder).patient)
    if kind not in ("metaimage", "nrrd"):
        return Source(path, kind, (path,))
    from covnet.imaging.volumes import metaimage, nrrd

    voxels = (metaimage if kind == "metaimage" else nrrd).data_file(path)
    return Source(path, kind, (path,) if voxels == path else (path, voxels))


def _denied(error: OSError) -> str:
    return f"{error.strerror}. Make it readable, or move it away."
