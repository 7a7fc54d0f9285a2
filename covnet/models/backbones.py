"""CNNs and transformers. Each maps (B, 1, H, W) in [0, 1] to feature maps, or to (B, D)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from covnet import registry
from covnet.errors import CovnetError
from covnet.models.attention import fastest_attention
from covnet.models.specs import OF_STAGES, BranchSpec
from covnet.models.weights import load_all, read_state
from covnet.pretrained import check_timm_name, create_timm, timm_layout

_TORCHVISION = {"googlenet": "googlenet", "shufflenet": "shufflenet_v2_x1_0"}
_LAST_LAYERS = {"googlenet": "inception5b", "shufflenet": "conv5"}
# Options also come from checkpoints, which must not choose what is downloaded or read.
_RESERVED = re.compile(r"pretrained.*|checkpoint_path|cache_dir|in_chans|features_only|out_indices")

Output = Tensor | list[Tensor]
"""A vector for each slice, or a (B, C, h, w) map for each stage."""


@dataclass(frozen=True)
class LastMap:
    """How a backbone's last feature map becomes a vector.

    Attributes:
        is_flattened: Whether `pooling: auto` flattens the map, in place of taking its mean.
        replaces_max_pool: Whether the backbone stops ahead of its last max pool, whose place an
            average pool takes.
        is_only_output: Whether the backbone has neither further stages nor logits to offer.
    """

    is_flattened: bool = False
    replaces_max_pool: bool = False
    is_only_output: bool = False

    def flattens(self, pooling: str) -> bool:
        """Say whether a branch's pooling flattens the map."""
        return pooling == "flatten" or (pooling == "auto" and self.is_flattened)

    def vector(self, maps: Tensor, pooling: str) -> Tensor:
        """Return the (B, D) float32 features of (B, C, h, w) maps."""
        if self.replaces_max_pool:
            maps = nn.functional.avg_pool2d(maps, 2)
        return (maps.flatten(1) if self.flattens(pooling) else maps.mean((2, 3))).float()


def _last_map_in_timm(spec: BranchSpec) -> LastMap:
    """VGG is used as in Moung et al. (2021). Any other model has a pooling of its own."""
    is_vgg = str(spec.name).startswith("vgg")
    return LastMap(is_flattened=is_vgg, replaces_max_pool=is_vgg)


class SmallCNN(nn.Module):
    """Five unpadded 3×3 convolutions; at 224² the last map is 64×11×11."""

    last_map = LastMap(is_flattened=True, is_only_output=True)

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        inputs = 1
        for outputs, pooled in ((32, True), (64, True), (64, False), (64, True), (64, True)):
            convolution = nn.Conv2d(inputs, outputs, 3)
            nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
            self.layers.extend([convolution, nn.ReLU(inplace=True)])
            if pooled:
                self.layers.append(nn.MaxPool2d(2))
            inputs = outputs

    def forward(self, slices: Tensor) -> list[Tensor]:
        """Return the last map."""
        return [self.layers(slices - 0.5)]


class NormVGG16(nn.Module):
    """Sixteen 3×3 convolutions with batch norm, and dropout after each of five max pools."""

    last_map = LastMap(is_only_output=True)

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        inputs = 1
        for depth, outputs in ((2, 64), (2, 128), (4, 256), (4, 512), (4, 512)):
            for _ in range(depth):
                convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
                self.layers.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
                inputs = outputs
            self.layers.extend([nn.MaxPool2d(2), nn.Dropout(0.2)])

    def forward(self, slices: Tensor) -> list[Tensor]:
        """Return the last map."""
        return [self.layers(slices - 0.5)]


class PretrainedCNN(nn.Module):
    """A model from a library, fed the grey slice in the normalisation of its weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1))

    def forward(self, slices: Tensor) -> Output:
        """Return the model's output."""
        colours = ((slices - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        output: Output = self.model(colours)
        return output


class TorchvisionBackbone(PretrainedCNN):
    """GoogLeNet and ShuffleNet, which timm lacks."""

    def __init__(self, name: str, spec: BranchSpec) -> None:
        from torchvision import models

        if spec.pooling in ("flatten", "stages") or spec.options:
            raise ValueError(
                "it takes no options, and has only its own pooling, lungs, lesions or logits"
            )
        # GoogLeNet's weights expect this input transform; its auxiliary heads would lie unused.
        options = {
            "transform_input": True,
            "aux_logits": False,
            "init_weights": not spec.is_pretrained,
        }
        model = models.get_model(_TORCHVISION[name], **(options if name == "googlenet" else {}))
        weights = models.get_model_weights(_TORCHVISION[name]).DEFAULT
        if spec.pooling != "logits":
            model.fc = nn.Identity()
        if spec.weights:
            load_all(model, read_state(spec.weights), spec.weights, name)
        elif spec.pretrained:
            try:
                load_all(model, weights.get_state_dict(check_hash=True), weights.url, name)
            except (OSError, RuntimeError) as error:
                raise CovnetError(
                    f"Could not get the pretrained weights of {name} ({str(error)[:160]}). "
                    f"Download {weights.url} and name it in `weights`."
                ) from error
        super().__init__(model, weights.transforms().mean, weights.transforms().std)
        self.last_layer = _LAST_LAYERS[name] if spec.pooling in OF_STAGES else None

    def forward(self, slices: Tensor) -> Output:
        """Return the model's output, or its last map."""
        if self.last_layer is None:
            return super().forward(slices)
        maps: list[Tensor] = []
        layer = self.model.get_submodule(self.last_layer)
        with layer.register_forward_hook(lambda *call: maps.append(call[2])):
            super().forward(slices)
        return maps


class TimmBackbone(PretrainedCNN):
    """Any timm model, with its own pooling or as the maps of some of its stages."""

    def __init__(self, name: str, spec: BranchSpec, size: int, stages: Sequence[int]) -> None:
        options: dict[str, Any] = {} if spec.pooling == "logits" else {"num_classes": 0}
        if stages:
            options = {"features_only": True, "out_indices": list(stages)}
        options |= _timm_options(spec, size)
        model: Any = create_timm(
            name, pretrained=spec.is_pretrained, weights=spec.weights, **options
        )
        super().__init__(model, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        self.last_map = _last_map_in_timm(spec)
        if self.last_map.replaces_max_pool and stages:
            _pool_before_relu(model)

    def forward(self, slices: Tensor) -> Output:
        """Return the model's output, with any maps as (B, C, h, w)."""
        with fastest_attention(slices.device):
            output = super().forward(slices)
        if isinstance(output, Tensor) or getattr(self.model, "output_fmt", None) != "NHWC":
            return output
        return [maps.permute(0, 3, 1, 2) for maps in output]


def _pool_before_relu(vgg: Any) -> None:
    """Swap each ReLU with the max pool after it. The result is the same, for a quarter of the work.

    A ReLU whose output is one of the wanted stages stays where it is.
    """
    for (name, layer), (next_name, following) in pairwise(list(vgg.items())):
        is_pair = isinstance(layer, nn.ReLU) and isinstance(following, nn.MaxPool2d)
        if is_pair and not {name, next_name} & set(vgg.return_layers):
            vgg[name], vgg[next_name] = following, nn.ReLU(inplace=True)


def _timm_options(spec: BranchSpec, size: int) -> dict[str, Any]:
    from timm.models import get_pretrained_cfg

    if reserved := list(filter(_RESERVED.fullmatch, spec.options)):
        raise ValueError(f"covnet sets timm's {reserved[0]} itself")
    config = get_pretrained_cfg(str(spec.name).partition(".")[0])
    return ({"img_size": size} if getattr(config, "fixed_input_size", False) else {}) | spec.options


def is_timm(name: str) -> bool:
    """Say whether a name is left to timm."""
    return name not in registry.parts("extractor") and name not in _TORCHVISION


def wanted_stages(spec: BranchSpec) -> list[int]:
    """Return the stages of a timm model whose maps a branch pools; none under its own pooling."""
    if spec.columns or not is_timm(str(spec.name)):
        return []
    last_map = _last_map_in_timm(spec)
    if spec.pooling in OF_STAGES:
        stages = spec.stages
    else:
        stages = [-1] if spec.pooling == "avg" or last_map.flattens(spec.pooling) else []
    # timm counts the max pool that is replaced as a stage of its own.
    return [stage - (last_map.replaces_max_pool and stage < 0) for stage in stages]


def stage_ends(spec: BranchSpec, size: int) -> list[str]:
    """Return the name of the last layer of each stage of a timm model, or of each block."""
    layout = timm_layout(str(spec.name), **_timm_options(spec, size))
    return [stage["module"] for stage in layout.feature_info]


def early_layers(model: nn.Module, spec: BranchSpec, size: int) -> list[nn.Module]:
    """Return a timm model's layers, and their containers, ahead of its `trained_stages`."""
    if not isinstance(model, TimmBackbone):
        raise ValueError("only a timm model has stages to train")
    ends = stage_ends(spec, size)[: -1 if model.last_map.replaces_max_pool else None]
    if not 0 < (count := spec.trained_stages or 0) < len(ends):
        raise ValueError(f"it has {len(ends)} stages, so trained_stages is 1 to {len(ends) - 1}")
    # When timm cuts a model short, it renames the layers, and may put them in a container `body`.
    last_frozen = re.sub("[._]", "[._]", ends[-count - 1])
    is_last_frozen = re.compile(rf"(model\.|body\.)*{last_frozen}([._].*)?").fullmatch
    names, layers = zip(*model.named_modules(), strict=True)
    places = [place for place, name in enumerate(names) if is_last_frozen(name)]
    later = layers[max(places, default=len(names)) + 1 :]
    if not any(list(layer.parameters(recurse=False)) for layer in later):
        raise ValueError(f"it has no weights in its last {count} stage(s), so raise trained_stages")
    return list(layers[: len(layers) - len(later)])


def from_library(spec: BranchSpec, size: int, stages: Sequence[int]) -> PretrainedCNN:
    """Return torchvision's or timm's model of a name, for slices of one size."""
    if (name := str(spec.name)) in _TORCHVISION:
        return TorchvisionBackbone(name, spec)
    check_timm_name(name, [*_TORCHVISION, *registry.parts("extractor")])
    return TimmBackbone(name, spec, size, stages)
