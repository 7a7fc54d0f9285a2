"""The masks that a network's branches work with, each under a name such as `fuzzy/lungs`."""

from collections.abc import Iterable, Mapping
from typing import Self

import torch
from torch import Tensor

from covnet.errors import CovnetError
from covnet.models.weights import weights_hash
from covnet.segmentation import CLASSICAL_MASKS, Masker, lung_field

_MAX_LOGIT = 10.0


def as_lesion_score(probability: Tensor) -> Tensor:
    """Map lesion probabilities to log-odds on a scale of 0 to 1, so that 8 bits keep small ones."""
    return (probability.logit(1e-6) / (2 * _MAX_LOGIT) + 0.5).clamp(0, 1)


def lesion_logits(lesion_score: Tensor) -> Tensor:
    """Return the log-odds that `as_lesion_score` has put on a scale of 0 to 1."""
    return (lesion_score - 0.5) * (2 * _MAX_LOGIT)


class MaskFinder:
    """Finds the named masks in slices that are on the canvas.

    A name is a source (`threshold`, `fuzzy`, `unet` or `given`) and a kind: `lungs`, `lesions`,
    `field` (the lungs' convex hull with a margin) or `lesion_score` (see `as_lesion_score`).

    Args:
        names: The masks to find.
        masker: The U-Net behind the source `unet`.
    """

    def __init__(self, names: Iterable[str], masker: Masker | None) -> None:
        self.names, self.masker = tuple(sorted(set(names))), masker

    @property
    def given(self) -> tuple[str, ...]:
        """Which of `lungs` and `lesions` must come with each scan."""
        kinds = {name.partition("/")[2] for name in self.names if name.startswith("given/")}
        return tuple(sorted({"lungs" if k in ("lungs", "field") else "lesions" for k in kinds}))

    def identity(self, name: str) -> str:
        """Return all that a mask depends on, beside the slice."""
        if self.masker is None or not name.startswith("unet/"):
            return name
        return repr((name, self.masker.canvas, self.masker.scout, weights_hash(self.masker)))

    def on_cpu(self) -> Self:
        """Move the U-Net to the CPU."""
        if self.masker is not None:
            self.masker.cpu()
        return self

    @torch.no_grad()
    def __call__(self, slices: Tensor, given: Mapping[str, Tensor] = {}) -> dict[str, Tensor]:
        """Return (B, 1, S, S) masks on whole levels k / 255, so that a cache can hold bytes.

        They are computed in float32, so that they do not depend on a run's precision.

        Args:
            slices: (B, 1, S, S) in [0, 1].
            given: The `lungs` and `lesions` that came with the scan, on the canvas.
        """
        if missing := [kind for kind in self.given if kind not in given]:
            raise CovnetError(
                f"The model needs a mask of the {missing[0]}. Put it beside the scan, named like "
                f"the scan with _{missing[0]} at the end."
            )
        by_source: dict[str, dict[str, Tensor]] = {}
        masks = {}
        with torch.autocast(slices.device.type, enabled=False):
            for name in self.names:
                source, _, kind = name.partition("/")
                if source not in by_source:
                    by_source[source] = self._find(source, slices.detach().float(), given)
                if kind == "field":
                    mask = lung_field(by_source[source]["lungs"] > 0.5).float()
                elif kind == "lesion_score":
                    mask = (as_lesion_score(by_source[source]["lesions"]) * 255).round() / 255
                else:
                    mask = (by_source[source][kind] > 0.5).float()
                masks[name] = mask.to(slices.device)
        return masks

    def _find(self, source: str, slices: Tensor, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the probabilities of `lungs` and, if the source knows them, of `lesions`."""
        if source == "given":
            return dict(given)
        if source != "unet":
            return {"lungs": CLASSICAL_MASKS[source](slices).float()}
        assert self.masker is not None
        if self.masker.scout is None and "unet/lesion_score" not in self.names:
            # This U-Net needs the clean-up of `segment`. That treats its input as one scan, so
            # each slice goes alone.
            maps = torch.stack([torch.cat(self.masker.segment(image)) for image in slices.split(1)])
        else:
            maps = self.masker.probabilities(slices)
        return dict(zip(("lungs", "lesions"), maps.float().split(1, 1), strict=True))
