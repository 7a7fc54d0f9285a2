"""`covnet ablate`."""

import logging
import re
import shutil
import textwrap
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import torch

from covnet import ranks
from covnet.config.merging import Config, Overrides, Source, read_config, write_config
from covnet.config.settings import Settings
from covnet.errors import CovnetError
from covnet.evaluation.ablation import COMPARED, Ablation
from covnet.evaluation.report.ablation import write_ablation
from covnet.evaluation.results import Results
from covnet.evaluation.summary import caveats, text_table, warnings
from covnet.inference.checkpoints import read_model
from covnet.inference.predictor import needs_of
from covnet.registry import Extractors, with_extractors
from covnet.runs.banner import saying_once
from covnet.runs.crossvalidation import WAIT_SECONDS, lay_out, run_folds, with_fold
from covnet.runs.stages import Preliminaries
from covnet.runs.tasks import make_task
from covnet.runs.training import begin
from covnet.runs.variants import by_branch, named
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv
from covnet.training import Classifier
from covnet.training.tracking import log_ablation, tracked

log = logging.getLogger(__name__)


@with_extractors
def ablate(
    *configs: Source,
    overrides: Overrides = (),
    variants: str | Path | Mapping[str, Config | None] | None = None,
    seeds: int = 1,
    index: int | None = None,
    extractors: Extractors = {},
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
        extractors: Your own extractor classes, by the name that a branch gives.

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
    folder, _ = begin(settings)
    plan = {"variants": changes, "seeds": seeds, "by_branch": variants is None}
    # Checking builds every model, which the tasks of an array job need not repeat.
    if not ranks.on_first(lambda: folder.plan.exists() and read_config(folder.plan) == plan):
        _check(settings, changes, folder)

    def write_plan() -> None:
        if not (folder.plan.exists() and read_config(folder.config) == settings.config):
            folder.require_empty()
            write_config(folder.config, settings.config)
        elif list(named(read_config(folder.plan)["variants"]).items()) != list(changes.items()):
            _make_room(folder, changes)
        write_config(folder.plan, plan)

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
    found = settings.data.found
    for name, changes in variants.items():
        try:
            own = Settings([settings.config, changes])
            own.data.found = found
            with torch.random.fork_rng(devices=[]):
                make_task(own, None, Preliminaries(own, folder).stand_ins)
        except CovnetError as error:
            raise type(error)(f"In the variant {name!r}: {error}") from error


def _make_room(folder: RunFolder, variants: dict[str, Config]) -> None:
    """Let a new list of variants follow an earlier one, if it keeps all that have been trained."""
    wanted, unused = dict(enumerate(variants.items())), list[Path]()
    for place, earlier in enumerate(named(read_config(folder.plan)["variants"]).items()):
        if earlier != wanted.get(place):
            if any(folder.path.glob(f"repeat-*/{place}-*/**/*.ckpt")):
                raise CovnetError(
                    f"{folder.path} has trained the variant {earlier[0]!r}, which has now changed "
                    "or moved. Add new variants at the end, or choose another --run_dir."
                )
            unused += folder.path.glob(f"repeat-*/{place}-*")
    for path in unused:
        shutil.rmtree(path)


def _check_data(folder: RunFolder, settings: Settings) -> None:
    """Refuse data that has changed since the first fold was trained on it."""
    trained = partial(folder.path.glob, "repeat-*/*/fold-*/last.ckpt")
    if (last := ranks.on_first(lambda: min(trained(), default=None))) is not None:
        needs = replace(needs_of(read_model(last)), any_window=None)
        settings.data.read(needs, read_csv(RunFolder(last.parent).split))


@saying_once()
def run_variants(folder: RunFolder, settings: Settings, only: int | None = None) -> None:
    """Take the cross-validations of a folder's plan to their end, and join them if all are done."""
    plan, base = read_config(folder.plan), settings.config
    variants = named(plan["variants"])  # checked again, since the file may be someone else's
    runs: dict[str, list[RunFolder]] = {name: [] for name in variants}
    _check_data(folder, settings)
    cells = product(range(plan["seeds"]), enumerate(variants.items()))
    for number, (repeat, (place, (name, changes))) in enumerate(cells):
        slug = re.sub(r"\W+", "-", name, flags=re.ASCII).strip("-")[:40]
        runs[name].append(own := RunFolder(folder.path / f"repeat-{repeat}/{place}-{slug}"))
        due = own if base["test"] else own.results
        if only not in (None, number) or ranks.on_first(due.metrics.exists):
            continue
        log.info("\nVariant: %s; repeat %d of %d", name, repeat + 1, plan["seeds"])
        seeded = {
            "seed_everything": base["seed_everything"] + repeat,
            "data.seed": base["data"]["seed"] + repeat,
            "wandb.name": f"{settings.tracking.name}, {name}, repeat {repeat}",
        }
        # All variants have the same data, so the first one's audit serves them all.
        brief = {"report.audit": False, "report.errors": 0} if number else {}
        config = Settings([base, changes, seeded, brief]).config
        if not ranks.on_first(own.config.exists):
            lay_out(own, config, settings.data.fold_count, again=False)
        run_folds(own, None, partial(with_fold, config), settings.data.found)
    with folder.locked(WAIT_SECONDS):
        ablation = ranks.on_first(lambda: _joined(folder, runs, by_branch=plan["by_branch"]))
    if ablation is not None:
        with tracked(settings.tracking, folder, base) as tracker:
            log_ablation(tracker, ablation)


def _joined(
    folder: RunFolder, runs: dict[str, list[RunFolder]], *, by_branch: bool
) -> Ablation | None:
    if not all(run.results.metrics.exists() for own in runs.values() for run in own):
        log.info("No table yet. --resume %s finishes every variant.", folder.path)
        return None
    results = {name: [Results.read(run.results.path) for run in own] for name, own in runs.items()}
    ablation = Ablation.of(results, by_branch=by_branch)
    write_ablation(folder.path, ablation, results)
    tables = "\n\n".join(text_table(ablation.cells(metric)) for metric in COMPARED)
    log.info("\n%s\n\n%s\n", tables, textwrap.fill(ablation.legend, 100))
    for warning in caveats(metrics := next(iter(results.values()))[0].metrics) + warnings(metrics):
        log.info("%s, in the first repeat: %s\n", next(iter(results)), warning)
    log.info("%-16s%s", "Report:", folder.path / "report.html")
    return ablation
