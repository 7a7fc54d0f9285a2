"""`covnet audit`."""

from contextlib import suppress
from pathlib import Path

from covnet.config.merging import Overrides, Source
from covnet.config.settings import Settings
from covnet.data.cohort import Cohort
from covnet.data.labelling import class_sizes
from covnet.data.module import SliceData
from covnet.data.splits import part_sizes
from covnet.errors import CovnetError
from covnet.evaluation.audit import Audit, audit_cohort
from covnet.evaluation.report.page import audit_page, write_cases
from covnet.storage.atomic import write_text
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import write_csv


def audit(*configs: Source, overrides: Overrides = (), out: str | Path | None = None) -> Audit:
    """Look for what could bias a model's results, in a dataset and the split that training uses.

    Args:
        *configs: Overlays that name the data, or whole recipes.
        overrides: Settings by dotted key, which win over all configs.
        out: A new folder for `report.html`, `cases.html` and `duplicates.csv`.
    """
    folder = None if out is None else Path(out).expanduser()
    if folder is not None:
        RunFolder(folder).require_empty()
    settings = Settings(configs, overrides)
    data, refusal = settings.data, None
    cohort = data.read(data.needs(data.label_names))  # no class needs to be the positive one
    try:  # A split that shares patients is not refused here, since the audit reports on that.
        cohort = cohort.with_parts(data.splitter.parts(cohort))
    except CovnetError as error:
        cohort, refusal = cohort.with_parts(None), f"Not defined. {error}"
    if data.open_lungs != "all":
        cohort = cohort.select(cohort.table["open"])
    outcome = audit_cohort(cohort, images=settings.reporting.errors)
    if refusal is not None:
        outcome.findings.insert(
            0, {"check": "Split", "text": refusal, "flagged": True, "examples": []}
        )
    if folder is not None:
        write_csv(folder / "duplicates.csv", outcome.duplicates)
        facts = _facts(cohort, data) | {"Protocol": data.protocol, "Patients": cohort.patients}
        write_text(folder / "report.html", audit_page(cohort.title, facts, outcome.findings))
        write_cases(folder, cohort.title, outcome.findings, outcome.images, [])
    return outcome


def _facts(cohort: Cohort, data: SliceData) -> dict[str, str]:
    table, people = cohort.table, f"{cohort.patients} patients"
    classes = data.label_names
    with suppress(CovnetError):  # no class needs to be the positive one
        classes = data.classes
    sizes = class_sizes(table, classes, ordered=data.order is not None)
    facts = {
        "Classes": "; ".join(
            f"{name}: {', '.join(f'{n:,} {unit}' for unit, n in counts.items())}"
            for name, counts in sizes.iterrows()
        )
    }
    if table["part"].notna().all():
        facts["Split"] = "; ".join(
            f"{name}: {n:,} slices of {p:,} {people}" for name, (n, p) in part_sizes(table).items()
        )
    return facts
