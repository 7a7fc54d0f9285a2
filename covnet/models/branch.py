"""One branch of the fusion network."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from covnet import registry
from covnet.descriptors import DESCRIPTORS
from covnet.errors import CovnetError
from covnet.imaging import resize
from covnet.models import backbones, regions
from covnet.models.backbones import NormVGG16, Output, SmallCNN
from covnet.models.clinical import Clinical
from covnet.models.lesion_map import LesionMap
from covnet.models.masks import lesion_logits
from covnet.models.pooling import pool_lesions, pool_lungs, pool_stages
from covnet.models.scaling import Scaler
from covnet.models.selection import EntropySelection
from covnet.models.specs import LESION_MAP, OF_STAGES, BranchSpec
from covnet.models.weights import branch_state, is_covnets, load_all, read_state
from covnet.segmentation import CLASSICAL_MASKS

registry.add_built_in(
    "extractor", **DESCRIPTORS, lesion_map=LesionMap, small_cnn=SmallCNN, norm_vgg16=NormVGG16
)


def _extractor(key: str, spec: BranchSpec, size: int, stages: Sequence[int]) -> nn.Module:
    name = str(spec.name)
    kind: Callable[..., nn.Module] | None = registry.parts("extractor").get(name)
    if spec.columns:
        return Clinical(spec.columns, **spec.options)
    if name == "clinical" and kind is None:
        raise CovnetError(
            f"Name the branch's inputs, as in --model.branches.{key}.columns=[age,sex]."
        )
    if spec.weights and is_covnets(spec.weights):
        module = _extractor(key, replace(spec, pretrained=False, weights=None), size, stages)
        load_all(module, branch_state(spec.weights, key, name), spec.weights, name)
        return module
    if kind is None:
        return backbones.from_library(spec, size, stages)
    module = kind(**spec.options)
    if spec.weights and not module.state_dict():
        raise CovnetError(f"{name} has no weights to load. Set its `weights` to null.")
    if spec.weights:
        load_all(module, read_state(spec.weights), spec.weights, name)
    return module


class Branch(nn.Module):
    """Resizes a slice, extracts and pools its features, and holds their selection and scaling.

    Args:
        key: The branch's name in the network.
        spec: Its settings.
        canvas_size: The side of the slices that it is given.
        after_window: Whether a learnable window sits ahead of it.
        all_stages: For a timm model that several branches share, the stages that any of them
            pools, counted from 0.
        extractor: That model, if another branch has made it already.

    Attributes:
        features: The number of features that the branch extracts.
        kept: The number that selection passes on.
        takes_mask: Whether the extractor gets its region's mask, in place of a black surround.
        static: Whether a slice's features stay the same throughout training.
    """

    def __init__(
        self,
        key: str,
        spec: BranchSpec,
        canvas_size: int,
        *,
        after_window: bool = False,
        all_stages: Sequence[int] = (),
        extractor: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.spec = spec = spec.under(key)
        self.name = str(spec.name)
        self.size = spec.size or canvas_size
        self.is_own = registry.is_own("extractor", self.name) and not spec.columns
        try:
            stages = backbones.wanted_stages(spec)
            self.places = list(range(len(stages) or 1))
            if all_stages:
                count = len(backbones.stage_ends(spec, self.size))
                self.places = sorted(all_stages.index(range(count)[stage]) for stage in stages)
            # These pass the pooled maps on unchanged, so that Grad-CAM has layers to watch.
            watched = self.places if spec.pooling in OF_STAGES else ()
            self.taps = nn.ModuleList(nn.Identity() for _ in watched)
            if extractor is None:
                extractor = _extractor(key, spec, self.size, all_stages or stages)
            self.extractor, self.learns = extractor, False
            self.has_weights = any(True for _ in extractor.parameters())
            names_mask = "mask" in inspect.signature(extractor.forward).parameters
            self.takes_mask: bool = getattr(extractor, "takes_mask", names_mask)
            self.features = self._count_features()
            is_partly_trained = spec.trained_stages is not None and not spec.frozen
            early = backbones.early_layers(extractor, spec, self.size) if is_partly_trained else []
        except (TypeError, ValueError, LookupError, RuntimeError, AssertionError) as error:
            raise CovnetError(
                f"The branch {key!r} ({self.name}) cannot run at {self.size}² with these "
                f"settings: {error}. Check its options, pooling, stages and size."
            ) from error
        self.extractor.train()
        for layer in extractor.modules() if spec.frozen else early:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
        self.learns = any(parameter.requires_grad for parameter in extractor.parameters())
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
        if isinstance(self.extractor, Clinical):
            return self.extractor.features
        blank, spec = torch.zeros(1, 1, self.size, self.size), self.spec
        with torch.no_grad():
            output = self.run(blank, masks := {"lungs": blank, "suspicion": blank})
        needs_maps = spec.lung_pooling or (spec.pooling in OF_STAGES[1:] and not self.takes_mask)
        if needs_maps and isinstance(output, Tensor):
            raise CovnetError(
                f"{self.name} is a descriptor, so it has no maps to pool. Give it `region: lungs` "
                "or `region: lesions`."
            )
        if self.name in ("small_cnn", "norm_vgg16") and spec.pooling in ("logits", "stages"):
            raise ValueError(f"it has no {spec.pooling} to take")
        if len(shape := self.pool(output, masks).shape) != 2:
            raise ValueError(
                f"it must give (B, D) features, and gives {tuple(shape)} for one slice"
            )
        return shape[1]

    def view(self, slices: Tensor, masks: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what the branch sees of slices on the canvas, and its masks by their role."""
        return regions.view(slices, masks, self.spec, blacken=not self.takes_mask)

    def forward(self, slices: Tensor, masks: Mapping[str, Tensor] = {}) -> Tensor:
        """Return the unscaled (B, D) float32 features of the branch's view and masks."""
        return self.pool(self.run(slices, masks), masks)

    def run(self, slices: Tensor, masks: Mapping[str, Tensor]) -> Output:
        """Return the extractor's output, which branches on one backbone can share."""
        if not self.learns and (self.has_weights or self.is_own):
            self.extractor.eval()  # freezes batch norm and dropout too
        for layer in self.extractor.modules() if self.spec.trained_stages else ():
            if hasattr(layer, "running_mean") and not any(
                p.requires_grad for p in layer.parameters()
            ):
                layer.eval()
        if isinstance(self.extractor, LesionMap):
            return self.extractor.forward(masks["lungs"], masks["suspicion"])
        size, own = (self.size, self.size), {}
        if self.takes_mask:
            mask = masks.get("region", torch.ones_like(slices))
            if self.spec.pooling == "lesions":
                mask = mask * lesion_logits(masks["suspicion"]).sigmoid().sqrt()
            own["mask"] = resize(mask, size)
        output: Output = self.extractor(resize(slices, size), **own)
        if self.spec.lung_pooling == "as_seen" and isinstance(output, list):
            seen = resize(slices.detach(), (self.size, self.size))
            return [*output, CLASSICAL_MASKS[self.spec.mask](seen)]
        return output

    def pool(self, output: Output, masks: Mapping[str, Tensor]) -> Tensor:
        """Turn the extractor's output into (B, D) float32 features."""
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
        if self.spec.pooling == "lungs":
            return pool_lungs(stages, masks["lungs"])
        if self.spec.lung_pooling == "as_seen":
            return pool_stages(stages, output[-1])
        return pool_stages(stages, masks["lungs"] if self.spec.lung_pooling else None)
