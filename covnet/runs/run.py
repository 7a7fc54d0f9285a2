"""One run, from its settings to its report. Training, resuming and each fold all come here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from covnet.config.merging import write_config
from covnet.config.settings import Settings
from covnet.data.cohort import SPLIT_COLUMNS, Cohort
from covnet.data.patients.roster import Roster
from covnet.evaluation.report.appendix import Appendix
from covnet.evaluation.results import Results, read_appendix
from covnet.evaluation.scoring import limited, score
from covnet.inference.checkpoints import read_model
from covnet.inference.predictor import Model
from covnet.inference.runtime import Runtime
from covnet.process import ranks
from covnet.runs.banner import announce
from covnet.runs.cohorts import earlier_cohort, split_once
from covnet.runs.digests import current_sources, starting_weights
from covnet.runs.learning import Learner, learner_for
from covnet.runs.overlap import Exposure
from covnet.runs.progress import discard_stale_results, is_finished
from covnet.runs.sources import Sources, check_unchanged
from covnet.runs.stages import CNN, UNET, Stage, plan_stages
from covnet.storage.run_folder import ROSTER, RunFolder
from covnet.storage.tables import write_csv
from covnet.training.description import describe_training
from covnet.training.launch import requeuing, set_determinism, start
from covnet.training.tracking import log_results, tracked

log = logging.getLogger(__name__)

_EARLIER_STAGES = {
    UNET: "First, a U-Net was trained to find the masks.",
    CNN: "The backbone was first trained alone, under a fully connected head, and then frozen.",
}


@dataclass(frozen=True, eq=False)
class _Work:
    """A stage that has passed its checks, with all that it needs."""

    stage: Stage
    learn: Learner
    cohort: Cohort
    sources: Sources
    exposure: Exposure | None
    """Whom its starting weights have seen. None for a stage that has recorded this before."""


def run(settings: Settings, folder: RunFolder, *, new: bool = False) -> None:
    """Take a run to its end, from wherever it stands. Bad input shows before anything is written.

    Args:
        settings: Its settings.
        folder: Where it lies, or will.
        new: Refuse a folder that holds anything.
    """
    runtime = start(settings.trainer)
    set_determinism(settings.trainer)
    with folder.locked(), requeuing(), torch.random.fork_rng(devices=[]):
        if new:
            ranks.on_first(folder.require_empty)
        plan = _checked(plan_stages(settings, folder), runtime)
        if _is_finished(plan[-1]):
            log.info("%s has already finished.", folder.path)
            return
        due = [work for work in plan if not _is_finished(work)]
        for work in reversed(due):  # The run's own folder comes first, as it holds the others.
            ranks.on_first_patiently(partial(_begin, work))
        trained: list[Model] = []
        for work in plan:
            for earlier in trained:
                work.stage.take_weights(earlier)
            best = work.stage.folder.best
            trained.append(_complete(work, runtime) if work in due else read_model(best))


def _checked(stages: Sequence[Stage], runtime: Runtime) -> list[_Work]:
    """Split the cohort, and refuse what has changed or what the starting weights have seen."""
    *earlier, final = stages
    learners = [learner_for(stage, runtime) for stage in stages]
    cohort = split_once(final, runtime, has_its_weights=not earlier)
    cohorts = [*(earlier_cohort(stage, final, cohort, runtime) for stage in earlier), cohort]
    plan, exposure = list[_Work](), Exposure()
    for stage, learn, cohort in zip(stages, learners, cohorts, strict=True):
        sources, stored = (
            current_sources(stage.settings, stage.task, cohort),
            Sources.read(stage.folder),
        )
        ranks.on_first(partial(check_unchanged, sources, stage.folder))
        if stage is final and stage.checkpoint and stored:
            # Keep the stored record of the patients whom the starting weights have seen, as those
            # weights may have been deleted since.
            plan.append(_Work(stage, learn, cohort, replace(stored, columns=sources.columns), None))
            break
        names = starting_weights(stage.settings)
        exposure = Exposure.joined(
            [exposure, *(Exposure.of_weights(n, stage.task.needs) for n in names)]
        )
        is_verified = exposure.check_test_set(
            cohort,
            by_patient=stage.settings.data.protocol == "patient",
            is_fold=final.folder.is_fold and not stage.has_own_data,
        )
        plan.append(
            _Work(stage, learn, cohort, replace(sources, is_verified=is_verified), exposure)
        )
        if stage.has_own_data:
            exposure = Exposure.joined([exposure, Exposure.of_cohort(cohort)])
    return plan


def _is_finished(work: _Work) -> bool:
    stage = work.stage
    return ranks.on_first(lambda: is_finished(stage.folder, stage.settings.config, work.sources))


def _begin(work: _Work) -> None:
    """Write what a stage's results will come from: its settings, split, roster and sources."""
    stage, folder, sources = work.stage, work.stage.folder, work.sources
    discard_stale_results(folder, stage.settings.config)
    write_config(folder.config, stage.settings.config)
    if stage.checkpoint is None:
        write_csv(folder.split, work.cohort.table[SPLIT_COLUMNS])
    roster = folder.path / ROSTER if stage.has_own_data else folder.roster
    runs_with_this_roster = folder.parent.fold_folders.values() if folder.is_fold else [folder]
    is_in_use = any(other.best.exists() for other in runs_with_this_roster)
    if not (roster.exists() and (is_in_use or (folder.is_stage and not stage.has_own_data))):
        Roster.of(work.cohort).write(roster)
    if work.exposure is not None:
        sources = replace(sources, inherited=work.exposure.keep_in(folder))
    sources.write(folder)


def _complete(work: _Work, runtime: Runtime) -> Model:
    """Train or fit a stage's model, test it, write the results, and return the model."""
    stage, cohort = work.stage, work.cohort
    settings, folder = stage.settings, stage.folder
    announce(settings, stage.task, cohort, runtime, folder)
    config, tracking = settings.config, settings.tracking
    if settings.trainer["fast_dev_run"]:
        tracking = replace(tracking, mode="disabled")
    logged = config | {"trainer": config["trainer"] | {"precision": runtime.precision}}
    with tracked(tracking, folder, logged) as tracker:
        model = work.learn(settings.data.with_cohort(cohort), tracker)
        if (results := _test(work, model, runtime)) is not None:
            target = folder if config["test"] else folder.validation
            has_pages = not folder.whole.plan.exists()  # An ablation reports on whole variants.
            ranks.on_first(lambda: results.write(target.path, pages=has_pages))
            if config["test"]:
                log_results(tracker, results, pictures=tracking.pictures)
    return model


def _test(work: _Work, model: Model, runtime: Runtime) -> Results | None:
    """Score a model on the test set or, if that is to be left alone, on the validation set."""
    settings, task, cohort = work.stage.settings, work.stage.task, work.cohort
    data, trial_batches = settings.data, int(settings.trainer["fast_dev_run"])
    is_test = settings.config["test"]
    limit = trial_batches or (settings.trainer["limit_test_batches"] if is_test else None)
    rows = cohort.rows("test" if is_test else "val")
    if not (scored := limited(rows, data.batch_size, limit)):
        return None
    results = score(model, cohort, scored, data.batch_size, runtime, data.splitter, of=len(rows))
    if trial_batches:
        log.info("fast_dev_run: training, validation and testing work. No result was kept.")
        return None
    histories = [task.history] if "train/loss" in task.best else []
    about: dict[str, Any] = {"best_epoch": task.best["epoch"] + 1} if histories else {}
    if not work.sources.is_verified and data.protocol == "patient":
        about["protocol"] = "unverified"
    reporting = settings.reporting
    if not is_test:  # The audit's shortcuts would look at the test set.
        about |= {"set": "validation", "group": None}
        reporting = replace(reporting, audit=False)
    appendix = Appendix(training=_methods(work.stage), histories=histories)
    results = replace(results, about=results.about | about, appendix=appendix)
    return reporting.completed(results, model, cohort)


def _methods(stage: Stage) -> str:
    """Describe how a stage's model was trained, after any stages that came before it."""
    sentences = []
    for name, opening in _EARLIER_STAGES.items():
        if (earlier := RunFolder(stage.folder.path / name)).best.exists():
            sentences += [opening, read_appendix(earlier.results.path).training]
    settings = stage.settings
    specs = dict(settings.branches)
    if (stage.folder.path / CNN).exists():
        del specs["backbone"]
    closing = describe_training(stage.task, specs, settings.trainer, settings.data)
    return " ".join([*sentences, *["The final model followed."] * bool(sentences), closing])
