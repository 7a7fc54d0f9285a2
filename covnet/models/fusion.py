"""The one model: branches side by side, and a head over their features."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from covnet.errors import CovnetError
from covnet.models.branch import Branch, Extractors
from covnet.models.specs import BranchSpec, NetworkSpec
from covnet.models.window import LearnedWindow
from covnet.segmentation import UNet, fuzzy_lungs, segment, threshold_lungs


class FusionNetwork(nn.Module):
    """Maps (B, 1, H, W) slices in [0, 1], of any size, to (B, classes) logits.

    Args:
        spec: What to build.
        extractors: Your own extractor classes, by the name that a branch gives.

    Example:
        >>> spec = NetworkSpec(["clear", "ill"], {"hu": BranchSpec(), "lbp": BranchSpec()})
        >>> network = FusionNetwork(spec)
        >>> network.feature_counts
        {'hu': 7, 'lbp': 59}
        >>> network(torch.rand(3, 1, 300, 400)).shape
        torch.Size([3, 2])
    """

    def __init__(self, spec: NetworkSpec, extractors: Extractors = {}) -> None:
        super().__init__()
        _check(spec)
        self.spec = spec
        self.window = LearnedWindow(spec.window) if spec.window else None
        self.unet = UNet(spec.unet).requires_grad_(False) if spec.unet else None
        self.branches = {
            key: Branch(
                key, branch, spec.canvas.size, after_window=bool(spec.window), extractors=extractors
            )
            for key, branch in spec.branches.items()
        }
        for key, module in self.branches.items():
            self.add_module(f"branch_{key}", module)
        self.head = nn.Sequential()
        inputs = sum(self.feature_counts.values())
        for width in spec.head.hidden:
            self.head.extend([nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(spec.head.dropout)])
            inputs = width
        self.head.append(nn.Linear(inputs, len(spec.classes)))

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the logits."""
        return self.spec.classes

    @property
    def feature_counts(self) -> dict[str, int]:
        """The number of features that each branch gives."""
        return {key: branch.features for key, branch in self.branches.items()}

    def forward(self, slices: Tensor) -> Tensor:
        """Put the slices on the canvas and classify them."""
        return self.classify(self.spec.canvas(slices))

    def classify(self, slices: Tensor, known: Mapping[str, Tensor] = {}) -> Tensor:
        """Classify slices that are on the canvas, taking some branches' features as `known`."""
        features = {**known, **self.extract(slices, [k for k in self.branches if k not in known])}
        scaled = [branch.scaler(features[key]) for key, branch in self.branches.items()]
        logits: Tensor = self.head(torch.cat(scaled, 1))
        return logits.float()

    def extract(self, slices: Tensor, keys: list[str]) -> dict[str, Tensor]:
        """Return the unscaled features of some branches, for slices that are on the canvas."""
        windowed = self.window(slices) if self.window else slices
        views: dict[tuple[str, str], Tensor] = {}
        features = {}
        for key in keys:
            spec = self.spec.branches[key]
            view = (spec.region, spec.mask)
            if view not in views:
                whole = spec.region == "slice"
                views[view] = windowed if whole else windowed * self._region(slices, spec)
            features[key] = self.branches[key](views[view])
        return features

    @torch.no_grad()
    def _region(self, slices: Tensor, spec: BranchSpec) -> Tensor:
        if not spec.needs_unet:
            return (threshold_lungs if spec.mask == "threshold" else fuzzy_lungs)(slices.detach())
        assert self.unet is not None
        assert self.spec.unet_canvas is not None
        # One at a time, since `segment` takes its slices to be one scan.
        masks = [segment(self.unet, self.spec.unet_canvas, one) for one in slices.split(1)]
        return torch.stack([pair[spec.region == "lesions"] for pair in masks])

    def penalty(self) -> Tensor | float:
        """Return the head's L2 penalty."""
        if not self.spec.head.l2:
            return 0.0
        weights = (layer.weight for layer in self.head if isinstance(layer, nn.Linear))
        return self.spec.head.l2 * sum(weight.square().sum() for weight in weights)


def _check(spec: NetworkSpec) -> None:
    if not spec.branches:
        raise CovnetError(
            "The model has no branches. Start from a recipe such as --config vgg16_hu.yaml, or "
            "set --model.backbone.name."
        )
    for key, branch in spec.branches.items():
        if "." in key:
            raise CovnetError(f"The branch name {key!r} has a dot. Put the model in its `name`.")
        if branch.needs_unet and spec.unet is None:
            raise CovnetError(
                f"The region of the branch {key!r} needs a U-Net. Train one with "
                "--config unet_resnet18.yaml, and pass its folder as --model.segmenter=RUN."
            )
