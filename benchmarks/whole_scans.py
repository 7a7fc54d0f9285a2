"""Learning from whole scans against learning from slices, where few slices show the disease.

Each phantom volume has 20 slices. In a diseased one, two neighbouring slices have lesions. Both
heads get the same cached features of a frozen ResNet18. Each seed draws another split.
"""

import argparse
import json
from pathlib import Path
from statistics import mean

import numpy as np

import covnet
from benchmarks.fresh import scratch
from benchmarks.measure import markdown_table
from benchmarks.stored import keep
from covnet.data.phantom import draw_patient
from tests.scans import write_nifti

DEPTH, SIZE = 20, 96
HEADS = {"slices (logistic)": "logistic", "whole scans (attention)": "attention"}


def draw(root: Path, people: range) -> None:
    """Write the volumes."""
    for person in people:
        slices = draw_patient(person, diseased=False, slices=DEPTH, size=SIZE).slices
        if person % 2:
            at = np.random.default_rng(person).integers(DEPTH - 1)
            twin = draw_patient(person, diseased=True, slices=DEPTH, size=SIZE).slices
            slices[at : at + DEPTH // 10] = twin[at : at + DEPTH // 10]
        write_nifti(root / ("covid" if person % 2 else "normal") / f"{person}/ct.nii", slices)


def main() -> None:
    """Measure and store the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=150)
    people, rows = range(parser.parse_args().people), []
    with scratch() as folder:
        draw(folder / "scans", people)
        backbone = {"name": "resnet18", "frozen": True, "pooling": "avg"}
        data = {"name": "folder", "root": str(folder / "scans"), "open_lungs": "all"}
        common = {"model.backbone": backbone, "data": data | {"canvas.size": SIZE}}
        common |= {"report": {"audit": False, "errors": 0}, "wandb.mode": "disabled"}
        for name, kind in HEADS.items():
            found = []
            for seed in range(5):
                own = {"model.head.kind": kind, "seed_everything": seed, "data.seed": seed}
                run = covnet.train(common, own, overrides={"run_dir": folder / f"{kind}{seed}"})
                found.append(json.loads((run / "metrics.json").read_text())["patient"])
            values = ([each[key]["value"] for each in found] for key in ("auc", "accuracy"))
            rows.append([name, *(f"{mean(v):.3f} [{min(v):.3f}–{max(v):.3f}]" for v in values)])
    header = ["trained on", "AUC by patient", "accuracy by patient"]
    keep("whole_scans", markdown_table(header, rows))


if __name__ == "__main__":
    main()
