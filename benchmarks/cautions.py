"""How often `predict` gives a plain answer, a caution or none.

Each source is shown to the flagship that was trained on the other two. The other inputs are
shown to the mean of those three models.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from torchvision.utils import save_image

import covnet
from benchmarks.fresh import scratch
from benchmarks.hospitals import FLAGSHIP, LEFT_OUT
from benchmarks.measure import markdown_table
from benchmarks.results import run
from benchmarks.segmenter import Benchmark
from benchmarks.stored import keep

SAMPLE = 200


def shares(model: Path, files: Sequence[Path]) -> list[str]:
    """Return the number of inputs, and the shares with a plain answer, a caution and none."""
    files = list(pd.Series(files).sample(min(len(files), SAMPLE), random_state=0))
    answers = covnet.predict(model, *files)
    cautioned = int((answers.scans["caution"] != "").sum())
    counts = len(answers.scans) - cautioned, cautioned, len(answers.failures)
    return [str(len(files)), *(f"{100 * count / len(files):.1f} %" for count in counts)]


def main() -> None:
    """Measure and store the table."""
    data, folds, rows = Path(os.environ["COVNET_DATA"]), run(LEFT_OUT.format(FLAGSHIP)), []
    for fold in sorted(folds.glob("fold-*")):
        table = pd.read_csv(fold / "predictions.csv")
        rows.append([f"`{table['source'][0]}`", *shares(fold, [data / p for p in table["path"]])])
    rows.append(["`covid-ct-md`", *shares(folds, sorted(data.glob("covid-ct-md/*/*/*.jpg")))])
    with scratch() as folder:
        for name, images in Benchmark(data).wrong_inputs():
            files = []
            for image in images:
                files.append(folder / f"{name} {len(files)}.png")
                save_image(image, files[-1])
            rows.append([name, *shares(folds, files)])
    keep(
        "cautions",
        markdown_table(["inputs", "number", "plain answer", "caution", "no answer"], rows),
    )


if __name__ == "__main__":
    main()
