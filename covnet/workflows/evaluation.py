"""`covnet evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from covnet import ranks
from covnet.errors import CovnetError
from covnet.evaluation.results import Results, read_appendix
from covnet.models.branch import Extractors
from covnet.storage.tables import read_csv
from covnet.training.checkpoint import names_code
from covnet.training.hardware import Runtime, start
from covnet.training.run_folder import RunFolder
from covnet.training.trained import Masker, Predictor
from covnet.workflows.configs import Config, read_config
from covnet.workflows.loading import load
from covnet.workflows.open_lungs import keep_open_slices
from covnet.workflows.scoring import score
from covnet.workflows.settings import Overrides, Settings, Source, override_keys

_WHERE_AND_HOW = ("data.root", "data.labels", "data.batch_size", "data.num_workers")


def evaluate(
    run: str | Path,
    *configs: Source,
    overrides: Overrides = (),
    out: str | Path | None = None,
    extractors: Extractors = {},
) -> dict[str, Any]:
    """Score a run on its own test part or, given a data overlay, on every slice of other data.

    Args:
        run: A run, one of its checkpoints, or a cross-validation.
        *configs: Overlays that name the other data. Classes are matched by name, and slices that
            the model was trained on are left out.
        overrides: `data`, `trainer` and `report` settings by dotted key.
        out: A new folder for the tables and the report. The run itself is never written to.
        extractors: Your own extractor classes, by the name that a branch gives.

    Returns:
        The contents of `metrics.json`.
    """
    keys = override_keys(overrides)
    is_other = bool(configs) or "data.name" in keys
    allowed = ("trainer.", "report.", *(["data."] if is_other else _WHERE_AND_HOW))
    if fixed := [key for key in keys if not key.startswith(allowed)]:
        raise CovnetError(
            f"A trained run's {', '.join(fixed)} cannot change. To score it on other data, add an "
            "overlay such as --config data/folder.yaml."
        )
    path = Path(run).expanduser()
    folder = RunFolder.existing(path.parent if path.is_file() else path)
    stored = _data_settings(folder)
    if is_other:
        stored["data"] = {"batch_size": stored["data"].get("batch_size", 32)}
    settings = Settings([stored, *configs], overrides)
    runtime = start(settings.trainer_options)
    target = None if out is None else RunFolder(Path(out).expanduser())
    if target is not None:
        ranks.on_first(target.require_empty)

    def scored(source: Path, run: RunFolder, own: Settings) -> Results:
        model = load(source, extractors)
        results = (_on_other_data if is_other else _on_test_part)(model, run, own, runtime)
        if target is None:
            return results
        # Of the run's own data only the test part is read, so its stored audit has to serve.
        reporting = own.reporting if is_other else replace(own.reporting, audit=False)
        return reporting.completed(results, model, own.datamodule)

    if folder.folds and not is_other:
        results = Results.pooled(
            [scored(f.path, f, Settings([_data_settings(f)], overrides)) for f in folder.folds]
        )
    else:
        results = scored(path, folder, settings)
    if target is not None:
        ranks.on_first(lambda: results.write(target.path))
    return results.metrics


def _data_settings(run: RunFolder) -> Config:
    """Return what scoring needs of a run's settings. The rest may name code, and is not parsed."""
    config = read_config(run.config)
    precision = (config.get("trainer") or {}).get("precision")
    kept = {key: config.get(key) or {} for key in ("data", "report")}
    kept["trainer"] = {"precision": precision}
    if names_code(kept):
        raise CovnetError(f"{run.config} names Python classes in its data settings. Restore it.")
    return kept


def _find(model: Predictor | Masker, settings: Settings) -> None:
    settings.datamodule.canvas = model.canvas
    settings.datamodule.find()


def _on_test_part(
    model: Predictor | Masker, run: RunFolder, settings: Settings, runtime: Runtime
) -> Results:
    data, split = settings.datamodule, read_csv(run.split)
    _find(model, settings)
    patients = data.patients
    test = split[split["part"] == "test"].reset_index(drop=True)
    data.keep(test["path"])
    if isinstance(model, Predictor):
        data.adopt_classes(model.classes)
    data.read(masks=isinstance(model, Masker), split=test)
    results = score(model, data, data.rows("test"), runtime)
    about = results.about | {"patients": patients}
    return replace(results, about=about, appendix=replace(read_appendix(run.path), mistakes=[]))


def _on_other_data(
    model: Predictor | Masker, folder: RunFolder, settings: Settings, runtime: Runtime
) -> Results:
    data = settings.datamodule
    _find(model, settings)
    if isinstance(model, Predictor):
        data.adopt_classes(model.classes)
    data.read(masks=isinstance(model, Masker))
    if isinstance(model, Predictor):
        keep_open_slices(model, data)
    splits = [read_csv(run.split) for run in folder.folds or [folder]]
    trained_on = {mark for s in splits for mark in s["fingerprint"][s["part"] != "test"]}
    seen = data.manifest["fingerprint"].isin(trained_on)
    if seen.all():
        ranks.fail("The model was trained on all of this data. Omit --config for its test part.")
    results = score(model, data, list(data.manifest.index[~seen]), runtime)
    data.manifest["part"] = None  # the data's own split plays no role here
    patients = data.manifest["patient"]
    about = {
        "protocol": "external",
        "fold": None,
        "left_out": int(seen.sum()),
        "known_patients": len(set(patients[seen]) & set(patients[~seen])),
    }
    return replace(results, about=results.about | about)
