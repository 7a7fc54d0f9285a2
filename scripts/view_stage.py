"""Fitting the classifier of views on the features of a trained U-Net."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covnet.imaging import resize
from covnet.segmentation import MaskAugmentation, UNet
from covnet.segmentation.inference.views import VIEWS, describe, view_classifier
from scripts.annotated import Annotated
from scripts.drawings import as_published, draw_clutter, draw_head
from scripts.sampling import SIDE, Sampler
from scripts.unet_stage import SCOUT_SIDE
from scripts.wrong_views import reformat, rewindow, scramble

_BATCH = 16
# Of the batches.
_SHARES = {"chest": 0.48, "reformat": 0.12, "window": 0.12, "other": 0.28}
_STEPS = 1500
_MIN_LUNG = 0.01

_ANY = MaskAugmentation(size=SCOUT_SIDE, close_up=0.5, turn=0.3, zoom=(0.7, 1.2), dome=0)
_UPRIGHT = MaskAugmentation(size=SCOUT_SIDE, close_up=0.4, turn=0, zoom=(0.8, 1.1), dome=0)
_SAME_WINDOW = MaskAugmentation(
    size=SCOUT_SIDE, close_up=0.4, turn=0.2, zoom=(1, 1.3), dome=0, paint=0, window=0, noise=0.04
)


def fit_views(
    unet: UNet, sampler: Sampler, volumes: list[Annotated], batches: int
) -> nn.Sequential:
    """Return a classifier that is fitted on about that many batches of made-up views."""
    described, labelled = [], []
    for label, view in enumerate(VIEWS):
        for _ in range(max(round(_SHARES[view] * batches), 1)):
            examples = _examples(view, sampler, volumes).split(1)
            slices = torch.cat([_coarsen(sampler.rng, example) for example in examples])
            with torch.no_grad():
                described.append(describe(unet, slices)[1])
            labelled.append(torch.full((len(slices),), label))
    features, labels = torch.cat(described), torch.cat(labelled)

    classifier = view_classifier(features.shape[1])
    optimizer = torch.optim.AdamW(classifier.parameters(), lr=2e-3, weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    for rows in torch.randint(len(labels), (_STEPS, 256)):
        optimizer.zero_grad()
        F.cross_entropy(classifier(features[rows]), labels[rows], label_smoothing=0.02).backward()
        optimizer.step()
        schedule.step()
    return classifier.eval()


def _coarsen(rng: np.random.Generator, image: Tensor) -> Tensor:
    """Sometimes lower the resolution, or thick slices would give their reformats away by blur."""
    if rng.random() < 0.6:
        return image
    height, width = (rng.uniform(36, 80) * rng.uniform(0.8, 1.25, 2)).astype(int).tolist()
    if rng.random() < 0.5:
        small = resize(image, (height, width))
    else:
        small = F.interpolate(image, (height, width), mode="nearest-exact")
    return resize(small, (SCOUT_SIDE, SCOUT_SIDE))


def _examples(view: str, sampler: Sampler, volumes: list[Annotated]) -> Tensor:
    rng = sampler.rng

    def made(make: Callable[..., Tensor], augmentation: MaskAugmentation) -> Tensor:
        chosen = rng.integers(len(volumes), size=_BATCH)
        layers = torch.stack([make(rng, volumes[number], SIDE) for number in chosen])
        slices: Tensor = augmentation(layers[:, :1], layers[:, 1:])[0]
        return slices

    if view == "chest":
        slices, masks = sampler.batch(_BATCH, _ANY)
        return slices[masks[:, 0].mean((1, 2)) > _MIN_LUNG]
    if view == "other":
        images = [draw(rng, SCOUT_SIDE) for draw in [draw_head] * 3 + [draw_clutter] * 5]
        for image in sampler.batch(_BATCH - len(images), _ANY)[0]:
            clutter = draw_clutter(rng, SCOUT_SIDE)
            share = max(rng.uniform(-0.4, 0.7), 0)
            images.append(share * clutter + (1 - share) * scramble(rng, image)[0].numpy())
    else:
        slices = made(reformat, _UPRIGHT) if view == "reformat" else made(rewindow, _SAME_WINDOW)
        images = list(slices[:, 0].numpy())
    return torch.from_numpy(np.stack([as_published(rng, image) for image in images]))[:, None]
