"""CNNs as extractors: each maps (B, 1, H, W) in [0, 1] to (B, D)."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from covnet.models.specs import BranchSpec
from covnet.segmentation import create_timm

Pooling = Literal["auto", "avg", "flatten"]


def _pool(maps: Tensor, pooling: Pooling) -> Tensor:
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


class TimmBackbone(nn.Module):
    """Any timm model, fed the grey slice in the normalisation of its weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, spec: BranchSpec, size: int) -> None:
        from timm.models import get_pretrained_cfg

        super().__init__()
        self.is_vgg = name.startswith("vgg")
        self.pooling: Pooling = (
            "flatten" if self.is_vgg and spec.pooling == "auto" else spec.pooling
        )
        options: dict[str, Any] = {"num_classes": 0}
        if self.pooling != "auto":
            # VGG stops ahead of its last max pool, which `forward` replaces by an average pool.
            options = {"features_only": True, "out_indices": (-2 if self.is_vgg else -1,)}
        if getattr(get_pretrained_cfg(name.partition(".")[0]), "fixed_input_size", False):
            options["img_size"] = size
        self.model = create_timm(name, pretrained=spec.pretrained, weights=spec.weights, **options)
        config: Any = self.model.pretrained_cfg
        self.register_buffer("mean", torch.tensor(config["mean"]).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(config["std"]).view(1, -1, 1, 1))

    def forward(self, slices: Tensor) -> Tensor:
        """Return the features."""
        colours = ((slices - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if self.pooling == "auto":
            features: Tensor = self.model(colours)
            return features
        (maps,) = self.model(colours)
        if getattr(self.model, "output_fmt", None) == "NHWC":
            maps = maps.permute(0, 3, 1, 2)
        return _pool(nn.functional.avg_pool2d(maps, 2) if self.is_vgg else maps, self.pooling)


SCRATCH_CNNS = {"small_cnn": SmallCNN, "norm_vgg16": NormVGG16}
