"""How often intervals hold the truth, and how often `compare` calls equal models different.

The truth is each metric on 100,000 simulated patients. A trial in which a metric has no interval,
such as a PPV that rests on one patient, does not count for that metric.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd

from benchmarks.measure import markdown_table
from benchmarks.stored import keep
from covnet.evaluation.classification import classification_metrics
from covnet.evaluation.comparison import METRICS, compare_tables
from covnet.evaluation.intervals import Metric
from covnet.evaluation.metrics import estimates
from covnet.evaluation.operating_point import at_cuts
from covnet.evaluation.summary import metric_title
from tests.evaluation.simulation import (
    BINARY,
    cross_validated_noise,
    delong_width,
    rivals,
    simulated,
)

RATIOS, ILL = (1, 5, 20), (5, 10, 20, 50)
DEPTHS = {"1": 1, "1 to 23": 12}
_MIN_FOR_DELONG = 20


def metrics(table: pd.DataFrame, ratio: int) -> dict[str, Metric]:
    """Return every metric of one simulated test set."""
    cuts = [(4 / (4 + 3 * ratio),)] * len(table)  # a specificity of 0.9
    return classification_metrics(table, BINARY) | at_cuts(table, BINARY, cuts)


def coverage(trials: list[Metric], truth: float | None) -> float:
    """Return the percentage of intervals that hold the truth."""
    return 100 * np.mean([m["low"] <= truth <= m["high"] for m in trials if m["low"] is not None])


def of_test_sets(rng: np.random.Generator, ratio: int, depth: int, trials: int) -> list[list[str]]:
    """Return a row for each number of ill patients."""
    truth, rows = metrics(simulated(rng, 100_000, depth=depth, ratio=ratio), ratio), []
    for ill in ILL:
        found, widths, differ, size = [], [], [], ill * (ratio + 1)
        for _ in range(trials):
            table = simulated(rng, size, depth=depth, ratio=ratio)
            found.append(metrics(table, ratio))
            if ill >= _MIN_FOR_DELONG:
                widths.append([found[-1]["auc"]["high"] - found[-1]["auc"]["low"]])
                widths[-1].append(delong_width(table))
            pair = rivals(rng, size, [1, 1], depth=depth, ratio=ratio)
            verdicts = compare_tables(pair, BINARY, METRICS)["verdict"]
            differ.append(verdicts.isin(["better", "worse"]).any())
        covered = {n: coverage([each[n] for each in found], truth[n]["value"]) for n in truth}
        worst = min(covered, key=covered.__getitem__)
        rows.append(
            [
                str(ill),
                *(f"{covered[name]:.1f}" for name in ("auc", "balanced_accuracy")),
                f"{covered[worst]:.1f} ({metric_title(worst)})",
                f"{np.divide(*np.mean(widths, 0)):.2f}" if widths else "",
                f"{100 * np.mean(differ):.1f}",
            ]
        )
    return rows


def of_noise(rng: np.random.Generator, ratio: int, depth: int, trials: int) -> list[str]:
    """Return how often cross-validations miss 0.5, for some numbers of ill patients."""
    cells = []
    for ill in (5, 20):
        tables = (
            cross_validated_noise(rng, ill * (ratio + 1), depth, ratio) for _ in range(trials)
        )
        found = [estimates(table, BINARY) for table in tables]
        for name in ("auc", "balanced_accuracy"):
            cells.append(f"{100 - coverage([each[name].metric() for each in found], 0.5):.1f}")
    return cells


def main() -> None:
    """Measure and store the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help="test sets for each row")
    parser.add_argument(
        "--crossvals", type=int, default=300, help="cross-validations for each cell"
    )
    arguments, rng = parser.parse_args(), np.random.default_rng(2)
    test_sets, noise = [], []
    for ratio, (slices, depth) in product(RATIOS, DEPTHS.items()):
        names = [f"1:{ratio}", slices]
        test_sets += [names + row for row in of_test_sets(rng, ratio, depth, arguments.trials)]
        noise.append(names + of_noise(rng, ratio, depth, arguments.crossvals))
    header = ["ill", "AUC, %", "balanced accuracy, %", "the worst metric, %"]
    header += ["AUC's width over DeLong's", "equal models differ, %"]
    keep("intervals", markdown_table(["ratio", "slices", *header], test_sets))
    header = [f"{ill} ill: {name}" for ill in (5, 20) for name in ("AUC", "balanced accuracy")]
    keep("intervals_noise", markdown_table(["ratio", "slices", *header], noise))


if __name__ == "__main__":
    main()
