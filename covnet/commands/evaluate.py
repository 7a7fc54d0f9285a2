"""`covnet evaluate`."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from covnet.commands.origin import origin_of
from covnet.commands.other_data import OtherData, names_data, scoring_settings, write_refused
from covnet.config.merging import Config, Overrides, Source, layers, leaves
from covnet.config.settings import Settings
from covnet.config.stored import places_data
from covnet.data.cohort import Cohort
from covnet.data.exclusions import Exclusion
from covnet.data.splits import HELD_OUT
from covnet.errors import CovnetError
from covnet.evaluation.ablation import Ablation
from covnet.evaluation.flow import FlowCounter, Step
from covnet.evaluation.report.ablation import write_ablation
from covnet.evaluation.results import Results, read_appendix, read_metrics
from covnet.evaluation.scoring import limited, score
from covnet.inference.checkpoints import load
from covnet.inference.predictor import Model, Predictor, needs_of
from covnet.models.clinical import Clinical
from covnet.process import ranks
from covnet.runs.digests import check_table
from covnet.runs.sources import Sources
from covnet.runs.variants import Plan
from covnet.storage.ownership import run_of
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv
from covnet.training.launch import start

log = logging.getLogger(__name__)

_HOW_TO_READ = ("data.batch_size", "data.num_workers")


def evaluate(
    run: str | Path,
    *configs: Source,
    overrides: Overrides = (),
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Score a run on its own test set or, given a data overlay, on the new patients of other data.

    Args:
        run: A run, a checkpoint, a cross-validation, an ablation or `builtin`. An ablation's own
            test set is the one that it held out, if the data has one.
        *configs: Overlays. If one names a dataset, the model is scored on that. Classes are
            matched by name, and patients that the model was trained on are left out.
        overrides: `data`, `trainer` and `report` settings by dotted key.
        out: A new folder for the tables and the report. The run itself is never written to.

    Returns:
        The contents of `metrics.json`. For an ablation, the rows of its `table` and a `summary`.
    """
    given, overridden = layers(configs), layers([], overrides)
    changes = [*given, *overridden]
    is_other = names_data(changes)
    # A whole recipe may serve to name the other data.
    keys = [key for layer in (overridden if is_other else changes) for key, _ in leaves(layer)]
    allowed = ("trainer", "report", *(["data."] if is_other else _HOW_TO_READ))
    if fixed := [key for key in keys if not (key.startswith(allowed) or places_data(key))]:
        raise CovnetError(
            f"A trained run's {', '.join(fixed)} cannot change. To score it on other data, add an "
            "overlay such as --config data/folder.yaml."
        )
    target = None if out is None else RunFolder(Path(out).expanduser())
    if target is not None:
        target.require_empty()
    request = _Request(changes, is_other, report=target is not None)
    if (ablation := RunFolder(Path(run).expanduser())).plan.is_file():
        return _of_ablation(ablation, request, target)
    results, refused = _of_model(run, request)
    if target is not None:
        ranks.on_first(lambda: write_refused(target.path, refused))
        ranks.on_first(lambda: results.write(target.path))
    return results.metrics


@dataclass(frozen=True)
class _Request:
    """What the user asked for.

    Attributes:
        changes: The overlays and overrides.
        is_other: Whether they name other data than the run's own.
        report: Whether a report will be written.
    """

    changes: list[Config]
    is_other: bool
    report: bool


def _of_model(
    run: str | Path, request: _Request, encoders: Sequence[Clinical] = ()
) -> tuple[Results, list[Exclusion]]:
    """Score one model, and return the scans of other data to which it gives no answer too."""
    folder, refused = run_of(Path(run).expanduser()), list[Exclusion]()
    if request.is_other:
        results, refused = _on_other_data(load(run), folder, request, encoders)
    elif folder is None or folder.is_adapted:
        RunFolder.checkpoint_of(run)
        cause = "is not in a run's folder" if folder is None else "is an adapted model"
        raise CovnetError(
            f"{run} {cause}, so it has no test set. Name the data to score it on, such as "
            "--config data/folder.yaml --data.root=FOLDER."
        )
    elif folds := folder.folds:
        results = Results.joined([_on_test_set(load(fold.path), fold, request) for fold in folds])
    else:
        results = _on_test_set(load(run), folder, request)
    return results if folder is None else _with_origin(results, folder), refused


def _with_origin(results: Results, run: RunFolder) -> Results:
    return replace(results, about=results.about | {"origin": origin_of(run)})


def _of_ablation(folder: RunFolder, request: _Request, target: RunFolder | None) -> dict[str, Any]:
    """Score each variant in each repeat, and compare them as the ablation did."""
    plan = Plan.read(folder)
    runs = plan.runs_in(folder)
    every_run = [run for repeats in runs.values() for run in repeats]
    if not all(run.results.metrics.exists() for run in every_run):
        raise CovnetError(f"{folder.path} has not finished. Continue with --resume {folder.path}.")
    request = replace(request, changes=[*request.changes, {"report.errors": 0}], report=True)
    # Each variant gets the clinical encoders of all variants, so that all exclude the same scans.
    models = (load(repeats[0].path) for repeats in runs.values() if request.is_other)
    encoders = [e for model in models if isinstance(model, Predictor) for e in model.encoders]
    scored, refused = dict[RunFolder, Results](), list[Exclusion]()
    for run in every_run:
        log.info("Scoring %s", run.path)
        if request.is_other or (split := _with_held_out_as_test(run)) is None:
            scored[run], refused = _of_model(run.path, request, encoders)
        else:
            scored[run] = _with_origin(_on_held_out(run, split, request), run)
    results = {name: [scored[run] for run in repeats] for name, repeats in runs.items()}
    ablation = Ablation.of(results, by_branch=plan.by_branch, primary=plan.metric)

    def write(out: RunFolder) -> None:
        write_refused(out.path, refused)
        for run, result in scored.items():
            result.write(out.path / run.path.relative_to(folder.path), pages=False)
        write_ablation(out.path, ablation, results)

    if target is not None:
        ranks.on_first(lambda: write(target))
    rows = json.loads(ablation.table.to_json(orient="records"))
    return {"task": "ablation", "table": rows, "summary": ablation.summary()}


def _with_held_out_as_test(run: RunFolder) -> pd.DataFrame | None:
    """Return the split on which the mean of all folds can be tested, if they all hold some out."""
    split, *others = (read_csv(fold.split) for fold in run.folds)
    used = pd.concat(rows["path"][rows["part"] != HELD_OUT] for rows in (split, *others))
    is_held_out = ~split["path"].isin(used)
    return split.assign(part=np.where(is_held_out, "test", "train")) if is_held_out.any() else None


def _on_held_out(run: RunFolder, split: pd.DataFrame, request: _Request) -> Results:
    results = _on_test_set(load(run.path), run.folds[0], request, split)
    # The stored predictions of the audit's shortcuts are for the first fold's test set.
    appendix = replace(results.appendix, shortcut_predictions={}, histories=[])
    return replace(results, about=results.about | {"fold": None}, appendix=appendix)


def _scored(model: Model, cohort: Cohort, rows: list[int], settings: Settings) -> Results:
    size = settings.data.batch_size
    chosen = limited(rows, size, settings.trainer["limit_test_batches"]) or rows[:size]
    return score(
        model, cohort, chosen, size, start(settings.trainer), settings.data.splitter, of=len(rows)
    )


def _plain(results: Results, settings: Settings) -> Results:
    return settings.reporting.by_subgroup(results) if "classes" in results.about else results


def _on_test_set(
    model: Model, run: RunFolder, request: _Request, split: pd.DataFrame | None = None
) -> Results:
    settings = Settings([scoring_settings(run, "data"), *request.changes])
    start(settings.trainer)
    check_table(run, settings.data)
    split = read_csv(run.split) if split is None else split
    test = split[split["part"] == "test"].reset_index(drop=True)
    cohort = settings.data.read(needs_of(model), test, only_stored=True)
    results = _scored(model, cohort, cohort.rows("test"), settings)
    # Only the test set has been read, so the run's files must tell who else there is.
    stored = read_metrics(run.results.path) if run.results.metrics.exists() else {}
    exclusions: list[Step] = [step for step in stored.get("flow", []) if step["reason"]]
    flow = [*exclusions, *FlowCounter.of(results.about).flow(split, (), results.slices)]
    about = results.about | {"flow": flow}
    if (
        (sources := Sources.read(run))
        and not sources.is_verified
        and about["protocol"] == "patient"
    ):
        about["protocol"] = "unverified"
    if stored.get("hidden_test_group"):
        about["hidden_test_group"] = True
    appendix = replace(read_appendix(run.results.path), mistakes=[])
    results = replace(results, about=about, appendix=appendix)
    # Of the run's own data only the test set is read, so its stored audit has to serve.
    reporting = replace(settings.reporting, audit=False)
    if not request.report:
        return _plain(results, settings)
    return reporting.completed(results, model, cohort)


def _on_other_data(
    model: Model, run: RunFolder | None, request: _Request, encoders: Sequence[Clinical]
) -> tuple[Results, list[Exclusion]]:
    data = OtherData.read(model, run, request.changes, encoders)
    cohort, settings = data.cohort.with_parts(None), data.settings
    results = _scored(model, cohort, list(range(len(cohort))), settings)
    results = replace(results, about=results.about | data.about(results) | {"fold": None})
    if not request.report:
        return _plain(results, settings), data.refused
    return settings.reporting.completed(results, model, cohort), data.refused
