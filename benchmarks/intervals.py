"""How often intervals hold the truth, and how often comparisons call models different.

The truth is each metric on 100,000 simulated patients. A trial in which a metric has no interval,
such as a PPV that rests on one patient, does not count for that metric.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

from benchmarks.measure import markdown_table
from benchmarks.stored import keep
from covnet.evaluation.classification import measure
from covnet.evaluation.comparison import compare_tables
from covnet.evaluation.intervals import Metric
from covnet.evaluation.predictions import Predictions
from covnet.evaluation.summary import metric_title
from tests.evaluation.simulation import (
    BINARY,
    ablated,
    cross_validated_noise,
    delong_p,
    delong_width,
    fitted_rivals,
    rivals,
    simulated,
)

RATIOS, ILL = (1, 5, 20), (5, 10, 20, 50)
DEPTHS = {"1": 1, "1 to 23": 12}
SPREADS = (1, 2)
TRAININGS = {
    "not at all": (0.0, True),
    "a little, in each fold": (0.1, True),
    "much, in each fold": (0.3, True),
    "a little, in each repeat": (0.05, False),
    "much, in each repeat": (0.2, False),
}
"""How training varies: the spread of a model's shift, and whether each fold draws its own."""
FITTED = "as fitted heads do"
GAINS = [(15, 9, 0.6, 0.88), (15, 9, 1.0, 1.3), (30, 1, 0.6, 0.8), (100, 1, 0.9, 1.02)]
"""The number of ill patients, the ratio, and the shifts of the two models."""
REPEATS = range(1, 6)
_MIN_FOR_DELONG = 20
_LEAST_COVERAGE, _MOST_ROUNDS = 92, 10


def metrics(table: pd.DataFrame, ratio: int) -> dict[str, Metric]:
    """Return every metric of one simulated test set that has an interval."""
    cuts = [(4 / (4 + 3 * ratio),)] * len(table)  # a specificity of 0.9
    measured = measure(Predictions(table, BINARY, cuts))
    return {name: metric for name, metric in measured.items() if name != "calibration_error"}


def coverage(trials: list[Metric], truth: float | None) -> float:
    """Return the percentage of intervals that hold the truth."""
    return 100 * np.mean([m["low"] <= truth <= m["high"] for m in trials if m["low"] is not None])


def coverages(trials: list[dict[str, Metric]], truth: dict[str, Metric]) -> dict[str, float]:
    """Return that percentage for each metric."""
    return {n: coverage([trial[n] for trial in trials], truth[n]["value"]) for n in truth}


def differ(comparison: pd.DataFrame) -> bool:
    """Say whether any verdict calls two models different."""
    return comparison["verdict"].isin(["better", "worse"]).any()


def settled_coverages(
    draw: Callable[[], pd.DataFrame], ratio: int, truth: dict[str, Metric], trials: int
) -> tuple[dict[str, float], int]:
    """Add rounds of trials while the worst coverage lies within two standard errors of 92 %."""
    measured = []
    for _ in range(_MOST_ROUNDS):
        measured += [metrics(draw(), ratio) for _ in range(trials)]
        covered = coverages(measured, truth)
        error = np.sqrt(_LEAST_COVERAGE * (100 - _LEAST_COVERAGE) / len(measured))
        if abs(min(covered.values()) - _LEAST_COVERAGE) > 2 * error:
            break
    return covered, len(measured)


def width_over_delongs(tables: list[pd.DataFrame]) -> float:
    """Return the mean width of the AUC's interval, divided by that of DeLong's plain interval."""
    areas = [measure(Predictions(table, BINARY), ["auc"])["auc"] for table in tables]
    return sum(auc["high"] - auc["low"] for auc in areas) / sum(map(delong_width, tables))


def single_test_sets(rng: np.random.Generator, trials: int) -> str:
    """Return the coverage of single test sets."""
    rows = []
    for ratio, (slices, depth), spread in product(RATIOS, DEPTHS.items(), SPREADS):
        design = {"depth": depth, "ratio": ratio}
        truth = metrics(simulated(rng, 100_000, spread=spread, **design), ratio)
        for ill in ILL:
            size, width, different = ill * (ratio + 1), "", ""
            draw = partial(simulated, rng, size, spread=spread, **design)
            covered, count = settled_coverages(draw, ratio, truth, trials)
            worst = min(covered, key=covered.__getitem__)
            if ill >= _MIN_FOR_DELONG:
                width = f"{width_over_delongs([draw() for _ in range(100)]):.2f}"
            if spread == 1:
                pairs = (rivals(rng, size, [1, 1], **design) for _ in range(trials))
                verdicts = [differ(compare_tables(pair, BINARY, ["auc"])) for pair in pairs]
                different = f"{100 * np.mean(verdicts):.1f}"
            rows.append(
                [
                    *(f"1:{ratio}", slices, f"{spread}:1", ill, f"{count:,}"),
                    *(f"{covered[name]:.1f}" for name in ("auc", "balanced_accuracy")),
                    *(f"{covered[worst]:.1f} ({metric_title(worst)})", width, different),
                ]
            )
    header = ["ratio", "slices", "spread", "ill", "trials", "AUC, %", "balanced accuracy, %"]
    header += ["the worst metric, %", "AUC's width over DeLong's", "equal models differ, %"]
    return markdown_table(header, rows)


def hundred(rng: np.random.Generator, trials: int) -> str:
    """Return each metric's coverage with about 50 patients in each class, and one row each."""
    population = simulated(rng, 200_000, depth=1)
    truth, columns = metrics(population, 1), []
    for draw in (
        lambda: simulated(rng, 100, depth=1),
        lambda: population.iloc[rng.choice(len(population), 100, replace=False)],
    ):
        columns.append(coverages([metrics(draw(), 1) for _ in range(10 * trials)], truth))
    rows = [[metric_title(n), *(f"{column[n]:.1f}" for column in columns)] for n in truth]
    return markdown_table(["metric", "50 of each class, %", "100 drawn at random, %"], rows)


def noise(rng: np.random.Generator, trials: int) -> str:
    """Return how often cross-validations of random labels miss 0.5."""
    rows, names = [], ("auc", "balanced_accuracy")
    for ratio, (slices, depth) in product(RATIOS, DEPTHS.items()):
        rows.append([f"1:{ratio}", slices])
        for ill in (5, 20):
            size = ill * (ratio + 1)
            tables = (cross_validated_noise(rng, size, depth, ratio) for _ in range(trials // 3))
            measured = [measure(Predictions(table, BINARY), names) for table in tables]
            rows[-1] += [f"{100 - coverage([m[n] for m in measured], 0.5):.1f}" for n in names]
    header = [f"{ill} ill: {metric_title(name)}" for ill in (5, 20) for name in names]
    return markdown_table(["ratio", "slices", *header], rows)


def by_repeats(models: dict[str, list[pd.DataFrame]], *, only_folds_vary: bool) -> list[bool]:
    """Say whether an ablation calls its models different after one repeat, after two, and so on."""
    compare = partial(compare_tables, same_folds=True, only_folds_vary=only_folds_vary)
    firsts = ({name: tables[:count] for name, tables in models.items()} for count in REPEATS)
    return [differ(compare(first, BINARY, ["auc"])) for first in firsts]


def equal(rng: np.random.Generator, trials: int) -> str:
    """Return how often an ablation calls two equal recipes different."""
    draws = {
        name: partial(ablated, rng, 300, [0.9, 0.9], len(REPEATS), spread, by_fold=by_fold)
        for name, (spread, by_fold) in TRAININGS.items()
    }
    draws[FITTED] = partial(fitted_rivals, rng, 200, [0.45, 0.45], len(REPEATS))
    rows = []
    for name, draw in draws.items():
        verdicts = [by_repeats(draw(), only_folds_vary=name == FITTED) for _ in range(trials)]
        rows.append([name, *(f"{100 * share:.1f}" for share in np.mean(verdicts, 0))])
    return markdown_table(["training varies", "1 repeat", *map(str, REPEATS[1:])], rows)


def power(rng: np.random.Generator, trials: int) -> str:
    """Return how often one repeat finds a real gain in AUC, beside DeLong's test on all pairs."""
    rows = []
    for ill, ratio, *shifts in GAINS:
        outcomes = []
        for _ in range(trials):
            folds = ablated(rng, ill * (ratio + 1), shifts, 1, 0, by_fold=True, ratio=ratio)
            whole = {name: [table.drop(columns="fold")] for name, (table,) in folds.items()}
            one_set, five_folds = (
                compare_tables(models, BINARY, ["auc"], same_folds=True).iloc[0]
                for models in (whole, folds)
            )
            p_values = delong_p(*(table for (table,) in whole.values())), one_set.p, five_folds.p
            outcomes.append([one_set.baseline_value, one_set.value, *np.less(p_values, 0.05)])
        before, after, *found = np.mean(outcomes, 0)
        rates = (f"{100 * share:.0f}" for share in found)
        rows.append([f"{ill} of {ill * (ratio + 1)}", f"{before:.2f} to {after:.2f}", *rates])
    return markdown_table(["ill", "AUC", "DeLong, %", "one test set, %", "five folds, %"], rows)


TABLES = {
    "intervals": single_test_sets,
    "intervals_hundred": hundred,
    "intervals_noise": noise,
    "intervals_equal": equal,
    "intervals_power": power,
}


def main() -> None:
    """Measure and store the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400, help="simulations for each cell")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES, help="some tables")
    arguments = parser.parse_args()
    for name in arguments.only:
        keep(name, TABLES[name](np.random.default_rng(2), arguments.trials))


if __name__ == "__main__":
    main()
