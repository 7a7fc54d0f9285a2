"""How often an ablation calls a useful branch "better", and how often a useless one.

Each simulated cohort has correlated slices with three blocks of features: a base that tells the
class a little, a useful block, and noise. Logistic regressions are cross-validated by patient, and
their predictions are compared as `covnet ablate` compares them.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from benchmarks.measure import markdown_table
from benchmarks.stored import keep
from covnet.data.splits import fold_by_patient
from covnet.evaluation.comparison import compare_tables
from tests.evaluation.simulation import BINARY, cohort, noise, scored

SHIFTS = np.array([0.7, 0.7, 1.5, 1.5, 0, 0, 0, 0])
VARIANTS = {"whole": range(8), "useful": [0, 1, 4, 5, 6, 7], "useless": range(4)}
"""The features that are left when a branch is left out."""
FOLDS = 5


def helps(rng: np.random.Generator, patients: int, ratio: int, repeats: int) -> pd.Series:
    """Say for each planted branch whether the AUC calls the whole model better."""
    rows = cohort(rng, patients, 3, ratio)
    y = (rows["label"] == "ill").to_numpy()
    x = np.column_stack([noise(rng, rows) for _ in SHIFTS]) + np.outer(y, SHIFTS)
    models = {name: [] for name in VARIANTS}
    for seed in range(repeats):
        parts = [fold_by_patient(rows, k, FOLDS, seed=seed).to_numpy() for k in range(FOLDS)]
        for name, columns in VARIANTS.items():
            tables, features = [], x[:, list(columns)]
            for fold, part in enumerate(parts):
                model = LogisticRegression(class_weight="balanced")
                model.fit(features[part == "train"], y[part == "train"])
                scores = model.decision_function(features[part == "test"])
                tables.append(scored(rows[part == "test"], scores, ratio).assign(fold=fold))
            models[name].append(pd.concat(tables))
    compared = compare_tables(models, BINARY, ["auc"], same_folds=True, only_folds_vary=True)
    return compared["verdict"].eq("worse").groupby(compared["model"]).any()


def main() -> None:
    """Measure and store the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100, help="cohorts for each row")
    trials, rng, rows = parser.parse_args().trials, np.random.default_rng(0), []
    for (patients, ratio), repeats in product([(60, 1), (200, 1), (200, 5)], (1, 2, 5)):
        shares = pd.DataFrame(helps(rng, patients, ratio, repeats) for _ in range(trials)).mean()
        rows.append([patients, f"1:{ratio}", repeats, *(f"{100 * s:.0f} %" for s in shares)])
    keep("planted", markdown_table(["patients", "ratio", "repeats", "useful", "useless"], rows))


if __name__ == "__main__":
    main()
