"""How often a model's saliency map peaks inside a lesion that people have marked.

The slices are those of the segmenter's test patients. The shipped segmenter has seen them, so
the one that `scripts.train_segmenter --hold-out` writes takes its place.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch

import covnet
from benchmarks.hospitals import COVID_CT, FLAGSHIP
from benchmarks.measure import markdown_table
from benchmarks.results import run
from benchmarks.stored import keep
from covnet.inference.predictor import Predictor
from covnet.segmentation import builtin_masker
from scripts.annotated import read_volumes

EVERY = 2


def main() -> None:
    """Measure and store the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("held_out", type=Path, help="the segmenter without the test patients")
    unseen = builtin_masker(parser.parse_args().held_out).unet.state_dict()
    volumes = [v for v in read_volumes(Path(os.environ["COVNET_DATA"])) if v.is_test]
    slices, masks = (torch.cat([getattr(v, key) for v in volumes]) for key in ("slices", "masks"))
    diseased = masks[:, 1].flatten(1).any(1)
    slices, masks = slices[diseased][::EVERY], masks[diseased][::EVERY].flatten(2)
    by_chance = (masks[:, 1].sum(1) / masks[:, 0].sum(1).clamp_min(1)).mean()
    rows = [["a random point of the lungs", "", f"{100 * by_chance:.0f} %"]]
    model = covnet.load(run(COVID_CT.format(FLAGSHIP)))
    assert isinstance(model, Predictor)
    model.network.unet.load_state_dict(unseen)
    maps = [model.explain(one, "covid").maps for one in slices]
    for key in maps[0]:
        hits = [own[1, heat[key].argmax()] for own, heat in zip(masks, maps, strict=True)]
        rows.append(["flagship", key, f"{100 * np.mean(hits):.0f} %"])
    keep(
        "saliency",
        markdown_table(["model", "branch", f"peaks in a lesion, of {len(slices)} slices"], rows),
    )


if __name__ == "__main__":
    main()
