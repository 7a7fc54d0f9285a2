"""Time and peak memory of the batch-wise SVM on 40,000 slices of 9,012 features."""

import tempfile
import time

import numpy as np
import torch

from benchmarks.fresh import in_fresh_process
from benchmarks.measure import markdown_table
from benchmarks.stored import keep
from covnet.models import HeadSpec
from covnet.models.fitted import FeatureFile
from covnet.models.fitted.svm import LinearSVM

ROWS, WIDTH, BATCH = 40_000, 9_012, 500


def fit() -> tuple[float, float]:
    """Return the seconds that fitting takes, and the accuracy on new rows."""
    torch.manual_seed(0)
    labels = torch.arange(BATCH) % 2
    offset = (labels[:, None] - 0.5) * 0.06

    def draw() -> torch.Tensor:
        return (torch.randn(BATCH, WIDTH) + offset) / WIDTH**0.5

    head = LinearSVM(WIDTH, 2, HeadSpec("linear_svm"))
    with tempfile.TemporaryFile() as file:
        features = FeatureFile(file, WIDTH)
        while features.rows < ROWS:
            features.append(draw())
        start = time.perf_counter()
        head.fit(features, np.arange(ROWS) % 2, np.ones(2), seed=0)
    return time.perf_counter() - start, (head(draw()).argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    (seconds, accuracy), peak = in_fresh_process(fit)
    row = (f"{ROWS:,} × {WIDTH:,}", f"{seconds:.0f}", f"{accuracy:.3f}", f"{peak / 1e3:.2f}")
    keep("linear_svm", markdown_table(["features", "seconds", "accuracy", "peak GB"], [row]))
