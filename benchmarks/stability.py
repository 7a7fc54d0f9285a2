"""How many of VGG16's answers change when a test slice changes a little.

The reason that the first paper gives for Hu moments is such stability. Each model is trained end to
end on one fold of SARS-CoV-2, by patient, which needs a GPU. Runs are kept in `runs/results/`.
"""

from functools import partial

import kornia.geometry.transform as T
import torch
from torch import Tensor

import covnet
from benchmarks.measure import markdown_table
from benchmarks.results import run
from benchmarks.stored import keep
from covnet.config.settings import Settings
from covnet.inference.predictor import Predictor
from covnet.inference.runtime import Runtime

CARD = "train --config vgg16_hu.yaml"
MODELS = {
    "VGG16": f"{CARD} --model.branches.hu=null",
    "VGG16 + Hu": CARD,
    "VGG16 + texture": f"{CARD} --model.branches.hu=null --model.branches.texture={{}}",
}


def moved(slices: Tensor, degrees: float = 0, zoom: float = 1, shift: float = 0) -> Tensor:
    """Return slices that are turned and scaled about their centre, and shifted sideways."""
    side = slices.size(-1)
    values = [shift * side, 0], [(side - 1) / 2] * 2, [zoom] * 2, degrees
    matrix = T.get_affine_matrix2d(*(torch.tensor([value]).float() for value in values))
    return T.warp_affine(slices, matrix[:, :2].expand(len(slices), 2, 3), (side, side))


CHANGES = {
    "turned by 15°": partial(moved, degrees=15),
    "turned by 90°": partial(moved, degrees=90),
    "scaled by 0.8": partial(moved, zoom=0.8),
    "shifted by 10 %": partial(moved, shift=0.1),
    "noise of 5 %": lambda slices: (slices + 0.05 * torch.randn_like(slices)).clamp(0, 1),
}


def main() -> None:
    """Measure and store the table."""
    runtime, cohort = Runtime.choose(), Settings(["vgg16_hu.yaml"]).data.cohort
    tested = cohort.rows("test")
    torch.manual_seed(0)
    slices = cohort.layers(tested)
    versions, rows = [slices, *(change(slices) for change in CHANGES.values())], []
    for name, command in MODELS.items():
        model = covnet.load(run(command))
        assert isinstance(model, Predictor)
        runtime.place(model)
        with runtime.inference():
            plain, *others = (
                torch.cat([model.network(x.to(runtime.device)) for x in own.split(64)]).argmax(1)
                for own in versions
            )
        accuracy = (plain.cpu() == cohort.labels[tested]).float().mean()
        changed = (f"{100 * (other != plain).float().mean():.1f} %" for other in others)
        rows.append([name, f"{accuracy:.3f}", *changed])
    keep("stability", markdown_table(["model", "accuracy", *CHANGES], rows), runtime.device)


if __name__ == "__main__":
    main()
