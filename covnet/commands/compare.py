"""`covnet compare`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pandas as pd

from covnet.commands.origin import origin_of
from covnet.data.cohort import ROW_COLUMNS
from covnet.errors import CovnetError
from covnet.evaluation.comparison import compare_tables
from covnet.evaluation.flow import accounting
from covnet.evaluation.results import Results
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv, write_csv

log = logging.getLogger(__name__)


def compare(
    *runs: str | Path,
    metrics: Sequence[str] = ("auc", "accuracy"),
    level: Literal["patient", "scan", "slice"] = "patient",
    margin: float = 0.02,
    out: str | Path | None = None,
) -> pd.DataFrame:
    """Compare runs with the first, paired over patients. Those that differ in seed are pooled.

    Args:
        *runs: Runs, cross-validations or folders that `evaluate` wrote, with one test set. Runs
            with `test=false` are compared on their validation sets.
        metrics: Any of auc, accuracy, balanced_accuracy, sensitivity and specificity. The first is
            the primary metric, and only it gets verdicts.
        level: What is counted. Inferred groups are no patients, so their scans are counted.
        margin: The largest difference that counts as equal.
        out: A new CSV file for the table.

    Returns:
        A row per model and metric, with the `difference`, its interval, `p` and the `verdict`. The
        `caveat` says who was left out of the baseline's results.
    """
    if out is not None and Path(out).expanduser().exists():
        raise CovnetError(f"{out} already exists. Choose another --out.")
    folders = {f.path.resolve(): f for f in (RunFolder(Path(run).expanduser()) for run in runs)}
    if len(folders) < 2:
        raise CovnetError("Give at least two different runs. The first is the baseline.")
    results = {folder: _read(folder) for folder in folders.values()}
    if level not in ("patient", "scan", "slice"):
        raise CovnetError(f"The level is patient, scan or slice, and not {level!r}.")
    first, *others = results
    if level == "patient" and results[first].about["patients"] == "inferred":
        level = "scan"
    for other in others:
        _check_same_test(first, other, results, level)
    if results[first].about.get("set") == "validation":
        log.info("These are validation results: choose by them, but do not report them.")
    if any(result.about["protocol"] == "published" for result in results.values()):
        log.info("This split is by slice: the verdicts do not hold for new patients.")
    if any(result.about["protocol"] == "unverified" for result in results.values()):
        log.info("The overlap with a model's training patients is unknown, and may favour it.")

    groups = {str(runs[0].path): [results[run] for run in runs] for runs in _by_recipe(results)}
    paired = _in_paired_repeats(groups)
    models = {
        name: [getattr(result, f"{level}s") for result in repeats]
        for name, repeats in (paired or groups).items()
    }
    table = compare_tables(
        models,
        results[first].about["classes"],
        list(dict.fromkeys(metrics)),
        margin,
        same_folds=bool(paired),
        only_folds_vary=bool(paired),
    ).assign(level=level, caveat=" ".join(accounting(results[first].about)))
    if out is not None:
        write_csv(Path(out).expanduser(), table.round(6))
    return table


def _read(run: RunFolder) -> Results:
    if not run.results.metrics.is_file():
        raise CovnetError(
            f"{run.path} has no metrics.json. Give a run that has finished, or "
            "the --out folder of `covnet evaluate`."
        )
    results = Results.read(run.results.path)
    if results.about["task"] != "classification":
        raise CovnetError(f"{run.path} is a U-Net, and only classifiers are compared.")
    return results


def _test_pixels(run: RunFolder) -> set[str]:
    splits = [read_csv(fold.split) for fold in run.folds or [run] if fold.split.exists()]
    # An adapted model's results come from folds of the patients that it was adapted on.
    part = "train" if run.is_adapted else "test"
    return {pixels for split in splits for pixels in split["fingerprint"][split["part"] == part]}


def _check_same_test(
    first: RunFolder, other: RunFolder, results: dict[RunFolder, Results], level: str
) -> None:
    columns = [name for name in ROW_COLUMNS if name != "scan" or level == "scan"]
    a, b = (set(results[run].slices[columns].itertuples(index=False)) for run in (first, other))
    pixels = _test_pixels(first), _test_pixels(other)
    if results[first].about["classes"] != results[other].about["classes"]:
        cause = "their classes, or the positive one, differ"
    elif a != b:
        cause = f"they have {len(a):,} and {len(b):,} slices, {len(a & b):,} of them alike"
    elif all(pixels) and pixels[0] != pixels[1]:
        cause = "the same files held other pixels"
    else:
        return
    raise CovnetError(
        f"{first.path} and {other.path} have different test sets: {cause}. Train both with the "
        "same data, protocol, fold and data.seed, or evaluate both on the same other data."
    )


def _by_recipe(results: dict[RunFolder, Results]) -> list[list[RunFolder]]:
    """Group the runs that differ in seed alone. If that is all of them, each stands by itself."""
    recipes: dict[object, dict[object, RunFolder]] = {}
    for run, result in results.items():
        origin = origin_of(run) if run.config.exists() else result.about.get("origin")
        if origin is None:
            recipes[run] = {None: run}
            continue
        by_seed, seeds = recipes.setdefault(origin["recipe"], {}), tuple(origin["seeds"])
        if (twin := by_seed.setdefault(seeds, run)) == run:
            continue
        if results[twin].slices.equals(result.slices):
            # Counting it again would understate the spread between seeds.
            log.info("%s has the same predictions as %s, so it counts once.", run.path, twin.path)
        else:  # Something that no setting shows has changed, such as a column or a part's code.
            recipes[run] = {None: run}
    if len(recipes) == 1:
        return [[run] for run in results]
    return [list(by_seed.values()) for by_seed in recipes.values()]


def _in_paired_repeats(groups: dict[str, list[Results]]) -> dict[str, list[Results]] | None:
    """Put the repeats in one order, if all are of fitted heads and pair up as an ablation's do."""
    if not all(len(runs) > 1 and all(r.only_folds_vary for r in runs) for runs in groups.values()):
        return None

    def folds(run: Results) -> tuple[int, ...]:
        return tuple(run.slices.sort_values(["path", "slice"])["fold"])

    by_folds = {name: {folds(run): run for run in runs} for name, runs in groups.items()}
    first = next(iter(by_folds.values()))
    if any(
        runs.keys() != first.keys() or len(runs) < len(groups[n]) for n, runs in by_folds.items()
    ):
        return None
    return {name: [runs[key] for key in first] for name, runs in by_folds.items()}
