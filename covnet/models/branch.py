"""One branch of the fusion network."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from covnet.descriptors import DESCRIPTORS, descriptor_class
from covnet.errors import CovnetError
from covnet.gradients import reaching_all
from covnet.imaging import resize
from covnet.models import backbones
from covnet.models.backbones import OTHER_CNNS, Output
from covnet.models.clinical import WIDTH, Clinical
from covnet.models.lesion_map import LesionMap
from covnet.models.pooling import pool_lesions, pool_stages
from covnet.models.scaling import Scaler
from covnet.models.selection import EntropySelection
from covnet.models.specs import LESION_MAP, BranchSpec
from covnet.models.weights import branch_state, is_covnets, load_all, read_state
from covnet.pretrained import check_timm_name
from covnet.segmentation import CLASSICAL_MASKS

Extractors = Mapping[str, Callable[..., nn.Module]]
"""A user's own extractor classes, by the name that a branch gives."""


def is_timm(name: str, own: Extractors) -> bool:
    """Say whether a name is left to timm."""
    return name not in (*own, *OTHER_CNNS, LESION_MAP) and descriptor_class(name) is None


def _extractor(
    key: str, spec: BranchSpec, size: int, stages: Sequence[int], own: Extractors
) -> nn.Module:
    name = spec.name or key
    if spec.columns:
        return Clinical(spec.columns)
    if name == "clinical" and name not in own:
        raise CovnetError(
            f"Name the branch's inputs, as in --model.branches.{key}.columns=[age,sex]."
        )
    if spec.weights and is_covnets(spec.weights):
        module = _extractor(key, replace(spec, pretrained=False, weights=None), size, stages, own)
        load_all(module, branch_state(spec.weights, key, name), spec.weights, name)
        return module
    if kind := own.get(name) or (LesionMap if name == LESION_MAP else descriptor_class(name)):
        if spec.lung_pooling or spec.pooling == "lesions":
            raise CovnetError(
                f"{name} is a descriptor, so it has no maps to pool. Give it `region: lungs` or "
                "`region: lesions`."
            )
        module = kind(**spec.options)
        if spec.weights and not module.state_dict():
            raise CovnetError(f"{name} has no weights to load. Set its `weights` to null.")
        if spec.weights:
            load_all(module, read_state(spec.weights), spec.weights, name)
        return module
    if name not in OTHER_CNNS:
        others = [*OTHER_CNNS, *DESCRIPTORS, LESION_MAP, *own]
        check_timm_name(name, [*others, "a class that you pass in `extractors`"])
    if spec.options:
        raise CovnetError(f"{name} takes no options; they are for descriptors.")
    return backbones.create_cnn(name, spec, size, stages)


class Branch(nn.Module):
    """Resizes a slice, extracts and pools its features, and holds their selection and scaling.

    Args:
        key: The branch's name in the network.
        spec: Its settings.
        canvas_size: The side of the slices that it is given.
        after_window: Whether a learnable window sits ahead of it.
        extractors: A user's own extractor classes.
        all_stages: For a timm model that several branches share, the stages that any of them
            pools, counted from 0.
        extractor: That model, if another branch has made it already.

    Attributes:
        features: The number of features that the branch extracts.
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
        all_stages: Sequence[int] = (),
        extractor: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.name = spec.name or key
        self.size = spec.size or canvas_size
        self.is_own = self.name in extractors
        try:
            stages = (
                backbones.wanted_stages(self.name, spec) if is_timm(self.name, extractors) else []
            )
            self.places = list(range(len(stages) or 1))
            if all_stages:
                count = backbones.count_stages(self.name, self.size)
                self.places = sorted(all_stages.index(range(count)[stage]) for stage in stages)
            # These pass the pooled maps on unchanged, so that Grad-CAM has layers to watch.
            watched = self.places if spec.pooling in ("stages", "lesions") else ()
            self.taps = nn.ModuleList(nn.Identity() for _ in watched)
            if extractor is None:
                extractor = _extractor(key, spec, self.size, all_stages or stages, extractors)
            self.extractor, self.learns = extractor, False
            self.has_weights = any(True for _ in extractor.parameters())
            self.features = WIDTH * len(spec.columns) or self._count_features()
        except (TypeError, ValueError, LookupError, RuntimeError, AssertionError) as error:
            raise CovnetError(
                f"The branch {key!r} ({self.name}) cannot run at {self.size}² with these "
                f"settings: {error}. Check its options, pooling, stages and size."
            ) from error
        self.extractor.train()
        if spec.frozen:
            self.extractor.requires_grad_(False)
        self.learns = self.has_weights and not spec.frozen
        self.static = not self.learns and (
            not after_window or self.name == LESION_MAP or bool(spec.columns)
        )
        self.kept = self.features if spec.keep is None else spec.keep
        if not 0 < self.kept <= self.features:
            raise CovnetError(
                f"The branch {key!r} should keep {self.kept:,} features, but has "
                f"{self.features:,}. Set its `keep` to at most that, or to null."
            )
        if spec.keep and not self.static:
            raise CovnetError(
                f"The branch {key!r} changes in training, so its features cannot be selected "
                "beforehand. Freeze it and drop any window, or set its `keep` to null."
            )
        self.selection = EntropySelection(self.features, spec.keep) if spec.keep else nn.Identity()
        shared = spec.scaling == "block" or (
            spec.scaling == "auto" and self.has_weights and not watched
        )
        self.scaler = (
            nn.Identity()
            if spec.scaling == "none"
            else Scaler(self.kept, shared=shared, running=not self.static)
        )

    def _count_features(self) -> int:
        blank = torch.zeros(1, 1, self.size, self.size)
        with torch.no_grad():
            _, count = self(blank, {"lungs": blank, "suspicion": blank}).shape
        return int(count)

    def forward(self, slices: Tensor, masks: Mapping[str, Tensor] = {}) -> Tensor:
        """Return the unscaled (B, D) float32 features of the branch's view and masks."""
        return self.pool(self.run(slices, masks), masks)

    def run(self, slices: Tensor, masks: Mapping[str, Tensor]) -> Output:
        """Return the extractor's output, which branches on one backbone can share."""
        if not self.learns and (self.has_weights or self.is_own):
            self.extractor.eval()  # freezes batch norm and dropout too
        if isinstance(self.extractor, LesionMap):
            inputs = [masks["lungs"], masks["suspicion"]]
        else:
            inputs = [resize(slices, (self.size, self.size))]
        output: Output = self.extractor(*inputs)
        if self.spec.lung_pooling == "as_seen" and isinstance(output, list):
            seen = resize(slices.detach(), (self.size, self.size))
            return [*output, CLASSICAL_MASKS[self.spec.mask](seen)]
        return output

    def pool(self, output: Output, masks: Mapping[str, Tensor]) -> Tensor:
        """Turn the extractor's output into (B, D) float32 features."""
        features = self._pooled(output, masks)
        return reaching_all(self.extractor, features) if self.learns else features

    def _pooled(self, output: Output, masks: Mapping[str, Tensor]) -> Tensor:
        if isinstance(output, Tensor):
            return output.float()
        if not self.taps:
            maps = output[self.places[0]]
            maps = nn.functional.avg_pool2d(maps, 2) if self.name.startswith("vgg") else maps
            is_flat = backbones.is_flattened(self.name, self.spec)
            return (maps.flatten(1) if is_flat else maps.mean((2, 3))).float()
        stages = [tap(output[place]) for tap, place in zip(self.taps, self.places, strict=True)]
        if self.spec.pooling == "lesions":
            return pool_lesions(stages, masks["suspicion"])
        if self.spec.lung_pooling == "as_seen":
            return pool_stages(stages, output[-1])
        return pool_stages(stages, masks["lungs"] if self.spec.lung_pooling else None)
