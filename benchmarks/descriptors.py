"""Measure the descriptors beside their references: python -m benchmarks.descriptors --help.

With COVNET_DATA set it times real slices and also measures agreement; without, generated textures.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import cv2
import mahotas.features
import mahotas.features.surf
import numpy as np
import skimage.measure
import torch
import torchvision
from torch import Tensor, nn

from benchmarks.measure import markdown_table, peak_megabytes, seconds
from benchmarks.stored import keep
from covnet.descriptors import DAISY, HOG, LBP, SFTA, SURF, HuMoments, NHr, Texture
from covnet.inference.runtime import Runtime
from tests.descriptors import real_slices, references
from tests.descriptors.images import textures
from tests.descriptors.repeatability import quarter_turn

BATCH, SIZE = 32, 224
Library = Callable[[np.ndarray], object]


@dataclass
class Case:
    """One row: our module, the reference on float images, and peers on 8-bit ones."""

    name: str
    label: str
    module: nn.Module
    reference: tuple[str, Library]
    peers: dict[str, Library] = field(default_factory=dict)
    size: int = SIZE


def skimage_hu(image: np.ndarray) -> np.ndarray:
    """Compute Hu moments with scikit-image."""
    central = skimage.measure.moments_central(image)
    return skimage.measure.moments_hu(skimage.measure.moments_normalized(central))


def mahotas_surf(image: np.ndarray) -> np.ndarray:
    """Run mahotas over as many octaves and layers as ours, at the same sampling step."""
    return mahotas.features.surf.surf(references.grey_levels(image), 3, 4, 1, max_points=24)


def opencv_hog() -> dict[str, Library]:
    """Return OpenCV's HOG, which has other votes and so other values, if this build has it."""
    if not hasattr(cv2, "HOGDescriptor"):
        return {}
    return {"OpenCV": cv2.HOGDescriptor((SIZE, SIZE), (28, 28), (14, 14), (14, 14), 9).compute}


def opencv_daisy(size: int) -> dict[str, Library]:
    """Return OpenCV's DAISY at the same two points, if this build has the contributed modules."""
    if not hasattr(cv2, "xfeatures2d"):
        return {}
    points = [cv2.KeyPoint(size * share, size / 2, 1) for share in (0.25, 0.75)]
    return {"OpenCV": partial(cv2.xfeatures2d.DAISY_create().compute, keypoints=points)}


def cases() -> list[Case]:
    """List everything that is timed."""
    mahotas_lbp = partial(mahotas.features.lbp, radius=1, points=8)
    # At this step scikit-image describes one point: the least work it can be asked for.
    skimage_daisy = ("scikit-image", partial(references.daisy, step=SIZE))
    return [
        Case("hu", "Hu", HuMoments(False), ("OpenCV", references.hu), {"scikit-image": skimage_hu}),
        Case("hog", "HOG", HOG(), ("scikit-image", references.hog), opencv_hog()),
        Case("lbp", "LBP", LBP(), ("scikit-image", references.lbp), {"mahotas": mahotas_lbp}),
        *(
            Case(
                "daisy",
                f"DAISY, 2 points, {n}²",
                DAISY(grid=(1, 2)),
                skimage_daisy,
                opencv_daisy(n),
                n,
            )
            for n in (64, SIZE)
        ),
        Case(
            "daisy",
            "DAISY, 49 points",
            DAISY(),
            ("scikit-image", partial(references.daisy, step=32)),
        ),
        Case("sfta", "SFTA", SFTA(), ("NumPy", references.sfta)),
        Case("surf", "SURF", SURF(), ("mahotas", mahotas_surf)),
        Case("nhr", "NHr", NHr(), ("NumPy", references.nhr)),
    ]


def forward_and_backward(modules: list[nn.Module], x: Tensor) -> None:
    """Take the gradient of each module's squared values with respect to the images."""
    for module in modules:
        module(x.detach().requires_grad_()).square().sum().backward()


def speed_row(case: Case, batch: Tensor, device: torch.device) -> list[str]:
    """Time one case. Other libraries always run on the CPU, an image at a time."""
    images = np.stack([cv2.resize(image, (case.size,) * 2) for image in batch[:, 0].numpy()])
    levels = references.grey_levels(images)
    x = torch.from_numpy(images)[:, None].to(device)
    forward, both = partial(case.module, x), partial(forward_and_backward, [case.module], x)

    def run(library: Library, inputs: np.ndarray) -> Callable[[], object]:
        return lambda: [library(image) for image in inputs]

    name, reference = case.reference[0], run(case.reference[1], images)
    # In turns, so that a machine whose speed drifts slows all three alike.
    rounds = [
        (seconds(forward, device), seconds(reference), seconds(both, device)) for _ in range(3)
    ]
    ours, theirs, with_backward = np.median(rounds, 0)
    peers = [(seconds(run(library, levels)), peer) for peer, library in case.peers.items()]
    return [
        case.label,
        f"{1e3 * ours:.1f}",
        f"{name} {1e3 * theirs:.1f}",
        f"{theirs / ours:.1f}×",
        ", ".join(f"{peer} {1e3 * time:.1f}" for time, peer in peers) or "none",
        f"{1e3 * with_backward:.0f} ({theirs / with_backward:.2g}×)",
        " / ".join(f"{peak_megabytes(work, device):.0f}" for work in (forward, both)),
        f"{peak_megabytes(reference):.0f}",
    ]


def training_table(batch: Tensor, device: torch.device) -> str:
    """Set some descriptors against a ResNet50 training step with random weights.

    They are timed apart, as their cost is less than the step's own variation.
    """
    x, labels = batch.to(device), torch.arange(len(batch), device=device) % 2
    network = torchvision.models.resnet50(num_classes=2)
    network.to(device, memory_format=torch.channels_last)
    colour = x.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(network.parameters())
    modules = [HuMoments(), HOG(), LBP()]

    def train() -> None:
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(colour), labels).backward()
        optimiser.step()

    step = seconds(train, device)
    works = {
        "Hu, HOG and LBP": lambda: [module(x) for module in modules],
        "the same, with a gradient for the images": partial(forward_and_backward, modules, x),
        "texture": partial(Texture(), x, (x < 0.5).float()),
    }
    times = {"ResNet50 training step, float32": step}
    times |= {label: seconds(work, device) for label, work in works.items()}
    rows = [(label, f"{1e3 * t:.1f}", f"{100 * t / step:.1f} %") for label, t in times.items()]
    return markdown_table(["work", "ms", "share of the step"], rows)


def agreement_table(root: Path, names: list[str]) -> str:
    """Find the largest difference from each reference over real slices of each kind."""
    slices = {kind: real_slices.read(root, kind, BATCH) for kind in real_slices.KINDS}

    def cell(name: str, kind: str) -> str:
        if name == "surf":
            return f"{100 * torch.cat([quarter_turn(x) for x in slices[kind]]).mean():.0f} % repeat"
        if not real_slices.applies(name, kind):
            return "no reference"
        return f"{real_slices.largest_difference(name, slices[kind]):.0e}"

    rows = [[name, *(cell(name, kind) for kind in slices)] for name in names]
    return markdown_table(["descriptor", *slices], rows)


def main() -> None:
    """Measure and store the tables that the command line asks for."""
    tables = ["speed", "training", "agreement"]
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(dict.fromkeys(case.name for case in cases()))
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--threads", type=int, default=1, help="default: 1, as the references use")
    parser.add_argument("--accelerator", default="auto", help="auto, cpu or gpu")
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    cv2.setNumThreads(options.threads)
    # As in training. Deterministic cuBLAS needs this setting.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    root = os.environ.get("COVNET_DATA")
    if root:
        batch = torch.cat(real_slices.read(Path(root), "whole", BATCH))
    else:
        batch = textures(BATCH, SIZE, SIZE, blur=3)

    device = Runtime.choose(options.accelerator).device
    if "speed" in options.tables:
        header = ["descriptor", "forward, ms", "reference, ms", "speed-up", "peer, ms"]
        header += ["with backward, ms", "peak MB, forward / with backward", "reference's MB"]
        rows = [speed_row(case, batch, device) for case in cases() if case.name in options.only]
        keep("descriptors_speed", markdown_table(header, rows), device)
    if "training" in options.tables:
        keep("descriptors_training", training_table(batch, device), device)
    if "agreement" in options.tables and root:
        keep("descriptors_agreement", agreement_table(Path(root), options.only))


if __name__ == "__main__":
    main()
