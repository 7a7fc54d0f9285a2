"""Finding every scan in a file or a tree, whether it lies in a folder, a zip or a disc."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from covnet.imaging import archives
from covnet.imaging.formats import is_disc_index, kind_of
from covnet.imaging.names import is_litter, natural_key
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.source import Found, Kind, Source

if TYPE_CHECKING:
    from covnet.imaging.dicom.headers import Parsed
    from covnet.imaging.dicom.series import SeriesByFile


def find_scans(path: str | Path) -> Found:
    """Find the scans in a file or a tree, and list every other file except hidden ones.

    An image or a volume is one scan. A DICOM study gives one, its main axial series; a single
    DICOM file stands for the series that it belongs to. Bad input is listed, never raised.
    """
    return Search()(Path(path))


class Search:
    """Does `find_scans` for many paths, and repeats no work for those that share files.

    Paths that stand for the same thing, such as the files of one series, give the same object.

    Args:
        in_archive: Whether the paths were unpacked from an archive, so that none is opened.

    Attributes:
        parsed: The DICOM headers that have been read.
    """

    def __init__(self, *, in_archive: bool = False) -> None:
        self.parsed: Parsed = {}
        self._in_archive = in_archive
        self._results: dict[Path, Found] = {}
        self._folders: dict[Path, SeriesByFile] = {}
        self._archived: dict[Path, Source] = {}

    def __call__(self, path: Path) -> Found:
        """Return what `find_scans` does."""
        if path not in self._results:
            self._results[path] = self._search(path)
        return self._results[path]

    def _search(self, path: Path) -> Found:
        if is_disc_index(path):
            return self(path.parent)
        result = Found()
        # The folders above count as entered, so that a link cannot lead the search out of the tree.
        entered = set(Path(os.path.realpath(path)).parents)
        identities = []
        if dicom_files := self._sort_out(_walk(path, result, entered), result):
            from covnet.imaging.dicom import series

            if dicom_files != [path]:
                identities = series.add_studies(dicom_files, result, self.parsed)
            elif series.is_image(path, result, self.parsed):
                return self._series_of(path)
        result.finish(identities)
        return result

    def _series_of(self, file: Path) -> Found:
        from covnet.imaging.dicom.series import SeriesByFile

        folder = self._folders.get(file.parent)
        # A file that was asked for counts even if it is hidden.
        if folder is None or file not in folder:
            others = (entry for entry in _entries(file.parent) if entry.suffix.lower() != ".zip")
            beside = dict.fromkeys([*self._sort_out(others, Found()), file])
            folder = self._folders[file.parent] = SeriesByFile(list(beside), self.parsed)
        return folder.of(file)

    def _sort_out(self, files: Iterable[Path], result: Found) -> list[Path]:
        """Enter all but the DICOM files in `result`, and return the DICOM files."""
        dicom_files, no_scans, failed = [], [], []
        for file in files:
            try:
                kind = kind_of(file)
                if kind is None:
                    no_scans.append(file)
                elif kind == "dicom":
                    dicom_files.append(file)
                elif kind == "zip":
                    result.sources.append(self._scan_in_archive(file))
                else:
                    result.sources.append(_with_data_file(file, kind))
            except UnreadableError as error:
                failed.append((file, error.reason))
            except OSError as error:
                failed.append((file, _denied(error)))
        # The data file of a header can have any name, and can begin like any format.
        data_files = {file for source in result.sources for file in source.files[1:]}
        result.left_out += [
            (file, "It is not a scan.") for file in no_scans if file not in data_files
        ]
        result.failed += [(file, reason) for file, reason in failed if file not in data_files]
        return [file for file in dicom_files if file not in data_files]

    def _scan_in_archive(self, path: Path) -> Source:
        """Return the one scan of a zip archive, as the search of its files describes it."""
        if self._in_archive:
            raise UnreadableError(path, f"It is an archive of archives. {archives.UNPACK}")
        if path not in self._archived:
            with archives.unpacked(path) as (folder, names):
                scan = _only_scan(folder)
            members = tuple(names[file] for file in scan.files)
            self._archived[path] = replace(scan, path=path, files=(path,), members=members)
        return self._archived[path]


def find_scan(path: Path, search: Search) -> Source:
    """The one scan that a path stands for: a folder's own DICOM series, or else its only scan."""
    result = search(path)
    for source in result.sources:
        if source.path == path:
            return source
    if result.failed:
        raise UnreadableError(*result.failed[0])
    if len(result.sources) == 1:
        return result.sources[0]
    if result.sources:
        raise UnreadableError(
            path,
            f"It holds {len(result.sources)} scans. Name one of them, such as "
            f"{result.sources[0].path}, or list them with `find_scans`.",
        )
    raise UnreadableError(path, "It holds no scan. Name an image, a volume or a DICOM series.")


def _only_scan(folder: Path) -> Source:
    """The one scan of an unpacked archive. Images beside a volume are taken for previews."""
    search = Search(in_archive=True)
    result = search(folder)
    scans = [source for source in result.sources if source.kind != "image"] or result.sources
    if len(scans) > 1:
        names = " and ".join(str(source.path.relative_to(folder)) for source in scans[:2])
        reason = f"It is an archive of {len(scans):,} scans, such as {names}."
        raise UnreadableError(folder, f"{reason} {archives.UNPACK}")
    return scans[0] if scans and not result.failed else find_scan(folder, search)


def _walk(path: Path, result: Found, entered: set[Path]) -> Iterator[Path]:
    """Yield the files under `path`, entering no folder twice."""
    try:
        if not path.is_dir():
            yield path
        elif (real := path.resolve()) in entered:
            result.left_out.append((path, "It leads to a folder that was already entered."))
        else:
            entered.add(real)
            entries = _entries(path)
            index = next(filter(is_disc_index, entries), None)
            others = (entry for entry in entries if entry != index)
            files = (file for entry in others for file in _walk(entry, result, entered))
            yield from _on_disc(index, list(files), result) if index else files
    except UnreadableError as error:
        result.failed.append((error.path, error.reason))
    except OSError as error:
        result.failed.append((path, _denied(error)))


def _on_disc(index: Path, files: list[Path], result: Found) -> list[Path]:
    """Return the files that belong to a disc, and enter the others in `result`."""
    from covnet.imaging.dicom.disc import files_of_disc

    if not (listed := set(files_of_disc(index, files))):
        result.left_out.append((index, "It is the index of a disc whose files are not here."))
        return files
    unlisted = "It lies on a disc, and the disc's DICOMDIR does not list it."
    result.left_out += [(file, unlisted) for file in files if file not in listed]
    return [file for file in files if file in listed]


def _entries(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not is_litter(entry.name))
    return sorted(entries, key=lambda entry: natural_key(entry.name))


def _with_data_file(path: Path, kind: Kind) -> Source:
    """Return the scan of a file, with the data file that its header may point to."""
    if kind not in ("metaimage", "nrrd"):
        return Source(path, kind, (path,))
    from covnet.imaging.volumes import metaimage, nrrd

    data_file = (metaimage if kind == "metaimage" else nrrd).data_file(path)
    return Source(path, kind, (path,) if data_file == path else (path, data_file))


def _denied(error: OSError) -> str:
    return f"{error.strerror}. Make it readable, or move it away."
