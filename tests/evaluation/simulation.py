"""Predictions of correlated slices, whose true metrics are known."""

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

from covnet.data.splits import fold_by_patient
from covnet.inference.table import slice_table

BINARY = ["clear", "ill"]


def cohort(rng, patients, depth=12, ratio=1):
    """With `ratio` healthy patients for each ill one, and `depth` slices on average."""
    patient = np.repeat(np.arange(patients), rng.integers(1, 2 * depth, patients))
    label = np.where(patient % (ratio + 1) == ratio, "ill", "clear")
    return pd.DataFrame({"patient": patient, "scan": patient, "label": label})


def noise(rng, rows):
    """Of unit variance, half of it shared by a patient's slices."""
    shared = rng.normal(size=rows["patient"].nunique())[rows["patient"]]
    return (shared + rng.normal(size=len(rows))) / np.sqrt(2)


def scored(rows, scores, ratio=1):
    """Call a slice ill above 0, and give it a risk at the cohort's prevalence."""
    risk = special.expit(scores - np.log(ratio))
    table = slice_table(rows, np.column_stack([1 - risk, risk]), BINARY)
    return table.assign(predicted=np.where(scores > 0, "ill", "clear"))


def predicted(rows, errors, shift=1.0, ratio=1):
    return scored(rows, errors + np.where(rows["label"] == "ill", 1, -1) * shift, ratio)


def simulated(rng, patients, shift=1.0, depth=12, ratio=1, spread=1.0):
    """With `spread` times the healthy patients' standard deviation among the ill."""
    rows = cohort(rng, patients, depth, ratio)
    errors = noise(rng, rows) * np.where(rows["label"] == "ill", spread, 1)
    return predicted(rows, errors, shift, ratio)


def rivals(rng, patients, shifts, seeds=1, seed_spread=0.0, depth=12, ratio=1):
    """Models that find the same slices hard, each with errors of its own too."""
    rows = cohort(rng, patients, depth, ratio)
    hard = noise(rng, rows)
    return {
        f"model {number}": [
            predicted(rows, 0.8 * hard + 0.6 * errors, shift + seed_spread * rng.normal(), ratio)
            for _ in range(seeds)
        ]
        for number, shift in enumerate(shifts)
        for errors in [noise(rng, rows)]
    }


def stratified_folds(rng, rows, folds):
    shuffled = rows.sample(frac=1, random_state=rng)
    return (shuffled.groupby("label").cumcount() % folds).sort_index().to_numpy()


def ablated(rng, patients, shifts, repeats, spread, *, by_fold, ratio=1, folds=5):
    """The repeats of an ablation, with one row for each patient.

    Each training moves a model's shift by a draw of some `spread`. A training is one fold of a
    repeat with `by_fold`, and otherwise the whole repeat.
    """
    rows = cohort(rng, patients, 1, ratio)
    hard, models = noise(rng, rows), {f"model {number}": [] for number in range(len(shifts))}
    for _ in range(repeats):
        fold = stratified_folds(rng, rows, folds)
        for tables, shift in zip(models.values(), shifts, strict=True):
            luck = spread * rng.normal(size=folds)[fold * by_fold]
            errors = 0.9 * hard + 0.436 * noise(rng, rows)
            tables.append(predicted(rows, errors, shift + luck, ratio).assign(fold=fold))
    return models


def fitted_rivals(rng, patients, shifts, repeats, features=12, folds=5):
    """The repeats of an ablation of ridge regressions, whose penalties are chosen on validation.

    Each model has features of its own. In four of them, the classes lie at ± the model's shift.
    """
    rows, penalties = cohort(rng, patients, 1), np.logspace(-1, 3, 5)
    y, shared = np.where(rows["label"] == "ill", 1, -1), rng.normal(size=(patients, features))
    signal = np.outer(y, np.arange(features) < 4)
    blocks = [(shared + rng.normal(size=shared.shape)) / 2**0.5 + s * signal for s in shifts]
    models = {f"model {number}": [] for number in range(len(shifts))}
    for _ in range(repeats):
        fold, scores = stratified_folds(rng, rows, folds), np.zeros((len(shifts), patients))
        for tested in (fold == number for number in range(folds)):
            validation, train = np.split(rng.permutation(np.flatnonzero(~tested)), [patients // 8])
            for x, of_model in zip(blocks, scores, strict=True):
                grams = x[train].T @ x[train] + penalties[:, None, None] * np.eye(features)
                weights = np.linalg.inv(grams) @ x[train].T @ y[train]
                errors = np.square(weights @ x[validation].T - y[validation]).sum(1)
                of_model[tested] = x[tested] @ weights[errors.argmin()]
        for tables, of_model in zip(models.values(), scores, strict=True):
            tables.append(scored(rows, of_model).assign(fold=fold))
    return models


def cross_validated_noise(rng, patients, depth, ratio, features=20, folds=5):
    """The pooled test sets of a classifier whose features have nothing to do with the labels."""
    rows = cohort(rng, patients, depth, ratio)
    x, y = np.column_stack([noise(rng, rows) for _ in range(features)]), rows["label"].to_numpy()
    tables = []
    for fold in range(folds):
        parts = fold_by_patient(rows, fold, folds, seed=0)
        train, test = (parts == "train").to_numpy(), (parts == "test").to_numpy()
        model = LogisticRegression(class_weight="balanced").fit(x[train], y[train])
        tables.append(scored(rows[test], model.decision_function(x[test]), ratio).assign(fold=fold))
    return pd.concat(tables)


def delong_width(table):
    """The width of DeLong's 95 % interval, in Obuchowski's (1997) form for clustered rows."""
    ill, well = (table[table["label"] == name] for name in BINARY[::-1])
    wins = (np.sign(ill["p_ill"].to_numpy()[:, None] - well["p_ill"].to_numpy()) + 1) / 2
    variance = 0
    for rows, placements in ((ill, wins.mean(1)), (well, wins.mean(0))):
        sums = pd.Series(placements - wins.mean()).groupby(rows["patient"].to_numpy()).sum()
        variance += len(sums) / (len(sums) - 1) * np.square(sums).sum() / len(rows) ** 2
    return 2 * stats.norm.ppf(0.975) * np.sqrt(variance)


def delong_p(first, second):
    """The p-value of DeLong's paired test, for tables with one row for each patient."""
    ill = (first["label"] == "ill").to_numpy()
    wins = [
        (np.sign(scores[ill, None] - scores[~ill]) + 1) / 2
        for scores in (table["p_ill"].to_numpy() for table in (first, second))
    ]
    gains = wins[1] - wins[0]
    variance = sum(means.var(ddof=1) / len(means) for means in (gains.mean(1), gains.mean(0)))
    return 2 * stats.norm.sf(abs(gains.mean()) / np.sqrt(variance)) if variance else 1.0
