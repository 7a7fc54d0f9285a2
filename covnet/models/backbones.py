"""CNNs as extractors: each maps (B, 1, H, W) in [0, 1] to (B, D)."""

from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor, nn

from covnet.errors import CovnetError
from covnet.models.pooling import pool_stages
from covnet.models.specs import BranchSpec, Pooling
from covnet.segmentation import CLASSICAL_MASKS, create_timm

_TORCHVISION = {"googlenet": "googlenet", "shufflenet": "shufflenet_v2_x1_0"}


def _pool(maps: Tensor, pooling: Pooling) -> Tensor:
    if pooling in ("logits", "stages"):
        raise ValueError(f"it has no {pooling} to take")
    return maps.flatten(1) if pooling == "flatten" else maps.mean((2, 3))


class SmallCNN(nn.Module):
    """Five unpadded 3×3 convolutions; at 224² the last map is 64×11×11."""

    def __init__(self, pooling: Pooling = "auto") -> None:
        super().__init__()
        self.pooling: Pooling = "flatten" if pooling == "auto" else pooling
        self.layers = nn.Sequential()
        inputs = 1
        for outputs, pooled in ((32, True), (64, True), (64, False), (64, True), (64, True)):
            convolution = nn.Conv2d(inputs, outputs, 3)
            nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
            self.layers.extend([convolution, nn.ReLU(inplace=True)])
            if pooled:
                self.layers.append(nn.MaxPool2d(2))
            inputs = outputs

    def forward(self, slices: Tensor) -> Tensor:
        """Return the features."""
        return _pool(self.layers(slices - 0.5), self.pooling)


class NormVGG16(nn.Module):
    """Sixteen 3×3 convolutions with batch norm, and dropout after each of five max pools."""

    def __init__(self, pooling: Pooling = "auto") -> None:
        super().__init__()
        self.pooling = pooling
        self.layers = nn.Sequential()
        inputs = 1
        for depth, outputs in ((2, 64), (2, 128), (4, 256), (4, 512), (4, 512)):
            for _ in range(depth):
                convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
                self.layers.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
                inputs = outputs
            self.layers.extend([nn.MaxPool2d(2), nn.Dropout(0.2)])

    def forward(self, slices: Tensor) -> Tensor:
        """Return the features."""
        return _pool(self.layers(slices - 0.5), self.pooling)


class PretrainedCNN(nn.Module):
    """A model from a library, fed the grey slice in the normalisation of its weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1))

    def forward(self, slices: Tensor) -> Tensor:
        """Return the model's output."""
        colours = ((slices - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        output: Tensor = self.model(colours)
        return output


class TorchvisionBackbone(PretrainedCNN):
    """GoogLeNet and ShuffleNet, which timm lacks."""

    def __init__(self, name: str, spec: BranchSpec, size: int) -> None:
        from torchvision import models

        if spec.pooling in ("flatten", "stages"):
            raise ValueError("it has only its own pooling, and logits")
        # GoogLeNet's weights expect this input transform; its auxiliary heads would lie unused.
        options = {
            "transform_input": True,
            "aux_logits": False,
            "init_weights": not spec.pretrained,
        }
        model = models.get_model(_TORCHVISION[name], **(options if name == "googlenet" else {}))
        weights = models.get_model_weights(_TORCHVISION[name]).DEFAULT
        if spec.pretrained:
            try:
                state = (
                    torch.load(Path(spec.weights).expanduser(), "cpu", weights_only=True)
                    if spec.weights
                    else weights.get_state_dict(check_hash=True)
                )
                model.load_state_dict({k: v for k, v in state.items() if not k.startswith("aux")})
            except (OSError, RuntimeError, UnpicklingError) as error:
                raise CovnetError(
                    f"Could not get the pretrained weights of {name} ({str(error)[:160]}). "
                    f"Download {weights.url} and name it in `weights`."
                ) from error
        if spec.pooling != "logits":
            model.fc = nn.Identity()
        super().__init__(model, weights.transforms().mean, weights.transforms().std)


class TimmBackbone(PretrainedCNN):
    """Any timm model."""

    def __init__(self, name: str, spec: BranchSpec, size: int) -> None:
        from timm.models import get_pretrained_cfg

        is_vgg = name.startswith("vgg")
        pooling: Pooling = "flatten" if is_vgg and spec.pooling == "auto" else spec.pooling
        options: dict[str, Any] = {"num_classes": 0} if pooling == "auto" else {}
        if pooling in ("avg", "flatten", "stages"):
            # VGG stops ahead of its last max pool, which `forward` replaces by an average pool.
            stages = spec.stages if pooling == "stages" else [-1]
            indices = [i - (is_vgg and i < 0) for i in stages]
            options = {"features_only": True, "out_indices": indices}
        if getattr(get_pretrained_cfg(name.partition(".")[0]), "fixed_input_size", False):
            options["img_size"] = size
        model: Any = create_timm(name, pretrained=spec.pretrained, weights=spec.weights, **options)
        super().__init__(model, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        self.is_vgg, self.pooling = is_vgg, pooling
        # These pass the pooled stages on unchanged, so that Grad-CAM has layers to watch.
        self.taps = nn.ModuleList(nn.Identity() for _ in spec.stages if pooling == "stages")
        self.find_lungs = CLASSICAL_MASKS[spec.mask] if spec.lung_pooling else None

    def forward(self, slices: Tensor) -> Tensor:
        """Return the features."""
        output = super().forward(slices)
        if self.pooling in ("auto", "logits"):
            return output
        channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        stages = [maps.permute(0, 3, 1, 2) if channels_last else maps for maps in output]
        if self.pooling == "stages":
            lungs = self.find_lungs(slices.detach()) if self.find_lungs else None
            return pool_stages([tap(s) for tap, s in zip(self.taps, stages, strict=True)], lungs)
        (maps,) = stages
        return _pool(nn.functional.avg_pool2d(maps, 2) if self.is_vgg else maps, self.pooling)


_FROM_SCRATCH = {"small_cnn": SmallCNN, "norm_vgg16": NormVGG16}
OTHER_CNNS = (*_FROM_SCRATCH, *_TORCHVISION)
"""The names that are not timm's."""


def create_cnn(name: str, spec: BranchSpec, size: int) -> nn.Module:
    """Return the CNN of a name, for slices of one size."""
    if name in _FROM_SCRATCH:
        return _FROM_SCRATCH[name](spec.pooling)
    return (TorchvisionBackbone if name in _TORCHVISION else TimmBackbone)(name, spec, size)
