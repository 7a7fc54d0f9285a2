"""`covnet audit`."""

from pathlib import Path

from covnet.data.module import SliceData
from covnet.data.splits import part_sizes
from covnet.errors import CovnetError
from covnet.evaluation.audit import Audit, audit_data
from covnet.evaluation.report.page import audit_page
from covnet.storage.atomic import write_text
from covnet.storage.tables import write_csv
from covnet.training.run_folder import RunFolder
from covnet.workflows.settings import Overrides, Settings, Source


def audit(*configs: Source, overrides: Overrides = (), out: str | Path | None = None) -> Audit:
    """Look for what could flatter a model in a dataset, and in the split that training would use.

    Args:
        *configs: Overlays that name the data, or whole recipes.
        overrides: Settings by dotted key, which win over all configs.
        out: A new folder for `report.html` and `duplicates.csv`.
    """
    folder = None if out is None else Path(out).expanduser()
    if folder is not None:
        RunFolder(folder).require_empty()
    data = Settings(configs, overrides).datamodule
    data.find()
    data.classes = sorted({item.label for item in data.items})  # none needs to be the positive one
    data.read()
    split = _split(data)
    if data.open_lungs != "all":
        data.manifest = data.manifest[data.manifest["open"]].reset_index(drop=True)
    if data.manifest.empty:
        raise CovnetError("No slice shows open lungs. To audit all, pass --data.open_lungs=all.")
    found = audit_data(data)
    if isinstance(split, CovnetError):
        text = f"Not defined. {split}"
        found.findings.insert(0, {"check": "Split", "text": text, "flagged": True, "examples": []})
    if folder is not None:
        write_csv(folder / "duplicates.csv", found.duplicates)
        write_text(folder / "report.html", audit_page(data.title, _facts(data), found.findings))
    return found


def _split(data: SliceData) -> CovnetError | None:
    """Split the data even if patients leak, or return why it cannot be split."""
    try:
        data.manifest["part"] = data.draw_parts()
    except CovnetError as error:
        data.manifest["part"] = None
        return error
    return None


def _facts(data: SliceData) -> dict[str, str]:
    manifest = data.manifest
    sizes = {str(label): [len(p), p.nunique()] for label, p in manifest.groupby("label")["patient"]}
    groups = {"Classes": sizes}
    if manifest["part"].notna().all():
        groups["Parts"] = part_sizes(manifest)
    counted = {
        title: "; ".join(
            f"{name}: {n:,} slices of {p:,} patients" for name, (n, p) in group.items()
        )
        for title, group in groups.items()
    }
    return {**counted, "Protocol": data.protocol, "Patients": data.patients}
