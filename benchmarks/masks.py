"""Accuracy and speed of the classical lung masks, on one thread.

COVNET_DATA=data python -m benchmarks.masks
"""

import os
import time
from pathlib import Path

import cv2
import pandas as pd
import torch

from benchmarks.clustering import cluster_validity
from benchmarks.measure import markdown_table
from benchmarks.stored import keep
from covnet.evaluation.overlap import overlap, overlap_scores
from covnet.imaging import Canvas, read_mask, read_scan
from covnet.segmentation import fuzzy_lungs, threshold_lungs


def image_files(folder: Path) -> list[Path]:
    """The image files under a folder."""
    return sorted(file for file in folder.rglob("*") if file.suffix in {".png", ".jpg"})


def main() -> None:
    """Store the masks' Dice and time, and the clusters' validity."""
    data = Path(os.environ.get("COVNET_DATA", "data"))
    test = data / "lesions" / "test"
    images = image_files(test / "images")
    if not images:
        raise SystemExit(f"No images in {test / 'images'}. Set COVNET_DATA.")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    slices = [read_scan(image).slices for image in images]
    truths = [read_mask(next((test / "lungs").glob(f"{image.stem}.*"))) for image in images]
    batch = torch.cat([Canvas(224)(image) for image in slices])

    rows = []
    for find in (threshold_lungs, fuzzy_lungs):
        counts = pd.DataFrame(
            overlap(find(image).squeeze(), truth.squeeze())
            for image, truth in zip(slices, truths, strict=True)
        )
        start = time.process_time()
        find(batch)
        milliseconds = 1000 * (time.process_time() - start) / len(batch)
        dice = overlap_scores(counts)["dice"].mean(), overlap_scores(counts.sum())["dice"]
        rows.append([f"`{find.__name__}`", *(f"{d:.3f}" for d in dice), f"{milliseconds:.1f}"])
    header = ["function", "Dice per slice", "Dice pooled", "ms a slice at 224²"]
    keep("masks", markdown_table(header, rows))
    validity = cluster_validity(batch).round(3)
    keep("masks_clusters", markdown_table(list(validity), validity.astype(str).to_numpy().tolist()))


if __name__ == "__main__":
    main()
