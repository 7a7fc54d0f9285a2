"""`covnet adapt`."""

from pathlib import Path

from covnet.adaptation.adjusting import adjust
from covnet.adaptation.answers import Answers
from covnet.adaptation.folds import before_and_after
from covnet.adaptation.targets import Target
from covnet.columns import MIN_PATIENTS
from covnet.commands.adapted_folder import write_adapted
from covnet.commands.other_data import OtherData, names_data
from covnet.config.merging import Config, Overrides, Source, layers, leaves
from covnet.data.cohort import Cohort
from covnet.data.splits import without_own_test_set
from covnet.errors import CovnetError
from covnet.evaluation.results import read_appendix, read_metrics
from covnet.inference.adaptations import Adaptation, Earlier
from covnet.inference.checkpoints import load
from covnet.inference.familiarity import Familiar
from covnet.inference.predictor import Predictor
from covnet.models.weights import weights_hash
from covnet.process import ranks
from covnet.storage.ownership import run_of
from covnet.storage.run_folder import RunFolder
from covnet.training.preparation import familiar_range

_SECTIONS = ("data.", "report.")
_OF_THE_TRAINER = ("accelerator", "devices", "num_nodes", "precision", "strategy")
# The model keeps its own rules for slices, and the local patients are always split into folds.
_WITHOUT_EFFECT = (
    *("protocol", "fold", "group", "published", "positive", "order", "views"),
    *("canvas", "open_lungs", "slice_step", "reading.window"),
)
_HASH_LENGTH = 12


def adapt(
    run: str | Path,
    *configs: Source,
    overrides: Overrides = (),
    out: str | Path | None = None,
    sensitivity: float | None = None,
    specificity: float | None = None,
) -> Path:
    """Adapt a classifier to a hospital, with at least five labelled patients of each class.

    The model changes only as far as folds of these patients show a reason, and its probabilities
    become risks at their prevalence. It needs none of the data that the model was trained on.

    Args:
        run: A run, a cross-validation, a checkpoint, or a model that was adapted before.
        *configs: Overlays, of which one names the local data. Classes are matched by name.
            Patients whom the model has seen, and the data's own test set, are left out.
        overrides: `data`, `trainer` and `report` settings by dotted key.
        out: A new folder for the model and its report. By default one under `runs/adapted/`.
        sensitivity: Set the threshold so that this share of new positive patients is found.
        specificity: Set it so that this share of new negative patients is cleared.

    Returns:
        The folder, which `predict`, `evaluate`, `export` and `adapt` take as a run.

    Example:
        >>> import covnet
        >>> local = {"data.root": "local_scans"}
        >>> run = covnet.adapt("RUN", "data/folder.yaml", overrides=local)  # doctest: +SKIP
        >>> scans = covnet.predict(run, "scan.nii.gz").scans  # doctest: +SKIP
    """
    target, overridden = Target(sensitivity, specificity), layers([], overrides)
    changes = [*layers(configs), *overridden]
    _check_settings(changes, overridden)
    folder = RunFolder(Path(out).expanduser()) if out else RunFolder.new(Path("runs", "adapted"))
    folder.require_empty()
    if not isinstance(model := load(run), Predictor):
        raise CovnetError(f"{run} is a U-Net, and only classifiers are adapted.")
    data = OtherData.read(model, run_of(Path(run).expanduser()), changes)
    cohort = data.cohort.select(without_own_test_set(data.cohort.table)).with_parts(None)
    patients = ranks.on_first(lambda: _counted_patients(cohort, data, target))
    with folder.locked():
        ranks.on_first(folder.require_empty)
        answers = Answers.of(model, cohort, data.settings.data.batch_size, data.runtime)

        def fit_and_write() -> None:
            splitter, reporting = data.settings.data.splitter, data.settings.reporting
            before, after = before_and_after(
                answers, cohort, target, splitter, data.runtime, audit=reporting.audit
            )
            adjustment = adjust(answers, target, splitter.seed)
            asked = {} if target.share is None else {target.name: target.share}
            record = adjustment.change, cohort.title, patients, _earlier(model, data), asked
            adjustment.apply(model, Adaptation(*record, adjustment.reached))
            if model.familiar is not None:
                local = familiar_range(cohort, range(len(cohort)))
                model.familiar = Familiar.of_all([model.familiar, local])
            write_adapted(folder, model, data, before, after, cohort)

        ranks.on_first_patiently(fit_and_write)
    return folder.path


def _check_settings(changes: list[Config], overridden: list[Config]) -> None:
    if not names_data(changes):
        raise CovnetError(
            "Name the local patients, such as with --config data/folder.yaml --data.root=FOLDER."
        )
    allowed = (*_SECTIONS, *(f"trainer.{name}" for name in _OF_THE_TRAINER))
    idle = tuple(f"data.{name}." for name in _WITHOUT_EFFECT)
    for key in (key for layer in overridden for key, _ in leaves(layer)):
        if not key.startswith(allowed) or f"{key}.".startswith(idle):
            raise CovnetError(f"{key} would have no effect on an adaptation. Omit that setting.")


def _counted_patients(cohort: Cohort, data: OtherData, target: Target) -> dict[str, int]:
    """Return the number of patients of each class, or refuse them as too few."""
    counts = cohort.table.groupby("label")["patient"].nunique()
    patients = {name: int(counts.get(name, 0)) for name in cohort.classes}
    if min(patients.values()) < (needed := max(MIN_PATIENTS, data.settings.data.folds)):
        left_out = {
            "that the model has seen": data.seen["patient"].nunique(),
            "of the data's own test set": data.cohort.table["patient"].nunique()
            - cohort.table["patient"].nunique(),
        }
        causes = [f"{count:,} patient(s) {who}" for who, count in left_out.items() if count]
        causes += [f"{len(data.refused):,} file(s) that get no answer"] * bool(data.refused)
        raise CovnetError(
            f"Too few patients to adapt the model: it needs {needed} of each class, and there are "
            f"{', '.join(f'{name}: {count}' for name, count in patients.items())}."
            + f" This leaves out {' and '.join(causes)}." * bool(causes)
            + " Patients were inferred, so give their ids if you have them."
            * (cohort.patients == "inferred")
            + " Ten of each class are recommended."
        )
    target.check(patients)
    return patients


def _earlier(model: Predictor, data: OtherData) -> Earlier:
    """Describe the model that is about to be adapted, as far as it and its run can tell."""
    dataset, flags = model.adaptations[-1].dataset if model.adaptations else None, []
    if data.run is not None and (results := data.run.results).metrics.exists():
        dataset = read_metrics(results.path)["dataset"]
        flags = [
            found["check"] for found in read_appendix(results.path).findings if found["flagged"]
        ]
    seen = sum(int(known.rows["patient"].nunique()) for known in data.exposure.sets)
    return Earlier(
        weights=weights_hash(model)[:_HASH_LENGTH],
        dataset=dataset,
        patients=seen if data.exposure.is_complete else None,
        flags=flags,
    )
