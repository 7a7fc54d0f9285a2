"""`covnet ablate`."""

import logging
import shutil
from collections.abc import Mapping
from functools import partial
from itertools import product
from pathlib import Path

import torch

from covnet.config.merging import Config, Overrides, Source, write_config
from covnet.config.settings import Settings
from covnet.config.stored import require_settings
from covnet.errors import CovnetError
from covnet.evaluation.ablation import Ablation
from covnet.evaluation.comparison import check_metrics
from covnet.evaluation.report.ablation import write_ablation
from covnet.evaluation.results import Results
from covnet.process import ranks
from covnet.runs.banner import saying_once
from covnet.runs.crossvalidation import WAIT_SECONDS, lay_out, log_best_loss, run_folds, with_fold
from covnet.runs.sources import check_agreement
from covnet.runs.stages import plan_stages
from covnet.runs.training import begin
from covnet.runs.variants import Plan, by_branch, named
from covnet.storage.run_folder import RunFolder
from covnet.training import Classifier
from covnet.training.tracking import log_ablation, tracked

log = logging.getLogger(__name__)


def ablate(
    *configs: Source,
    overrides: Overrides = (),
    variants: str | Path | Mapping[str, Config | None] | None = None,
    seeds: int = 1,
    index: int | None = None,
    metric: str = "auc",
) -> Path:
    """Cross-validate variants of a model on the same folds, and write a table of the differences.

    The same call with the same `run_dir` continues where an earlier one stopped. It may add
    variants at the end, or repeats.

    Args:
        *configs: Recipes and overlays, as names, paths or dicts. Later ones win.
        overrides: Settings by dotted key, which win over all configs.
        variants: Settings by name, or a YAML file of them. The first is the baseline. By default
            the whole model, each branch alone and each branch left out.
        seeds: The number of repeats. Each draws new folds and new weights.
        index: Run only this one of the variants times repeats, as one task of an array job. The
            task that finishes last writes the table.
        metric: The primary metric, which alone gets a verdict.

    Returns:
        The ablation's folder.
    """
    settings = Settings(configs, overrides)
    if settings.task is not Classifier or settings.data.fold is not None:
        raise CovnetError("An ablation takes a classifier and all folds. Omit --data.fold.")
    changes = by_branch(settings.config) if variants is None else named(variants)
    if seeds < 1 or not 0 <= (index or 0) < seeds * len(changes):
        last = seeds * len(changes) - 1
        raise CovnetError(f"--seeds is 1 or more, and --index lies between 0 and {max(last, 0)}.")
    if seeds > 1 and not settings.config["test"]:
        raise CovnetError("With --test=false, give one seed: repeats validate on other patients.")
    if index is not None and settings.run_dir is None:
        raise CovnetError("--index needs --run_dir, the folder that all tasks share.")
    check_metrics([metric])
    folder, _ = begin(settings)
    plan = Plan(changes, seeds, variants is None, metric)
    # Checking builds every model, which the tasks of an array job need not repeat.
    if not ranks.on_first(lambda: folder.plan.exists() and Plan.read(folder) == plan):
        _check(settings, changes, folder)

    def write_plan() -> None:
        if folder.plan.exists():
            require_settings(folder.config, settings.config)
            _make_room(folder, changes)
        else:
            folder.require_empty()
            write_config(folder.config, settings.config)
        plan.write(folder)

    with folder.locked(WAIT_SECONDS):
        ranks.on_first(write_plan)
    try:
        run_variants(folder, settings, index)
    except CovnetError:
        if index is None and ranks.rank() == 0:
            folder.discard_if_unused()
        raise
    return folder.path


def _check(settings: Settings, variants: dict[str, Config], folder: RunFolder) -> None:
    """Refuse a variant's settings now, and not after the others have trained for hours."""
    for name, changes in variants.items():
        try:
            variant = Settings([settings.config, changes])
            variant.data.found = settings.data.found
            with torch.random.fork_rng(devices=[]):
                plan_stages(variant, folder)
        except CovnetError as error:
            raise type(error)(f"In the variant {name!r}: {error}") from error


def _make_room(folder: RunFolder, variants: dict[str, Config]) -> None:
    """Let a new list of variants follow an earlier one, if it keeps all that have been trained."""
    wanted, unused = dict(enumerate(variants.items())), list[Path]()
    for place, earlier in enumerate(Plan.read(folder).variants.items()):
        if earlier != wanted.get(place):
            if any(folder.path.glob(f"repeat-*/{place}-*/**/*.ckpt")):
                raise CovnetError(
                    f"{folder.path} has trained the variant {earlier[0]!r}, which has now changed "
                    "or moved. Add new variants at the end, or choose another --run_dir."
                )
            unused += folder.path.glob(f"repeat-*/{place}-*")
    for path in unused:
        shutil.rmtree(path)


@saying_once()
def run_variants(folder: RunFolder, settings: Settings, only: int | None = None) -> None:
    """Take the cross-validations of a folder's plan to their end, and join them if all are done.

    Those that have finished are visited too, so that each fold checks what it came from.
    """
    plan, base = Plan.read(folder), settings.config
    runs = plan.runs_in(folder)
    cells = product(range(plan.seeds), plan.variants.items())
    for number, (repeat, (name, changes)) in enumerate(cells):
        if only not in (None, number):
            continue
        log.info("\nVariant: %s; repeat %d of %d", name, repeat + 1, plan.seeds)
        seeded = {
            "seed_everything": base["seed_everything"] + repeat,
            "data.seed": base["data"]["seed"] + repeat,
            "wandb.name": f"{settings.tracking.name}, {name}, repeat {repeat}",
        }
        # The saliency maps of errors are slow to draw, so only the first variant gets them.
        brief = {"report.errors": 0} if number else {}
        config, variant = (
            Settings([base, changes, seeded, brief], is_stored=True).config,
            runs[name][repeat],
        )
        if not ranks.on_first(variant.config.exists):
            lay_out(variant, config, settings.data.fold_count, again=False)
        run_folds(variant, None, partial(with_fold, config), settings.data.found)
    with folder.locked(WAIT_SECONDS):
        ablation = ranks.on_first(lambda: _joined(folder, plan))
    if ablation is not None:
        with tracked(settings.tracking, folder, base) as tracker:
            log_ablation(tracker, ablation)
            log_best_loss(tracker, next(iter(runs.values()))[0].folds, settings)


def _joined(folder: RunFolder, plan: Plan) -> Ablation | None:
    runs = plan.runs_in(folder)
    every_run = [run for repeats in runs.values() for run in repeats]
    if not all(run.results.metrics.exists() and run.gap() is None for run in every_run):
        log.info("No table yet. --resume %s finishes every variant.", folder.path)
        folder.discard_results()
        return None
    check_agreement([fold for run in every_run for fold in run.folds])
    results = {
        name: [Results.read(run.results.path) for run in repeats] for name, repeats in runs.items()
    }
    ablation = Ablation.of(results, by_branch=plan.by_branch, primary=plan.metric)
    write_ablation(folder.path, ablation, results)
    log.info("\n%s\n", ablation.summary())
    log.info("%-16s%s", "Report:", folder.path / "report.html")
    return ablation
