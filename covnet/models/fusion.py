"""The one model: branches side by side, and a head over their features."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from covnet.errors import CovnetError
from covnet.models import regions
from covnet.models.backbones import Output, count_stages, wanted_stages
from covnet.models.branch import Branch, Extractors, is_timm
from covnet.models.clinical import Clinical, Columns
from covnet.models.fitted import FITTED_HEADS, ScanAttention
from covnet.models.masks import MaskFinder
from covnet.models.specs import NetworkSpec
from covnet.models.window import LearnedWindow
from covnet.segmentation import Masker, UNet, builtin_masker


class FusionNetwork(nn.Module):
    """Maps (B, 1, H, W) slices in [0, 1], of any size, to (B, classes) logits.

    Args:
        spec: What to build.
        extractors: Your own extractor classes, by the name that a branch gives.
        masker: The U-Net for the masks that need one. By default the built-in one.

    Example:
        >>> from covnet.models import BranchSpec
        >>> spec = NetworkSpec(["clear", "ill"], {"hu": BranchSpec(), "lbp": BranchSpec()})
        >>> network = FusionNetwork(spec)
        >>> network.feature_counts
        {'hu': 7, 'lbp': 59}
        >>> network(torch.rand(3, 1, 300, 400)).shape
        torch.Size([3, 2])
    """

    def __init__(
        self, spec: NetworkSpec, extractors: Extractors = {}, masker: Masker | None = None
    ) -> None:
        super().__init__()
        spec = replace(spec, branches={key: b.under(key) for key, b in spec.branches.items()})
        _check(spec)
        if masker is None and spec.unet is not None and spec.unet_canvas is not None:
            masker = Masker(UNet(spec.unet), spec.unet_canvas, spec.unet_scout)
        if masker is None and any(branch.needs_unet for branch in spec.branches.values()):
            masker = builtin_masker()
        if masker is not None:
            unet = masker.unet.requires_grad_(False).spec
            spec = replace(spec, unet=unet, unet_canvas=masker.canvas, unet_scout=masker.scout)
        self.shared = _shared_backbones(spec, extractors) if spec.shared is None else spec.shared
        self.spec = replace(spec, shared=self.shared)
        self.window = LearnedWindow(spec.window) if spec.window else None
        self.unet = masker.unet if masker else None
        names = (name for branch in spec.branches.values() for name in branch.masks.values())
        self.masks = MaskFinder(names, masker)
        self.branches: dict[str, Branch] = {}
        for key, branch in spec.branches.items():
            owner = self.shared.get(key)
            self.branches[key] = Branch(
                *(key, branch, spec.canvas.size),
                after_window=bool(spec.window),
                extractors=extractors,
                all_stages=self._all_stages(owner or key),
                extractor=self.branches[owner].extractor if owner else None,
            )
            self.add_module(f"branch_{key}", self.branches[key])
        self.head = self._head()

    def _all_stages(self, owner: str) -> list[int]:
        """Return the stages that any branch pools of a shared backbone; none if it is not."""
        if not (users := [key for key in self.shared if self.shared[key] == owner]):
            return []
        spec = self.spec.branches[owner]
        name = spec.name or owner
        count = count_stages(name, spec.size or self.spec.canvas.size)
        wanted = (wanted_stages(name, self.spec.branches[key]) for key in (owner, *users))
        return sorted({stage % count for stages in wanted for stage in stages})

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

    def classify(
        self, slices: Tensor, masks: Mapping[str, Tensor] = {}, known: Mapping[str, Tensor] = {}
    ) -> Tensor:
        """Classify slices that are on the canvas.

        Args:
            slices: (B, 1, S, S) in [0, 1].
            masks: What `self.masks` gives for them, if that is at hand.
            known: The features of some branches, if those are at hand.
        """
        logits: Tensor = self.head(self.fuse(slices, masks, known))
        return logits.float()

    @property
    def clinical(self) -> dict[str, Clinical]:
        """The encoders of the branches over columns."""
        found = {key: branch.extractor for key, branch in self.branches.items()}
        return {key: encoder for key, encoder in found.items() if isinstance(encoder, Clinical)}

    def encode(self, columns: Columns) -> dict[str, Tensor]:
        """Return the features of the branches over columns, on the CPU, to pass as `known`."""
        return {key: encoder.encode(columns) for key, encoder in self.clinical.items()}

    def attend(
        self, slices: Tensor, masks: Mapping[str, Tensor] = {}, known: Mapping[str, Tensor] = {}
    ) -> Tensor:
        """Return `classify`'s logits and, as a last column, the attention score, or else 0."""
        fused = self.fuse(slices, masks, known)
        logits, head = self.head(fused).float(), self.head
        scores = head.attention(fused) if isinstance(head, ScanAttention) else logits[:, 0] * 0
        return torch.column_stack([logits, scores])

    def fuse(
        self, slices: Tensor, masks: Mapping[str, Tensor] = {}, known: Mapping[str, Tensor] = {}
    ) -> Tensor:
        """Return what the head sees: all branches' selected and scaled features, side by side."""
        missing = [key for key in self.branches if key not in known]
        return torch.cat(self.blocks({**known, **self.extract(slices, missing, masks)}), 1)

    def blocks(self, features: Mapping[str, Tensor]) -> list[Tensor]:
        """Select and scale each branch's features."""
        blocks = []
        for key, branch in self.branches.items():
            block = branch.scaler(branch.selection(features[key]))
            # A fitted head's distances would otherwise hear only the longest block.
            length = (len(branch.spec.columns) or block.size(1)) if self.is_fitted else 1
            blocks.append(block / (length / branch.spec.weight) ** 0.5)
        return blocks

    def extract(
        self, slices: Tensor, keys: Sequence[str], masks: Mapping[str, Tensor] = {}
    ) -> dict[str, Tensor]:
        """Return the unscaled features of some branches, for slices that are on the canvas."""
        if not masks and any(self.branches[key].spec.masks for key in keys):
            masks = self.masks(slices)
        windowed = self.window(slices) if self.window and keys else slices
        outputs: dict[str, Output] = {}
        features = {}
        for key in keys:
            branch, owner = self.branches[key], self.shared.get(key, key)
            view, own = regions.view(windowed, masks, branch.spec)
            if owner not in outputs:
                outputs[owner] = branch.run(view, own)
            features[key] = branch.pool(outputs[owner], own)
        return features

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
    for key in spec.branches:
        if "." in key:
            raise CovnetError(f"The branch name {key!r} has a dot. Put the model in its `name`.")


def _shared_backbones(spec: NetworkSpec, extractors: Extractors) -> dict[str, str]:
    """Map each branch to an earlier one that would run the same frozen model on the same view."""
    first: dict[object, str] = {}
    shared = {}
    for key, branch in spec.branches.items():
        name = branch.name or key
        if branch.frozen and is_timm(name, extractors) and wanted_stages(name, branch):
            view = branch.region, branch.masks.get("region"), branch.size or spec.canvas.size
            owner = first.setdefault((name, branch.pretrained, branch.weights, view), key)
            if owner != key:
                shared[key] = owner
    return shared
