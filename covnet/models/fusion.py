"""The one model: branches side by side, and a head over their features."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from covnet.errors import CovnetError
from covnet.imaging import resize
from covnet.models.branch import Branch, Extractors
from covnet.models.fitted import FITTED_HEADS
from covnet.models.specs import BranchSpec, NetworkSpec
from covnet.models.window import LearnedWindow
from covnet.segmentation import CLASSICAL_MASKS, UNet, lung_box, lung_field, segment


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
        self.head = self._head()

    def _head(self) -> nn.Module:
        spec, classes = self.spec.head, len(self.spec.classes)
        if spec.kind == "fc":
            head, inputs = nn.Sequential(), sum(self.feature_counts.values())
            for width in spec.hidden:
                head.extend([nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(spec.dropout)])
                inputs = width
            return head.append(nn.Linear(inputs, classes))
        if changing := [key for key, branch in self.branches.items() if not branch.static]:
            raise CovnetError(
                f"The {spec.kind} head is fitted once, so it cannot train the branch "
                f"{changing[0]!r}. Freeze that branch (--config frozen.yaml) or train it first "
                "(--model.pretrain={}), and drop any window; or use --model.head.kind=fc."
            )
        return FITTED_HEADS[spec.kind](spec, classes)

    @property
    def is_fitted(self) -> bool:
        """Whether the head is fitted once, in place of being trained."""
        return self.spec.head.kind != "fc"

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the logits."""
        return self.spec.classes

    @property
    def feature_counts(self) -> dict[str, int]:
        """The number of features that each branch passes to the head."""
        return {key: branch.kept for key, branch in self.branches.items()}

    def forward(self, slices: Tensor) -> Tensor:
        """Put the slices on the canvas and classify them."""
        return self.classify(self.spec.canvas(slices))

    def classify(self, slices: Tensor, known: Mapping[str, Tensor] = {}) -> Tensor:
        """Classify slices that are on the canvas, taking some branches' features as `known`."""
        logits: Tensor = self.head(self.fuse(slices, known))
        return logits.float()

    def fuse(self, slices: Tensor, known: Mapping[str, Tensor] = {}) -> Tensor:
        """Return what the head sees: all branches' selected and scaled features, side by side."""
        features = {**known, **self.extract(slices, [k for k in self.branches if k not in known])}
        return torch.cat(self.blocks(features), 1)

    def blocks(self, features: Mapping[str, Tensor]) -> list[Tensor]:
        """Select and scale each branch's features."""
        blocks = []
        for key, branch in self.branches.items():
            block = branch.scaler(branch.selection(features[key]))
            # A fitted head's distances would otherwise hear only the longest block.
            length = block.size(1) if self.is_fitted else 1
            blocks.append(block / (length / branch.spec.weight) ** 0.5)
        return blocks

    def extract(self, slices: Tensor, keys: list[str]) -> dict[str, Tensor]:
        """Return the unscaled features of some branches, for slices that are on the canvas."""
        windowed = self.window(slices) if self.window else slices
        views: dict[tuple[str, str], Tensor] = {}
        features = {}
        for key in keys:
            spec = self.spec.branches[key]
            view = (spec.region, spec.mask)
            if view not in views:
                views[view] = self.view(windowed, slices, spec)
            features[key] = self.branches[key](views[view])
        return features

    def view(self, windowed: Tensor, slices: Tensor, spec: BranchSpec) -> Tensor:
        """Return a branch's region of the windowed slices, finding it in the plain ones."""
        if spec.region == "slice":
            return windowed
        masks = self._region(slices, spec)
        if spec.region == "outside_lungs":
            return windowed * ~lung_field(masks)
        if spec.region != "lung_box":
            return windowed * masks
        size = (slices.size(2), slices.size(3))
        boxes = zip(windowed.split(1), map(lung_box, masks), strict=True)
        return torch.cat([resize(one[..., rows, columns], size) for one, (rows, columns) in boxes])

    @torch.no_grad()
    def _region(self, slices: Tensor, spec: BranchSpec) -> Tensor:
        if not spec.needs_unet:
            return CLASSICAL_MASKS[spec.mask](slices.detach())
        assert self.unet is not None
        assert self.spec.unet_canvas is not None
        # One at a time, since `segment` takes its slices to be one scan.
        masks = [segment(self.unet, self.spec.unet_canvas, one) for one in slices.split(1)]
        return torch.stack([pair[spec.region == "lesions"] for pair in masks])

    def penalty(self) -> Tensor | float:
        """Return the head's L2 penalty."""
        if not self.spec.head.l2:
            return 0.0
        weights = (layer.weight for layer in self.head.modules() if isinstance(layer, nn.Linear))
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
                f"The region of the branch {key!r} needs a U-Net. Pass a trained one as "
                "--model.segmenter=RUN, or train one with --model.segmenter=unet_resnet18.yaml."
            )
