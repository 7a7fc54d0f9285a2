"""Each stage's time per slice, and peak memory, at the usual size and at ten times that.

The slices are distinct phantoms in class folders without patient ids, and the cache is cold. The
recipe is the frozen one, with the small CNN (7,744 features) in place of VGG16, for two epochs.
"""

import argparse
from collections import Counter
from pathlib import Path

from PIL import Image
from pytorch_lightning import Trainer

import covnet
from benchmarks.fresh import clock, in_fresh_process, scratch
from benchmarks.measure import hardware, markdown_table
from covnet.data import assembly, module
from covnet.data.phantom import draw_patient
from covnet.data.splits import Splitter
from covnet.data.store import SliceStore
from covnet.evaluation.results import Results
from covnet.training.classifier import Classifier
from covnet.workflows import run as running

DEPTH = 20


def draw(root: Path, size: int) -> None:
    """Write the pictures."""
    for person in range(size // DEPTH):
        folder = root / ("covid" if person % 2 else "normal")
        folder.mkdir(parents=True, exist_ok=True)
        slices = draw_patient(person, diseased=person % 2 == 1, slices=DEPTH).slices
        for index, pixels in enumerate(slices):
            Image.fromarray(pixels).save(folder / f"{person * DEPTH + index}.png", compress_level=1)


def run(folder: Path) -> Counter[str]:
    """Train and test, and return each stage's seconds."""
    spent: Counter[str] = Counter()
    clock(spent, "list the files", module.SliceData, "listing")
    clock(spent, "decode", SliceStore, "fill")
    clock(spent, "tell who is who", assembly, "name_patients")
    clock(spent, "split", Splitter, "parts")
    clock(spent, "features and scaling", Classifier, "on_fit_start")
    clock(spent, "train", Trainer, "fit")
    clock(spent, "test", running, "score")
    clock(spent, "metrics and report", Results, "write")
    settings = {"model.backbone.name": "small_cnn", "trainer.max_epochs": 2}
    places = {"data.root": folder / "scans", "run_dir": folder / "run"}
    covnet.train("vgg16_hu.yaml", "frozen.yaml", "data/folder.yaml", overrides=settings | places)
    spent["train"] -= spent["features and scaling"]
    return spent


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=[2500, 25000])
    sizes = parser.parse_args().sizes
    columns = []
    for size in sizes:
        with scratch() as folder:
            draw(folder / "scans", size)
            spent, peak = in_fresh_process(run, folder)
        columns.append({f"{stage}, ms a slice": 1e3 * s / size for stage, s in spent.items()})
        columns[-1]["peak memory, GB"] = peak / 1e3
    small, large = columns
    rows = [(k, f"{small[k]:.3f}", f"{large[k]:.3f}", f"{large[k] / small[k]:.2f}") for k in small]
    print(f"\n{hardware()}\n")
    print(markdown_table(["stage", *(f"{size:,} slices" for size in sizes), "ratio"], rows))


if __name__ == "__main__":
    main()
