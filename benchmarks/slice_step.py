"""What `data.slice_step` costs in accuracy, on a real thin-slice volume and on phantoms.

The real volume is MedSeg's third, with 418 slices that lie about 0.7 mm apart. Set COVNET_DATA.
Its table gives the worst case over all first slices that a step could start from.
"""

import json
import os
from pathlib import Path

import numpy as np
from scipy import ndimage

import covnet
from benchmarks.fresh import scratch
from benchmarks.measure import markdown_table
from benchmarks.stored import keep
from covnet.data.phantom import draw_patient
from covnet.evaluation.summary import metric_text
from covnet.imaging import read_mask
from tests.scans import write_nifti

STEPS = (0, 2.5, 5, 7.5)
PEOPLE, DEPTH, SIZE, SPACING = 100, 240, 96, 1.25
QUIET = {"report": {"audit": False, "errors": 0}, "wandb.mode": "disabled"}


def real_table(root: Path, folder: Path) -> str:
    """Thin the answers of a flagship that was trained on COVID-CT, and the published masks."""
    name = "patient_2/volume_3.nii.gz"
    scan = covnet.read_scan(root / "images" / name)
    lungs, lesions = (read_mask(root / k / name, scan).numpy() > 0 for k in ("lungs", "lesions"))
    parts, count = ndimage.label(lesions, np.ones((3, 3, 3)))
    sizes = np.bincount(parts.ravel())[1:]
    settings = {"run_dir": folder, "data.slice_step": 0, "test": False}
    run = covnet.train("flagship.yaml", "data/covid_ct.yaml", QUIET, overrides=settings)
    answers = covnet.predict(run, root / "images" / name).slices["p_covid"].to_numpy()
    rows = []
    for step in STEPS:
        stride = max(int(step / scan.spacing[0] + 0.01), 1)
        taken = [slice(first, None, stride) for first in range(stride)]
        missed = [np.setdiff1d(np.arange(count), parts[some] - 1) for some in taken]
        measures = [
            (np.nanmean(answers[some]), lesions[some].sum() / lungs[some].sum()) for some in taken
        ]
        low, high = np.min(measures, 0), np.max(measures, 0)
        rows.append(
            [
                step,
                f"{low[0]:.3f} to {high[0]:.3f}",
                f"{100 * low[1]:.1f} to {100 * high[1]:.1f} %",
                f"{max(map(len, missed))} of {count}",
                f"{100 * max(sizes[some].sum() for some in missed) / sizes.sum():.2f} %",
            ]
        )
    header = ["step, mm", "scan's probability", "lesion share", "lesions missed", "their volume"]
    return markdown_table(header, rows)


def draw(root: Path) -> None:
    """Write volumes in which the disease reaches over 2.5 to 40 mm."""
    for person in range(PEOPLE):
        slices = draw_patient(person, diseased=False, slices=DEPTH, size=SIZE).slices
        if person % 2:
            rng = np.random.default_rng(person)
            reach = rng.integers(2, 33)
            ill = slice(at := rng.integers(DEPTH - reach), at + reach)
            slices[ill] = draw_patient(person, diseased=True, slices=DEPTH, size=SIZE).slices[ill]
        path = root / ("covid" if person % 2 else "normal") / f"{person}/ct.nii"
        write_nifti(path, slices, spacing=(SPACING, 3.5, 3.5))


def phantom_table(folder: Path) -> str:
    """Cross-validate an attention head over a frozen ResNet18 at each step."""
    draw(folder / "scans")
    model = {"backbone": {"name": "resnet18", "frozen": True, "pooling": "avg"}}
    data = {"name": "folder", "root": str(folder / "scans"), "canvas.size": SIZE}
    common, rows = {"model": model | {"head.kind": "attention"}, "data": data}, []
    for step in STEPS:
        own = {"data.slice_step": step, "run_dir": folder / f"step{step}"}
        metrics = json.loads(
            (covnet.crossval(common, QUIET, overrides=own) / "metrics.json").read_text()
        )
        found = (metric_text(metrics["patient"][name]) for name in ("auc", "accuracy"))
        rows.append([step, metrics["counts"]["slices"] // PEOPLE, *found])
    return markdown_table(["step, mm", "slices per scan", "AUC by patient", "accuracy"], rows)


def main() -> None:
    """Measure and store the tables."""
    with scratch() as folder:
        if root := os.environ.get("COVNET_DATA"):
            keep("step_real", real_table(Path(root, "medseg"), folder / "run"))
        keep("step_phantoms", phantom_table(folder))


if __name__ == "__main__":
    main()
