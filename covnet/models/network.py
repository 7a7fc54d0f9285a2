"""The one model: extract each branch's features, fuse them, and classify."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from covnet import registry
from covnet.errors import CovnetError
from covnet.models import backbones
from covnet.models.branch import Branch
from covnet.models.clinical import Clinical, Columns
from covnet.models.correction import Correction
from covnet.models.fitted import FittedHead
from covnet.models.fusion import Concatenation
from covnet.models.heads import squared_weights
from covnet.models.masks import MaskFinder
from covnet.models.probes import Probes, pattern, probe
from covnet.models.specs import NetworkSpec
from covnet.models.window import LearnedWindow
from covnet.process.gradients import reaching_all
from covnet.segmentation import Masker, UNet, builtin_masker


class Output(NamedTuple):
    """A network's answer.

    Attributes:
        logits: (B, classes), in float32.
        attention: (B,) scores whose softmax over a scan weighs its slices; 0 for most heads.
    """

    logits: Tensor
    attention: Tensor


class FusionNetwork(nn.Module):
    """Maps (B, 1, H, W) slices in [0, 1], of any size, to (B, classes) logits.

    Args:
        spec: What to build.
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

    def __init__(self, spec: NetworkSpec, masker: Masker | None = None) -> None:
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
        self.shared = _shared_backbones(spec) if spec.shared is None else spec.shared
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
                all_stages=self._all_stages(owner or key),
                extractor=self.branches[owner].extractor if owner else None,
            )
            self.add_module(f"branch_{key}", self.branches[key])
        self.fusion = self._new_fusion()
        self.width = self._fused_width()
        self.head = self._new_head()
        self.correction = Correction(self.width, len(self.classes)) if spec.is_corrected else None
        if self.is_fitted:
            self._check_nothing_learns()
        self._as_built = self._layers()
        used: list[tuple[registry.Kind, str]] = [("fusion", spec.fusion), ("head", spec.head.kind)]
        self._registered = [part for part in used if registry.is_own(*part)]

    def _all_stages(self, owner: str) -> list[int]:
        """Return the stages that any branch pools of a shared backbone; none if it is not."""
        if not (users := [key for key in self.shared if self.shared[key] == owner]):
            return []
        spec = self.spec.branches[owner]
        count = len(backbones.stage_ends(spec, spec.size or self.spec.canvas.size))
        wanted = (backbones.wanted_stages(self.spec.branches[key]) for key in (owner, *users))
        return sorted({stage % count for stages in wanted for stage in stages})

    def _new_fusion(self) -> nn.Module:
        fusion: nn.Module = registry.build(
            "fusion", self.spec.fusion, self.feature_counts, offered={}
        )
        return fusion

    def _fused_width(self) -> int:
        blank = {key: torch.zeros(2, count) for key, count in self.feature_counts.items()}
        try:
            with torch.no_grad():
                _, width = self.fusion.eval()(blank).shape
        except (TypeError, ValueError, LookupError, RuntimeError, AttributeError) as error:
            raise CovnetError(
                f"The fusion {self.spec.fusion!r} must map a dict of (B, D) features to (B, F): "
                f"{error}."
            ) from error
        self.fusion.train()
        return int(width)

    def _new_head(self) -> nn.Module:
        spec = self.spec.head
        sizes, offered = (self.width, len(self.classes)), vars(spec) | {"spec": spec}
        head: nn.Module = registry.build("head", spec.kind, *sizes, offered=offered, **spec.options)
        return head

    def _check_nothing_learns(self) -> None:
        kind = self.spec.head.kind
        if changing := [key for key, branch in self.branches.items() if not branch.static]:
            raise CovnetError(
                f"The {kind} head is fitted once, so it cannot train the branch "
                f"{changing[0]!r}. Freeze that branch (--config frozen.yaml) or train it first "
                "(--model.pretrain={}), and drop any window; or use --model.head.kind=fc."
            )
        if any(True for _ in self.fusion.parameters()):
            raise CovnetError(
                f"The {kind} head is fitted once, so it cannot train the fusion "
                f"{self.spec.fusion!r}. Add --model.head.kind=fc."
            )

    def _layers(self) -> list[object]:
        """Describe the fusion and the head by the shapes of their layers' parameters."""
        return [
            sorted(parameter.shape for parameter in layer.parameters(recurse=False)) or type(layer)
            for part in (self.fusion, self.head)
            for layer in part.modules()
        ]

    def own_parts(self) -> list[tuple[registry.Kind, str]]:
        """Return the kind and name of each registered part that it takes to build this again."""
        if self._layers() != self._as_built:
            raise CovnetError(
                "The network's head or fusion was replaced, so a checkpoint could not be loaded. "
                "Register yours with `covnet.register`, and name it in `head.kind` or `fusion`."
            )
        names = [branch.name for branch in self.branches.values() if branch.is_own]
        return [*(("extractor", name) for name in names), *self._registered]

    @cached_property
    def probes(self) -> Probes:
        """What the code of each registered part gives for a fixed input."""
        probes = {
            f"the extractor {branch.name!r} in the branch {key!r}": branch.probe()
            for key, branch in self.branches.items()
            if branch.is_own
        }
        blocks = {key: pattern(2, count) for key, count in self.feature_counts.items()}
        for kind, name in self._registered:
            if kind == "fusion":
                probes[f"the fusion {name!r}"] = probe(self._new_fusion, lambda part: part(blocks))
            elif not self.is_fitted:  # A fitted head gives nothing before it has seen data.
                fused = pattern(2, self.width)
                probes[f"the head {name!r}"] = probe(self._new_head, lambda part: part(fused))  # noqa: B023
        return probes

    def fixed_modules(self) -> list[nn.Module]:
        """Return the modules whose own tensors gradients never change."""
        fixed = [] if self.unet is None else list(self.unet.modules())
        for branch in self.branches.values():
            fixed += branch.modules() if branch.static else branch.frozen_layers
        return fixed

    @property
    def is_fitted(self) -> bool:
        """Whether the head is fitted once, in place of being trained."""
        return isinstance(self.head, FittedHead)

    @property
    def attends(self) -> bool:
        """Whether the head pools a scan's slices itself, by its method `attention`."""
        return self.is_fitted and hasattr(self.head, "attention")

    @property
    def is_concatenated(self) -> bool:
        """Whether the head sees each branch's features as they are."""
        return isinstance(self.fusion, Concatenation)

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
        return reaching_all(self, self.classify(self.spec.canvas(slices)).logits)

    def classify(
        self,
        slices: Tensor,
        masks: Mapping[str, Tensor] = {},
        known: Mapping[str, Tensor] = {},
        columns: Columns = {},
    ) -> Output:
        """Classify slices that are on the canvas.

        Args:
            slices: (B, 1, S, S) in [0, 1].
            masks: What `self.masks` gives for them, if that is at hand.
            known: The features of some branches, if those are at hand.
            columns: Their text in each column of a table, for a branch over columns.
        """
        return self.decide(self.fuse(slices, masks, known, columns))

    def decide(self, fused: Tensor) -> Output:
        """Apply the head, and any correction for another hospital."""
        logits = self.head(fused).float()
        if self.correction is not None:
            logits = self.correction(logits, fused)
        if self.attends:
            return Output(logits, self.head.attention(fused))  # type: ignore[operator]
        return Output(logits, torch.zeros_like(logits[:, 0]))

    def correct(self, correction: Correction) -> None:
        """Apply a correction to all later answers, after any that the network already has."""
        if self.correction is None:
            self.correction, self.spec = correction, replace(self.spec, is_corrected=True)
        else:
            self.correction.extend(correction)

    def fuse(
        self,
        slices: Tensor,
        masks: Mapping[str, Tensor] = {},
        known: Mapping[str, Tensor] = {},
        columns: Columns = {},
    ) -> Tensor:
        """Return what the head sees. The arguments are those of `classify`."""
        missing = [key for key in self.branches if key not in known]
        features = {**known, **self.extract(slices, missing, masks, columns)}
        fused: Tensor = self.fusion(self.blocks(features))
        return fused

    def blocks(self, features: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Select and scale each branch's features."""
        blocks = {}
        for key, branch in self.branches.items():
            block = branch.scaler(branch.selection(features[key]))
            # The longest block would otherwise dominate a fitted head's distances and penalty.
            length = (len(branch.spec.columns) or block.size(1)) if self.is_fitted else 1
            divisor = (length / branch.spec.weight) ** 0.5
            blocks[key] = block if divisor == 1 else block / divisor
        return blocks

    def extract(
        self,
        slices: Tensor,
        keys: Sequence[str],
        masks: Mapping[str, Tensor] = {},
        columns: Columns = {},
    ) -> dict[str, Tensor]:
        """Return the unscaled features of some branches, for slices that are on the canvas."""
        if not masks and any(self.branches[key].spec.masks for key in keys):
            masks = self.masks(slices)
        windowed = self.window(slices) if self.window and keys else slices
        outputs: dict[str, backbones.Output] = {}
        features = {}
        for key in keys:
            branch, owner = self.branches[key], self.shared.get(key, key)
            if columns and key in self.clinical:
                features[key] = self.clinical[key].encode(columns).to(slices.device)
                continue
            view, masks_by_role = branch.view(windowed, masks)
            if owner not in outputs:
                outputs[owner] = branch.run(view, masks_by_role)
            features[key] = branch.pool(outputs[owner], masks_by_role)
            if branch.is_own and not branch.learns and not torch.compiler.is_compiling():
                _check_finite(key, features[key])
        return features

    @property
    def clinical(self) -> dict[str, Clinical]:
        """The encoders of the branches over columns."""
        extractors = ((key, branch.extractor) for key, branch in self.branches.items())
        return {key: encoder for key, encoder in extractors if isinstance(encoder, Clinical)}

    def penalty(self) -> Tensor | float:
        """Return the head's L2 penalty."""
        return self.spec.head.l2 and self.spec.head.l2 * squared_weights(self.head)


def _check(spec: NetworkSpec) -> None:
    if not spec.branches:
        raise CovnetError(
            "The model has no branches. Start from a recipe such as --config vgg16_hu.yaml, or "
            "set --model.backbone.name."
        )
    for key in spec.branches:
        if "." in key:
            raise CovnetError(f"The branch name {key!r} has a dot. Put the model in its `name`.")


def _check_finite(key: str, features: Tensor) -> None:
    if not features.isfinite().all():
        raise CovnetError(
            f"The branch {key!r} gives NaN or infinite features for a slice. Its extractor must "
            "give numbers for every input, also where a mask is empty."
        )


def _shared_backbones(spec: NetworkSpec) -> dict[str, str]:
    """Map each branch to an earlier one that would run the same frozen model on the same view."""
    first: dict[object, str] = {}
    shared = {}
    for key, branch in spec.branches.items():
        if branch.frozen and backbones.wanted_stages(branch):
            view = branch.region, branch.masks.get("region"), branch.size or spec.canvas.size
            model = branch.name, branch.pretrained, branch.weights, repr(branch.options)
            owner = first.setdefault((model, view), key)
            if owner != key:
                shared[key] = owner
    return shared
