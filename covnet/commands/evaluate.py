"""`covnet evaluate`."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from covnet import ranks
from covnet.commands.origin import origin_of
from covnet.config.merging import Config, Overrides, Source, layers, leaves, stack
from covnet.config.settings import Settings
from covnet.config.stored import stored_config
from covnet.data.cohort import Cohort
from covnet.data.intake import is_long
from covnet.data.open_slices import keep_open_slices
from covnet.data.tables.checks import check_subgroups, without_unknown_values
from covnet.data.tables.classes import match_classes
from covnet.errors import CovnetError, listing
from covnet.evaluation.flow import FlowCounter, Step, total_of
from covnet.evaluation.results import Results, read_appendix, read_metrics
from covnet.evaluation.scoring import limited, score
from covnet.inference.checkpoints import load
from covnet.inference.predictor import Model, Predictor, needs_of
from covnet.runs.first_pass import prepare
from covnet.runs.overlap import overlap_with
from covnet.runs.tasks import check_segmenter
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv, write_csv
from covnet.training.launch import start

log = logging.getLogger(__name__)

_WHERE_AND_HOW = ("data.root", "data.labels", "data.batch_size", "data.num_workers")


def evaluate(
    run: str | Path,
    *configs: Source,
    overrides: Overrides = (),
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Score a run on its own test set or, given a data overlay, on the new patients of other data.

    Args:
        run: A run, a checkpoint, a cross-validation or `builtin`.
        *configs: Overlays. If one names a dataset, the model is scored on that. Classes are
            matched by name, and patients that the model was trained on are left out.
        overrides: `data`, `trainer` and `report` settings by dotted key.
        out: A new folder for the tables and the report. The run itself is never written to.

    Returns:
        The contents of `metrics.json`.
    """
    given, overridden = layers(configs), layers([], overrides)
    changes = [*given, *overridden]
    is_other = any(key == "data.name" for layer in changes for key, _ in leaves(layer))
    # A whole recipe may serve to name the other data.
    keys = [key for layer in (overridden if is_other else changes) for key, _ in leaves(layer)]
    allowed = ("trainer", "report", *(["data."] if is_other else _WHERE_AND_HOW))
    if fixed := [key for key in keys if not key.startswith(allowed)]:
        raise CovnetError(
            f"A trained run's {', '.join(fixed)} cannot change. To score it on other data, add an "
            "overlay such as --config data/folder.yaml."
        )
    folder = RunFolder.around(Path(run).expanduser())
    target = None if out is None else RunFolder(Path(out).expanduser())
    if target is not None:
        target.require_empty()
    if is_other:
        results = _on_other_data(load(run), folder, changes, target)
    elif folder is None:
        RunFolder.checkpoint_of(run)
        raise CovnetError(
            f"{run} is not in a run's folder, so it has no test set. Name the data to score it "
            "on, such as --config data/folder.yaml --data.root=FOLDER."
        )
    else:
        folds = [
            _on_test_set(
                load(fold.path if folder.folds else run), fold, changes, report=target is not None
            )
            for fold in folder.folds or [folder]
        ]
        results = Results.joined(folds) if folder.folds else folds[0]
    if folder is not None:
        results = replace(results, about=results.about | {"origin": origin_of(folder)})
    if target is not None:
        ranks.on_first(lambda: results.write(target.path))
    return results.metrics


def _stored(run: RunFolder, *keys: str) -> Config:
    """Return what scoring needs of a run's settings. The rest may name code, and is not parsed."""
    return stored_config(run.config, only=("report", "trainer.precision", *keys))


def _scored(model: Model, cohort: Cohort, rows: list[int], settings: Settings) -> Results:
    size = settings.data.batch_size
    chosen = limited(rows, size, settings.trainer["limit_test_batches"]) or rows[:size]
    return score(
        model, cohort, chosen, size, start(settings.trainer), settings.data.splitter, of=len(rows)
    )


def _plain(results: Results, settings: Settings) -> Results:
    return settings.reporting.by_subgroup(results) if "classes" in results.about else results


def _on_test_set(model: Model, run: RunFolder, changes: list[Config], *, report: bool) -> Results:
    settings = Settings([_stored(run, "data"), *changes])
    start(settings.trainer)
    split = read_csv(run.split)
    test = split[split["part"] == "test"].reset_index(drop=True)
    cohort = settings.data.read(needs_of(model), test, only_stored=True)
    results = _scored(model, cohort, cohort.rows("test"), settings)
    # Only the test set has been read, so the run's files must tell who else there is.
    stored = read_metrics(run.results.path) if run.results.metrics.exists() else {}
    exclusions: list[Step] = [step for step in stored.get("flow", []) if step["reason"]]
    flow = [*exclusions, *FlowCounter.of(results.about).flow(split, (), results.slices)]
    about = results.about | {"flow": flow} | ({"withheld": True} if stored.get("withheld") else {})
    appendix = replace(read_appendix(run.results.path), mistakes=[])
    results = replace(results, about=about, appendix=appendix)
    # Of the run's own data only the test set is read, so its stored audit has to serve.
    reporting = replace(settings.reporting, audit=False)
    return reporting.completed(results, model, cohort) if report else _plain(results, settings)


def _on_other_data(
    model: Model, run: RunFolder | None, changes: list[Config], target: RunFolder | None
) -> Results:
    needs = needs_of(model)
    stored = _stored(run, "data.batch_size") if run else {}
    fixed = {"data": {"canvas": asdict(needs.canvas), "group": None}}
    # Other data need not have the columns that the run's own subgroups came from.
    config = stack([stored, {"report.subgroups": []}, *changes, fixed])
    settings = Settings([{key: config[key] for key in ("data", "trainer", "report")}])
    runtime = start(settings.trainer)
    check_segmenter(model, settings.data)
    if isinstance(model, Predictor) and is_long(settings.data.found.items):
        match_classes(settings.data.label_names, model.classes)
        prepare(settings.data, needs, model, runtime)
    everyone = keep_open_slices(settings.data.read(needs), needs).with_parts(None)
    known, is_settled = overlap_with(everyone, run, needs)
    seen = everyone.table["patient"].isin(known)
    if seen.all():
        ranks.fail(
            f"The model was trained on all {len(known):,} patients of this data. Omit --config to "
            "score its test set."
        )
    cohort = everyone.select(~seen)
    if isinstance(model, Predictor):
        cohort = without_unknown_values(cohort, model.encoders)
        check_subgroups(cohort, settings.reporting.subgroups)
    results = _scored(model, cohort, list(range(len(cohort))), settings)
    table = pd.concat([cohort.table, everyone.table[seen].assign(part="seen")], ignore_index=True)
    flow = FlowCounter.of(results.about).flow(table, cohort.excluded, results.slices)
    about = {
        "protocol": "external" if is_settled else "unverified",
        "fold": None,
        "flow": flow,
        "left_out": int(seen.sum()),
        "known_patients": len(known),
        "refused": sum(total_of({"flow": flow}, "no_answer")["scans"].values()),
    }
    results = replace(results, about=results.about | about)
    refused = [(scan.path, scan.message) for scan in cohort.excluded if scan.reason.has_no_answer]
    if refused:
        log.info("The model gives no answer for:%s", listing(map(": ".join, refused)))
    if target is None:
        return _plain(results, settings)
    results = settings.reporting.completed(results, model, cohort)
    if refused:
        reasons = pd.DataFrame(refused, columns=["path", "reason"])
        ranks.on_first(lambda: write_csv(target.path / "refused.csv", reasons))
    return results
