"""One branch of the fusion network."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from covnet.descriptors import DESCRIPTORS
from covnet.errors import CovnetError
from covnet.imaging import resize
from covnet.models.backbones import OTHER_CNNS, create_cnn
from covnet.models.scaling import Scaler
from covnet.models.selection import EntropySelection
from covnet.models.specs import BranchSpec
from covnet.segmentation.pretrained import check_timm_name

Extractors = Mapping[str, Callable[..., nn.Module]]
"""A user's own extractor classes, by the name that a branch gives."""


def _extractor(name: str, spec: BranchSpec, size: int, own: Extractors) -> nn.Module:
    known: Extractors = {**DESCRIPTORS, **own}
    if name in known:
        if spec.lung_pooling:
            raise CovnetError(f"{name} is a descriptor. Give it `region: lungs`, not lung_pooling.")
        return known[name](**spec.options)
    if name not in OTHER_CNNS:
        check_timm_name(name, [*OTHER_CNNS, *known, "a class that you pass in `extractors`"])
    if spec.options:
        raise CovnetError(f"{name} takes no options; they are for descriptors.")
    return create_cnn(name, spec, size)


class Branch(nn.Module):
    """Resizes a slice, extracts its features, and holds their selection and scaling.

    Args:
        key: The branch's name in the network.
        spec: Its settings.
        canvas_size: The side of the slices that it is given.
        after_window: Whether a learnable window sits ahead of it.
        extractors: A user's own extractor classes.

    Attributes:
        features: The number of features that the extractor gives.
        kept: The number that selection passes on.
        static: Whether a slice's features stay the same throughout training.
    """

    def __init__(
        self,
        key: str,
        spec: BranchSpec,
        canvas_size: int,
        *,
        after_window: bool = False,
        extractors: Extractors = {},  # noqa: B006 (a Mapping is read-only)
    ) -> None:
        super().__init__()
        self.spec = spec
        self.name = spec.name or key
        self.size = spec.size or canvas_size
        self.is_own = self.name in extractors
        try:
            self.extractor = _extractor(self.name, spec, self.size, extractors).eval()
            with torch.no_grad():
                _, self.features = self.extractor(torch.zeros(1, 1, self.size, self.size)).shape
        except (TypeError, ValueError, LookupError, RuntimeError, AssertionError) as error:
            raise CovnetError(
                f"The branch {key!r} ({self.name}) cannot run at {self.size}² with these "
                f"settings: {error}. Check its options, pooling, stages and size."
            ) from error
        self.extractor.train()
        if spec.frozen:
            self.extractor.requires_grad_(False)
        self.has_weights = any(True for _ in self.extractor.parameters())
        self.learns = self.has_weights and not spec.frozen
        self.static = not self.learns and not after_window
        self.kept = self.features if spec.keep is None else spec.keep
        if not 0 < self.kept <= self.features:
            raise CovnetError(
                f"The branch {key!r} is to keep {self.kept:,} features, and has {self.features:,}. "
                "Set its `keep` to at most that, or to null."
            )
        if spec.keep and not self.static:
            raise CovnetError(
                f"The branch {key!r} changes in training, so its features cannot be selected "
                "beforehand. Freeze it and drop any window, or set its `keep` to null."
            )
        self.selection = EntropySelection(self.features, spec.keep) if spec.keep else nn.Identity()
        shared = spec.scaling == "block" or (
            spec.scaling == "auto" and self.has_weights and spec.pooling != "stages"
        )
        self.scaler = (
            nn.Identity()
            if spec.scaling == "none"
            else Scaler(self.kept, shared=shared, running=not self.static)
        )

    def forward(self, slices: Tensor) -> Tensor:
        """Return unscaled (B, D) float32 features."""
        if not self.learns:
            self.extractor.eval()  # freezes batch norm and dropout too
        features: Tensor = self.extractor(resize(slices, (self.size, self.size)))
        return features.float()
