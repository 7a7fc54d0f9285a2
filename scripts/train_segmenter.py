"""Train the segmenter that ships with covnet, on `medseg/` and `lesions/` under COVNET_DATA.

The first stage leaves the test patients out. The second continues from it on everyone.
"""

import argparse
import os
from pathlib import Path

import torch
from tqdm import tqdm

from covnet.imaging import Canvas
from covnet.segmentation import Masker, UNet, UNetSpec
from covnet.segmentation.inference.weights_file import BUILTIN_WEIGHTS, Weights, write_weights
from covnet.storage.atomic import atomic_path
from scripts.annotated import read_images, read_volumes
from scripts.sampling import Sampler
from scripts.unet_stage import CLOSE_UP_SIDE, SCOUT_SIDE, Stage, train
from scripts.view_stage import fit_views

UNET = UNetSpec(encoder="resnet18.a1_in1k", depth=4, width=16, dropout=0)
VIEW_BATCHES = 500

STAGES = (
    Stage(
        "held-out",
        with_test_patients=False,
        steps=10_000,
        rate=3e-3,
        warm_up=300,
        cool_down=10_000,
        fixed_statistics_from=7_500,
    ),
    Stage(
        "everyone",
        with_test_patients=True,
        steps=5_200,
        rate=1.5e-3,
        warm_up=156,
        cool_down=5_200,
        fixed_statistics_from=3_900,
        base_weight=2,
    ),
)


def main() -> None:
    """Train the stages that are not finished yet, and write the weights."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--hold-out",
        type=Path,
        metavar="FILE",
        help="stop after the first stage and write its weights here, not into the package",
    )
    parser.add_argument(
        "--stages",
        type=Path,
        default=Path("runs/segmenter"),
        metavar="FOLDER",
        help="keeps each finished stage, which is then not trained again (default: %(default)s)",
    )
    arguments = parser.parse_args()
    data = Path(os.environ.get("COVNET_DATA", "data"))
    if not (data / "medseg").is_dir() or not (data / "lesions").is_dir():
        raise SystemExit(f"{data} lacks medseg/ or lesions/. Set COVNET_DATA.")
    all_volumes, all_images = read_volumes(data), read_images(data)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    unet = UNet(UNET)

    for seed, stage in enumerate(STAGES[:1] if arguments.hold_out else STAGES, start=1):
        volumes, images = (
            [scan for scan in scans if stage.with_test_patients or not scan.is_test]
            for scans in (all_volumes, all_images)
        )
        file = arguments.stages / f"{stage.name}.pt"
        if not file.exists():
            torch.manual_seed(seed)
            sampler = Sampler(volumes, images, seed, stage.base_weight)
            losses = train(unet, sampler, stage)
            for loss in (bar := tqdm(losses, stage.name, stage.steps, mininterval=10)):
                bar.set_postfix(loss=loss, refresh=False)
            with atomic_path(file) as scratch:
                torch.save(unet.state_dict(), scratch)
        unet.load_state_dict(torch.load(file, weights_only=True))

    torch.manual_seed(0)
    views = fit_views(unet.eval(), Sampler(volumes, images, 0), volumes, VIEW_BATCHES)
    masker = Masker(unet, Canvas(CLOSE_UP_SIDE), SCOUT_SIDE)
    write_weights(Weights(masker, views), arguments.hold_out or BUILTIN_WEIGHTS)


if __name__ == "__main__":
    main()
