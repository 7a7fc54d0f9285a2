"""How often intervals hold the truth, and how often `compare` calls equal models different.

The truth is each metric on 40,000 simulated patients.
"""

import numpy as np

from benchmarks.measure import markdown_table
from covnet.evaluation.classification import classification_metrics
from covnet.evaluation.comparison import compare_tables
from covnet.evaluation.operating_point import at_cuts
from covnet.evaluation.summary import metric_title
from tests.evaluation.simulation import BINARY, rivals, simulated

TRIALS, SIZES = 1000, (20, 100)


def metrics(rng: np.random.Generator, patients: int) -> dict:
    """Return every metric of one simulated test set."""
    table = simulated(rng, patients)
    return classification_metrics(table, BINARY) | at_cuts(table, BINARY, [(0.57,)] * len(table))


def main() -> None:
    """Print the table."""
    rng = np.random.default_rng(2)
    truth = {name: metric["value"] for name, metric in metrics(rng, 40_000).items()}
    rows = {f"{metric_title(name)} is covered": [] for name in truth}
    for patients in SIZES:
        trials = [metrics(rng, patients) for _ in range(TRIALS)]
        for (name, value), row in zip(truth.items(), list(rows.values()), strict=False):
            row.append(np.mean([t[name]["low"] <= value <= t[name]["high"] for t in trials]))
        for seeds in (1, 3):
            pairs = (rivals(rng, patients, [1, 1], seeds, 0.2 * (seeds > 1)) for _ in range(TRIALS))
            verdicts = (compare_tables(pair, BINARY)["verdict"] for pair in pairs)
            wrong = np.mean([verdict.isin(["better", "worse"]).any() for verdict in verdicts])
            rows.setdefault(f"equal models differ, {seeds} seed(s)", []).append(wrong)
    cells = [[name, *(f"{100 * share:.1f}" for share in row)] for name, row in rows.items()]
    print(markdown_table(["% of trials", *(f"{size} patients" for size in SIZES)], cells))


if __name__ == "__main__":
    main()
