"""The flagship on thin-slice DICOM studies: one study, two cores against one, and a cohort.

The studies are phantoms of 300 slices that lie 1 mm apart, and every cache is cold. With
COVNET_DATA, the first table also has a real study.
"""

import argparse
import logging
import os
import resource
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch
import torchvision

import covnet
from benchmarks.fresh import clock, in_fresh_process, scratch
from benchmarks.measure import markdown_table, seconds
from benchmarks.stored import keep
from covnet.commands import predict as command
from covnet.data.module import SliceData
from covnet.data.sets import Folder
from covnet.data.store.slices import SliceStore
from covnet.process import workers
from tests.runs import phantom_hu
from tests.scans import write_dicom

DEPTH, DRAWN = 300, 60
LABELS = ("normal", "covid")


def write_studies(root: Path, count: int, side: int) -> Path:
    """Write studies and their table. Each drawn slice is repeated with fresh noise."""

    def write(number: int) -> None:
        drawn = phantom_hu(number, diseased=number % 2 == 1, slices=DRAWN, size=side)
        hu = drawn.repeat(DEPTH // DRAWN, 0)
        hu += np.random.default_rng(number).integers(-8, 9, hu.shape, np.int16)
        write_dicom(root / f"study{number}", hu, spacing=(1, 360 / side, 360 / side))

    list(workers.mapped(write, range(count), lambda _, reason: sys.exit(reason), at_most=count))
    rows = [(f"study{number}", LABELS[number % 2]) for number in range(count)]
    pd.DataFrame(rows, columns=["path", "label"]).to_csv(root / "labels.csv", index=False)
    return root


def on_cores(count: int) -> None:
    """Confine this process and its children to some cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    torch.set_num_threads(count)


def predict(model: Path, phantom: Path) -> list[list[str]]:
    """Time `predict` on one core, from finding the files to the answer."""
    on_cores(1)
    network = torchvision.models.resnet50().eval().to(memory_format=torch.channels_last)
    batch = torch.rand(4, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        one_pass = seconds(lambda: network(batch), budget=3) / len(batch)
    rows, spent = [["ResNet50, one pass in float32", "", f"{1e3 * one_pass:.1f}", "1"]], Counter()
    clock(spent, "all", command, "for_each_scan")
    cases = {
        "default settings": (phantom, {}),
        "`--precision 32-true`": (phantom, {"precision": "32-true"}),
        "`--all_slices`": (phantom, {"all_slices": True}),
    }
    if root := os.environ.get("COVNET_DATA"):
        cases["a real study of 30 slices, 8 mm apart"] = Path(root, "dicom"), {}
    for name, (study, options) in cases.items():
        spent.clear()
        answers = covnet.predict(model, study, accelerator="cpu", **options).slices["predicted"]
        per_slice = spent["all"] / len(answers)
        rows.append(
            [name, answers.count(), f"{1e3 * per_slice:.1f}", f"{per_slice / one_pass:.2f}"]
        )
    return rows


def study_table() -> str:
    """Set one 512² study against ResNet50."""
    with scratch() as folder:
        settings = {"data.people": 15, "data.depth": 2, "run_dir": folder / "run"}
        model, _ = in_fresh_process(train, "data/phantoms.yaml", settings)
        rows, _ = in_fresh_process(predict, model[0], write_studies(folder, 1, 512) / "study0")
    return markdown_table(["work", "slices scored", "ms per slice", "ResNet50 passes"], rows)


def fill(root: Path, cores: int) -> float:
    """Return the seconds from the folder to a full cache of slices."""
    on_cores(cores)
    data, started = Folder(str(root)), time.perf_counter()
    SliceStore(data.found.items, data.needs(data.classes), data.reading).fill()
    return time.perf_counter() - started


def cores_table(count: int = 32, rounds: int = 3) -> str:
    """Fill a cold cache from 512² studies on one core and on two, in turns. Take the medians."""
    found: dict[int, list[float]] = {1: [], 2: []}
    with scratch() as folder:
        write_studies(folder, count, 512)
        for cores in [1, 2] * rounds:
            with scratch():
                found[cores].append(in_fresh_process(fill, folder, cores)[0])
    times = list(map(median, found.values()))
    rows = [(n, f"{t / count:.2f}", f"{times[0] / t:.2f}×") for n, t in enumerate(times, 1)]
    return markdown_table(["cores", "seconds per study", "speed-up"], rows)


def train(data: str, settings: dict[str, object]) -> tuple[Path, Counter[str], float]:
    """Train, test and report. Return the run, each stage's seconds, and a worker's peak MB."""
    logging.basicConfig(format="%(relativeCreated)8.0f ms  %(message)s")
    logging.getLogger("covnet").setLevel(logging.INFO)
    spent: Counter[str] = Counter()
    clock(spent, "read the headers", SliceData, "listing")
    clock(spent, "all", covnet, "train")
    run = covnet.train("flagship.yaml", data, overrides=settings)
    return run, spent, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6


def cohort_table(sizes: list[int], side: int) -> str:
    """Train with default settings at the usual size and at a larger one."""
    columns = []
    for size in sizes:
        with scratch() as folder:
            settings = {
                "data.root": write_studies(folder / "scans", size, side),
                "run_dir": folder / "run",
            }
            (run, spent, worker), peak = in_fresh_process(train, "data/folder.yaml", settings)
            cache = sum(file.stat().st_size for file in (folder / "cache").rglob("*.entry"))
            used = len(pd.read_csv(run / "split.csv"))
        columns.append(
            {
                "slices that count, per study": used / size,
                "time, ms per slice": 1e3 * spent["all"] / size / DEPTH,
                "of which headers": 1e3 * spent["read the headers"] / size / DEPTH,
                "cache, MB per study": cache / size / 1e6,
                "peak memory, GB": peak / 1e3,
                "largest reading process, GB": worker / 1e3,
            }
        )
    small, large = columns
    rows = [(k, f"{small[k]:.2f}", f"{large[k]:.2f}", f"{large[k] / small[k]:.2f}") for k in small]
    return markdown_table(["", *(f"{size:,} studies" for size in sizes), "ratio"], rows)


def main() -> None:
    """Measure and store the tables."""
    names = ["study", "cores", "cohort"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=names, default=names)
    parser.add_argument("--sizes", type=int, nargs=2, default=[20, 200])
    parser.add_argument("--side", type=int, default=256, help="a study takes 40 MB at 256²")
    args = parser.parse_args()
    tables = {"study": study_table, "cores": cores_table}
    tables["cohort"] = lambda: cohort_table(args.sizes, args.side)
    for name in args.tables:
        keep(f"scale_{name}", tables[name]())


if __name__ == "__main__":
    main()
