"""One branch of the fusion network."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from covnet import registry
from covnet.descriptors import DESCRIPTORS
from covnet.errors import CovnetError
from covnet.imaging import resize
from covnet.models import backbones, regions
from covnet.models.backbones import LastMap, NormVGG16, Output, SmallCNN
from covnet.models.clinical import Clinical
from covnet.models.lesion_map import LesionMap
from covnet.models.masks import lesion_logits
from covnet.models.pooling import pool_lesions, pool_lungs, pool_stages
from covnet.models.probes import probe, probe_images
from covnet.models.scaling import Scaler
from covnet.models.selection import EntropySelection
from covnet.models.specs import FROM_EARLIER_STAGE, OF_STAGES, BranchSpec
from covnet.models.weights import branch_state, is_covnets, load_all, read_state
from covnet.segmentation import CLASSICAL_MASKS

registry.add_built_in(
    "extractor", **DESCRIPTORS, lesion_map=LesionMap, small_cnn=SmallCNN, norm_vgg16=NormVGG16
)


def _extractor(key: str, spec: BranchSpec, size: int, stages: Sequence[int]) -> nn.Module:
    name = str(spec.name)
    if spec.columns:
        return Clinical(spec.columns, **spec.options)
    if spec.weights and (spec.weights == FROM_EARLIER_STAGE or is_covnets(spec.weights)):
        module = _extractor(key, replace(spec, pretrained=False, weights=None), size, stages)
        if spec.weights != FROM_EARLIER_STAGE:
            load_all(module, branch_state(spec.weights, key, name), spec.weights, name)
        return module
    if (registered := registry.parts("extractor").get(name)) is None:
        return backbones.from_library(spec, size, stages)
    extractor: nn.Module = registered(**spec.options)
    if spec.weights and not extractor.state_dict():
        raise CovnetError(f"{name} has no weights to load. Set its `weights` to null.")
    if spec.weights:
        load_all(extractor, read_state(spec.weights), spec.weights, name)
    return extractor


class Branch(nn.Module):
    """Resizes a slice, extracts and pools its features, and holds their selection and scaling.

    An extractor says what it takes and gives through these optional attributes of its class:

    - `input_masks`: the masks that it takes in place of the slice.
    - `takes_mask`: whether it takes its region's mask beside the slice. By default it does if its
      `forward` has a parameter `mask`.
    - `last_map`: a `LastMap`, which says how its last feature map becomes a vector.
    - `branch_defaults`: the `region` and `mask` that it works on, unless the user sets them.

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
        learns: Whether training changes the extractor.
        static: Whether a slice's features stay the same throughout training.
        frozen_layers: The extractor's layers that training leaves as they are.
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
        self.learns = False
        self.frozen_layers: list[nn.Module] = []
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
            self.extractor = extractor
            self.has_weights = any(True for _ in extractor.parameters())
            names_mask = "mask" in inspect.signature(extractor.forward).parameters
            self.takes_mask: bool = getattr(extractor, "takes_mask", names_mask)
            self.input_masks: tuple[str, ...] = getattr(extractor, "input_masks", ())
            self.last_map: LastMap = getattr(extractor, "last_map", LastMap())
            self.features = self._count_features()
            if spec.frozen:
                self.frozen_layers = list(extractor.modules())
            elif spec.trained_stages is not None:
                self.frozen_layers = backbones.early_layers(extractor, spec, self.size)
        except (TypeError, ValueError, LookupError, RuntimeError, AssertionError) as error:
            raise CovnetError(
                f"The branch {key!r} ({self.name}) cannot run at {self.size}² with these "
                f"settings: {error}. Check its options, pooling, stages and size."
            ) from error
        self.extractor.train()
        for layer in self.frozen_layers:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
        self._frozen_norms = [norm for norm in self.frozen_layers if hasattr(norm, "running_mean")]
        self.learns = any(parameter.requires_grad for parameter in extractor.parameters())
        sees_slice = not (self.input_masks or spec.columns)
        self.static = not self.learns and not (after_window and sees_slice)
        self.kept = self.features if spec.keep is None else spec.keep
        self._check_selection(key)
        self.selection = EntropySelection(self.features, spec.keep) if spec.keep else nn.Identity()
        is_block = spec.scaling == "block" or (
            spec.scaling == "auto" and self.has_weights and not watched
        )
        self.scaler = (
            nn.Identity()
            if spec.scaling == "none"
            else Scaler(self.kept, shared=is_block, running=not self.static)
        )

    def _check_selection(self, key: str) -> None:
        if not 0 < self.kept <= self.features:
            raise CovnetError(
                f"The branch {key!r} should keep {self.kept:,} features, but has "
                f"{self.features:,}. Set its `keep` to at most that, or to null."
            )
        if self.spec.keep and not self.static:
            raise CovnetError(
                f"The branch {key!r} changes in training, so its features cannot be selected "
                "beforehand. Freeze it and drop any window, or set its `keep` to null."
            )

    def _count_features(self) -> int:
        """Try the extractor on a blank slice, and refuse a pooling that it cannot serve."""
        blank, spec = torch.zeros(1, 1, self.size, self.size), self.spec
        if spec.columns:
            return int(self.extractor.features)  # type: ignore[arg-type]
        masks = {"lungs": blank, "lesion_score": blank}
        with torch.no_grad():
            output = self.run(blank, masks)
        pools_in_mask = spec.pooling in ("lungs", "lesions") and not self.takes_mask
        if isinstance(output, Tensor) and (spec.lung_pooling or pools_in_mask):
            raise CovnetError(
                f"{self.name} is a descriptor, so it has no maps to pool. Give it `region: lungs` "
                "or `region: lesions`."
            )
        if self.last_map.is_only_output and spec.pooling in ("logits", "stages"):
            raise ValueError(f"it has no {spec.pooling} to take")
        if len(shape := self.pool(output, masks).shape) != 2:
            raise ValueError(
                f"it must give (B, D) features, and gives {tuple(shape)} for one slice"
            )
        return shape[1]

    def probe(self) -> list[float]:
        """Return what the code of a registered extractor gives for two fixed images."""
        images, mask = probe_images(self.size)
        masks = {"lungs": mask, "lesion_score": images, "region": mask}
        return probe(
            lambda: registry.find("extractor", self.name)(**self.spec.options),
            lambda extractor: self.pool(self._apply_extractor(extractor, images, masks), masks),
        )

    def view(self, slices: Tensor, masks: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what the branch sees of slices on the canvas, and its masks by their role."""
        return regions.view(slices, masks, self.spec, blacken=not self.takes_mask)

    def forward(self, slices: Tensor, masks: Mapping[str, Tensor] = {}) -> Tensor:
        """Return the unscaled (B, D) float32 features of the branch's view and masks."""
        return self.pool(self.run(slices, masks), masks)

    def run(self, slices: Tensor, masks: Mapping[str, Tensor]) -> Output:
        """Return the extractor's output, which branches on one backbone can share."""
        # In eval mode, batch norm keeps its statistics and dropout is off.
        if not self.learns and (self.has_weights or self.is_own) and self.extractor.training:
            self.extractor.eval()
        for norm in self._frozen_norms if self.learns else ():
            if norm.training:
                norm.eval()
        return self._apply_extractor(self.extractor, slices, masks)

    def _apply_extractor(
        self, extractor: nn.Module, slices: Tensor, masks: Mapping[str, Tensor]
    ) -> Output:
        size = (self.size, self.size)
        if self.input_masks:
            output: Output = extractor(*(masks[role] for role in self.input_masks))
        elif self.takes_mask:
            mask = masks["region"] if "region" in masks else torch.ones_like(slices)
            if self.spec.pooling == "lesions":
                mask = mask * lesion_logits(masks["lesion_score"]).sigmoid().sqrt()
            output = extractor(resize(slices, size), mask=resize(mask, size))
        else:
            output = extractor(resize(slices, size))
        if self.spec.lung_pooling == "as_seen" and isinstance(output, list):
            return [*output, CLASSICAL_MASKS[self.spec.mask](resize(slices.detach(), size))]
        return output

    def pool(self, output: Output, masks: Mapping[str, Tensor]) -> Tensor:
        """Turn the extractor's output into (B, D) float32 features."""
        if isinstance(output, Tensor):
            return output.float()
        if not self.taps:
            return self.last_map.vector(output[self.places[0]], self.spec.pooling)
        stages = [tap(output[place]) for tap, place in zip(self.taps, self.places, strict=True)]
        if self.spec.pooling == "lesions":
            return pool_lesions(stages, masks["lesion_score"])
        if self.spec.pooling == "lungs":
            return pool_lungs(stages, masks["lungs"])
        if self.spec.lung_pooling == "as_seen":
            return pool_stages(stages, output[-1])
        return pool_stages(stages, masks["lungs"] if self.spec.lung_pooling else None)
