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
from covnet.evaluation.overlap import overlap, overlap_scores
from covnet.imaging import Canvas, read_mask, read_scan
from covnet.segmentation import fuzzy_lungs, has_lungs, threshold_lungs


def image_files(folder: Path) -> list[Path]:
    """The image files under a folder."""
    return sorted(file for file in folder.rglob("*") if file.suffix in {".png", ".jpg"})


def main() -> None:
    """Print the masks' Dice and time, the clusters' validity, and how often lungs are found."""
    data = Path(os.environ.get("COVNET_DATA", "data"))
    test = data / "lesions" / "test"
    images = image_files(test / "images")
    if not images:
        raise SystemExit(f"No images in {test / 'images'}. Set COVNET_DATA.")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    slices = [read_scan(image).slices for image in images]
    truths = [read_mask(next((test / "lungs").glob(f"{image.stem}.*"))) for image in images]
    batch = torch.cat([Canvas(224)(one) for one in slices])

    for find in (threshold_lungs, fuzzy_lungs):
        counts = pd.DataFrame(
            overlap(find(one).squeeze(), truth.squeeze())
            for one, truth in zip(slices, truths, strict=True)
        )
        start = time.process_time()
        find(batch)
        milliseconds = 1000 * (time.process_time() - start) / len(batch)
        print(
            f"{find.__name__}: Dice {overlap_scores(counts)['dice'].mean():.3f} per slice, "
            f"{overlap_scores(counts.sum())['dice']:.3f} pooled; {milliseconds:.1f} ms at 224²"
        )

    print(cluster_validity(batch).round(3).to_string(index=False))

    for name in ("lesions/train/images", "lesions/test/images", "sars-cov-2", "covid-ct"):
        found = [has_lungs(read_scan(file).slices) for file in image_files(data / name)]
        print(f"{name}: lungs found in {sum(found)} of {len(found)} images")


if __name__ == "__main__":
    main()
