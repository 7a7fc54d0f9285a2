"""The steps of one run: set up, fit, test."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd
import yaml
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ProgressBar as AnyProgressBar
from pytorch_lightning.loggers import Logger, WandbLogger
from pytorch_lightning.utilities.exceptions import SIGTERMException

from covnet import ranks
from covnet.data.manifest import SPLIT_COLUMNS
from covnet.data.splits import check_parts, part_sizes
from covnet.errors import CovnetError
from covnet.evaluation.report.appendix import Appendix
from covnet.models.backbones import PretrainedCNN
from covnet.models.branch import Extractors
from covnet.storage.atomic import write_text
from covnet.storage.tables import write_csv
from covnet.training.callbacks import KeepBest, ProgressBar, TimeEstimate
from covnet.training.checkpoint import read_checkpoint
from covnet.training.classifier import Classifier
from covnet.training.hardware import Runtime, make_trainer, quiet_lightning
from covnet.training.head_fitting import fit_head
from covnet.training.run_folder import RunFolder
from covnet.training.tracking import log_results, tracked
from covnet.training.trained import Masker, Predictor, read_model
from covnet.workflows.configs import Config
from covnet.workflows.open_lungs import fit_selector, keep_open_slices
from covnet.workflows.recipes import bundled_names
from covnet.workflows.scoring import score
from covnet.workflows.settings import Settings
from covnet.workflows.stages import plan_unet_stage

if TYPE_CHECKING:
    from wandb import Run

log = logging.getLogger(__name__)

_MOST_FOR_A_KERNEL = 30_000  # its float64 matrix then takes 7 GB


def write_config(run: RunFolder, config: Config) -> None:
    """Write a run's settings."""
    write_text(run.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def set_up(settings: Settings, extractors: Extractors, split: pd.DataFrame | None = None) -> None:
    """Build a new model, read the data, and split it or follow `split`. Bad input shows here."""
    task, data = settings.model, settings.datamodule
    if 0 in (settings.config.trainer.max_epochs, settings.config.trainer.max_steps):
        ranks.fail("trainer.max_epochs and trainer.max_steps must be at least 1.")
    data.find()
    plan_unet_stage(settings)
    ranks.on_each(lambda: setattr(task, "model", task.build(data, extractors)))
    data.read(masks=isinstance(task.model, Masker))
    if split is None:
        data.split()
    else:
        data.follow(split)
    if isinstance(task.model, Predictor):
        fit_selector(task.model, data)
        keep_open_slices(task.model, data)
        ranks.on_first(lambda: check_parts(data.manifest, by_patient=False))
        slices = len(data.rows("train")) * data.views
        if task.model.network.spec.head.kind == "svm" and slices > _MOST_FOR_A_KERNEL:
            ranks.fail(
                f"An RBF SVM takes at most {_MOST_FOR_A_KERNEL:,} training slices, and there are "
                f"{slices:,}. Use --model.head.kind=linear_svm, or fewer --data.views."
            )


def fit_and_test(
    settings: Settings, runtime: Runtime, run: RunFolder, extractors: Extractors
) -> None:
    """Train from `last.ckpt` if there is one, then test the best epoch and write the results."""
    task, data = settings.model, settings.datamodule
    resuming = ranks.on_first(run.last.exists)
    if not resuming:
        ranks.on_first(lambda: write_csv(run.split, data.manifest[SPLIT_COLUMNS]))
    _announce(settings, runtime, run)
    recipe = settings.config.recipe
    if f"{recipe}.yaml" not in bundled_names():
        recipe = "run"  # the name of a user's own file stays out of W&B
    sent = settings.stored()
    sent["trainer"]["precision"] = runtime.precision
    with tracked(settings.tracking, run.path, recipe, sent) as wandb_run:
        about, histories = {}, []
        if isinstance(task, Classifier) and task.model.network.is_fitted:
            if not resuming:
                task.prepare(data, runtime, settings.seed)
                ranks.on_first_patiently(lambda: fit_head(task, runtime, run))
            if wandb_run is not None:
                (record,) = read_checkpoint(run.last)["history"]
                wandb_run.log(record | {"val/best_loss": record["val/loss"]})
        else:
            task.prepare(data, runtime, settings.seed)
            _train(settings, _trainer_options(settings, runtime, run, wandb_run), run, resuming)
            about, histories = {"best_epoch": task.best["epoch"] + 1}, [task.history]
            log.info("Best epoch: %d of %d", about["best_epoch"], len(task.history))
        if not settings.config.test:
            return
        best = read_model(run.best, extractors)
        results = score(best, data, data.rows("test"), runtime)
        known = Appendix(parts=part_sizes(data.manifest), histories=histories)
        results = replace(results, about=results.about | about, appendix=known)
        results = settings.reporting.completed(results, best, data)
        ranks.on_first(lambda: results.write(run.path))
        if wandb_run is not None:
            log_results(wandb_run, results, pictures=settings.tracking.pictures)


def _train(settings: Settings, options: dict[str, Any], run: RunFolder, resuming: bool) -> None:
    trainer = make_trainer(options)
    trainer.callbacks.append(KeepBest(run))  # type: ignore[attr-defined]
    last = run.last if resuming else None
    try:
        with quiet_lightning():
            trainer.fit(settings.model.train(), datamodule=settings.datamodule, ckpt_path=last)
    except SIGTERMException:  # Lightning would exit as if the run had succeeded
        raise CovnetError(f"Stopped by SIGTERM. Continue with --resume {run.path}") from None


def _listed(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list) else [value]


def _trainer_options(
    settings: Settings, runtime: Runtime, run: RunFolder, wandb_run: "Run | None"
) -> dict[str, Any]:
    options, model = settings.trainer_options, settings.model.model
    callbacks: list[Callback] = _listed(options["callbacks"])
    has_bar = any(isinstance(callback, AnyProgressBar) for callback in callbacks)
    if options["enable_progress_bar"] is not False and not has_bar:
        callbacks.append(ProgressBar())
    if runtime.device.type == "cpu":
        branches = model.network.branches.values() if isinstance(model, Predictor) else []
        if any(b.learns and isinstance(b.extractor, PretrainedCNN) for b in branches):
            advice = " To train the head alone, in minutes, add --config frozen.yaml."
            callbacks.append(TimeEstimate(advice))
        elif isinstance(model, Masker) or any(branch.learns for branch in branches):
            callbacks.append(TimeEstimate())
    loggers: list[Logger] = _listed(options["logger"])
    if wandb_run is not None and options["logger"] is not False:
        wandb_run.define_metric("*", step_metric="trainer/global_step")
        loggers.append(WandbLogger(experiment=wandb_run))
    return options | {
        "callbacks": callbacks,
        "logger": loggers or False,
        "default_root_dir": run.path,
    }


def _announce(settings: Settings, runtime: Runtime, run: RunFolder) -> None:
    data, model = settings.datamodule, settings.model.model
    columns = zip(*part_sizes(data.manifest).values(), strict=True)
    slices, patients = (" / ".join(f"{n:,}" for n in column) for column in columns)
    lines = {
        "Run": run.path,
        "Data": f"{data.title}, protocol {data.protocol}",
        "Split": f"{slices} slices of {patients} {data.patients} patients (train / val / test)",
    }
    if isinstance(model, Predictor):
        classes = ", ".join(model.classes)
        lines["Classes"] = classes + " (positive)" * (len(model.classes) == 2)
        lines["Features"] = " + ".join(
            f"{branch.kept:,} ({branch.name}{', frozen' * branch.spec.frozen})"
            for branch in model.network.branches.values()
        )
    for key, value in (lines | {"Hardware": runtime}).items():
        log.info("%-10s%s", f"{key}:", value)
