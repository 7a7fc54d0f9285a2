"""MosMedData (Morozov et al. 2020): 1,110 chest CT volumes, graded CT-0 to CT-4."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from covnet.data.items import Finder, Item, unwrap
from covnet.data.module import SliceData
from covnet.data.tables.sheets import read_sheet
from covnet.errors import CovnetError

_REGISTRY = "dataset_registry.xlsx"
# CT-4 has two studies, too few for a class of its own.
_GRADES = {"CT-0": "CT-0", "CT-1": "CT-1", "CT-2": "CT-2", "CT-3": "CT-3-4", "CT-4": "CT-3-4"}


@dataclass(eq=False)
class MosMed(SliceData):
    """One study per patient.

    Args:
        binary: Tell `non-covid` (CT-0) from `covid` (every other grade), in place of four grades.
    """

    binary: bool = False

    title = "MosMed"
    folder = "mosmed"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.order is None and not self.binary:
            self.order = list(dict.fromkeys(_GRADES.values()))

    def fetch(self, root: Path) -> None:
        """Say where to get the data, which its authors hand out on request."""
        raise CovnetError(
            f"MosMed is not in {root}. Get it from https://mosmed.ai/datasets/covid19_1110, and "
            f"put {_REGISTRY} and studies/CT-0 to studies/CT-4 there, or set --data.root."
        )

    def list_items(self, root: Path, find: Finder) -> Iterator[Item]:
        """List the registry's studies."""
        base = unwrap(root, _REGISTRY)
        if base is None or not (base / "studies").is_dir():
            return self.fetch(root)
        columns = {name: [name] for name in ("study_id", "category", "study_file")}
        sources = {source.path: source for source in find(base / "studies")}
        for row, study in read_sheet(base / _REGISTRY, columns).iterrows():
            path, grade = base / study["study_file"].lstrip("/"), study["category"]
            if grade not in _GRADES:
                raise CovnetError(f"{base / _REGISTRY}, row {row}: {grade!r} is not CT-0 to CT-4.")
            # Some copies hold the volumes unpacked.
            source = sources.pop(path, None) or sources.pop(path.with_suffix(""), None)
            if source is None:
                find.faults.append(f"{path}: in row {row} of the registry, but missing")
                continue
            diagnosis = "non-covid" if grade == "CT-0" else "covid"
            label = diagnosis if self.binary else _GRADES[grade]
            yield Item(source, label, study["study_id"], screened=False)
        find.faults += [f"{path}: not in the registry" for path in sources]
        return None
