"""CNNs and transformers. Each maps (B, 1, H, W) in [0, 1] to feature maps, or to (B, D)."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covnet import registry
from covnet.errors import CovnetError
from covnet.models.specs import OF_STAGES, BranchSpec
from covnet.models.weights import load_all, read_state
from covnet.pretrained import check_timm_name, create_timm, timm_layout

_TORCHVISION = {"googlenet": "googlenet", "shufflenet": "shufflenet_v2_x1_0"}
_LAST_LAYERS = {"googlenet": "inception5b", "shufflenet": "conv5"}
# Options also come from checkpoints, which must not choose what is downloaded or read.
_RESERVED = re.compile(r"pretrained.*|checkpoint_path|cache_dir|in_chans|features_only|out_indices")

Output = Tensor | list[Tensor]
"""A vector for each slice, or a (B, C, h, w) map for each stage."""


class SmallCNN(nn.Module):
    """Five unpadded 3×3 convolutions; at 224² the last map is 64×11×11."""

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

    def forward(self, slices: Tensor) -> Output:
        """Return the model's output, with any maps as (B, C, h, w)."""
        output = super().forward(slices)
        if isinstance(output, Tensor) or getattr(self.model, "output_fmt", None) != "NHWC":
            return output
        return [maps.permute(0, 3, 1, 2) for maps in output]


def _timm_options(spec: BranchSpec, size: int) -> dict[str, Any]:
    from timm.models import get_pretrained_cfg

    if reserved := list(filter(_RESERVED.fullmatch, spec.options)):
        raise ValueError(f"covnet sets timm's {reserved[0]} itself")
    config = get_pretrained_cfg(str(spec.name).partition(".")[0])
    return ({"img_size": size} if getattr(config, "fixed_input_size", False) else {}) | spec.options


def is_timm(name: str) -> bool:
    """Say whether a name is left to timm."""
    return name not in registry.parts("extractor") and name not in _TORCHVISION


def is_flattened(name: str, spec: BranchSpec) -> bool:
    """Say whether a backbone's last map is flattened, which is the default for two of them."""
    by_default = name == "small_cnn" or name.startswith("vgg")
    return spec.pooling == "flatten" or (spec.pooling == "auto" and by_default)


def wanted_stages(spec: BranchSpec) -> list[int]:
    """Return the stages of a timm model whose maps a branch pools; none under its own pooling."""
    if spec.columns or not is_timm(name := str(spec.name)):
        return []
    if spec.pooling in OF_STAGES:
        stages = spec.stages
    else:
        stages = [-1] if spec.pooling == "avg" or is_flattened(name, spec) else []
    # VGG stops ahead of its last max pool, which the branch replaces by an average pool.
    return [stage - (name.startswith("vgg") and stage < 0) for stage in stages]


def stage_ends(spec: BranchSpec, size: int) -> list[str]:
    """Return the name of the last layer of each stage of a timm model, or of each block."""
    layout = timm_layout(str(spec.name), **_timm_options(spec, size))
    return [stage["module"] for stage in layout.feature_info]


def early_layers(model: nn.Module, spec: BranchSpec, size: int) -> list[nn.Module]:
    """Return a timm model's layers, and their containers, ahead of its `trained_stages`."""
    if not isinstance(model, TimmBackbone):
        raise ValueError("only a timm model has stages to train")
    ends = stage_ends(spec, size)[: -1 if str(spec.name).startswith("vgg") else None]
    if not 0 < (count := spec.trained_stages or 0) < len(ends):
        raise ValueError(f"it has {len(ends)} stages, so trained_stages is 1 to {len(ends) - 1}")
    # timm renames layers when it cuts a model short.
    last = re.compile(rf"(model\.)*{re.sub('[._]', '[._]', ends[-count - 1])}([._].*)?")
    names, layers = zip(*model.named_modules(), strict=True)
    places = [at for at, name in enumerate(names) if last.fullmatch(name)]
    return list(layers[: max(places, default=len(names)) + 1])


def from_library(spec: BranchSpec, size: int, stages: Sequence[int]) -> PretrainedCNN:
    """Return torchvision's or timm's model of a name, for slices of one size."""
    if (name := str(spec.name)) in _TORCHVISION:
        return TorchvisionBackbone(name, spec)
    check_timm_name(name, [*_TORCHVISION, *registry.parts("extractor")])
    return TimmBackbone(name, spec, size, stages)
