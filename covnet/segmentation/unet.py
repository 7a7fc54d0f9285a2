"""A U-Net that marks lungs and lesions."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covnet.errors import CovnetError
from covnet.pretrained import create_timm, timm_layout
from covnet.process.gradients import reaching_all


@dataclass(frozen=True)
class UNetSpec:
    """The architecture of a U-Net.

    Args:
        encoder: A timm model such as ``resnet18``, or none for the classic encoder, which is
            trained from scratch.
        pretrained: Whether a timm encoder starts from its pretrained weights.
        weights: A local file with those weights, read in place of the download.
        depth: How many times the encoder halves the slice.
        width: Channels at the decoder's finest level. Each coarser level has twice as many.
        dropout: The share of values dropped at the bottom of the U.
    """

    encoder: str | None = None
    pretrained: bool = True
    weights: str | None = None
    depth: int = 3
    width: int = 16
    dropout: float = 0.5

    def __post_init__(self) -> None:
        if self.depth < 1 or self.width < 1:
            raise CovnetError(
                f"A U-Net's depth and width must be at least 1, not {self.depth} and {self.width}."
            )
        if not 0 <= self.dropout < 1:
            raise CovnetError(f"A U-Net's dropout must lie in [0, 1), not {self.dropout}.")


class UNet(nn.Module):
    """Slices ``(B, 1, H, W)`` in [0, 1] to logits ``(B, 2, H, W)``: lungs, then lesions.

    The two channels are independent sigmoids, since a lesion is also lung. Every operation has
    a deterministic backward pass on CUDA.

    Example:
        >>> UNet(UNetSpec(depth=2, width=4))(torch.rand(2, 1, 30, 45)).shape
        torch.Size([2, 2, 30, 45])
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: UNetSpec) -> None:
        super().__init__()
        self.spec = spec
        self.encoder: nn.Module
        if spec.encoder is None:
            strides = [2**level for level in range(spec.depth + 1)]
            channels = [spec.width * stride for stride in strides]
            self.encoder = _ClassicEncoder(channels)
            mean, std = 0.5, 0.25
        else:
            encoder = _timm_encoder(spec.encoder, spec)
            strides, channels = encoder.feature_info.reduction(), encoder.feature_info.channels()
            mean, std = fmean(encoder.pretrained_cfg["mean"]), fmean(encoder.pretrained_cfg["std"])
            self.encoder = encoder
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))
        self.dropout = nn.Dropout(spec.dropout)
        self.decoder = nn.ModuleList()
        below = channels[-1]
        for level in reversed(range(len(channels) - 1)):
            self.decoder.append(_UpBlock(below, channels[level], spec.width * 2**level))
            below = spec.width * 2**level
        # A timm encoder has no features at full size, so its head also enlarges.
        self.head = nn.Sequential(
            nn.Conv2d(below, 2 * strides[0] ** 2, 3, padding=1), nn.PixelShuffle(strides[0])
        )
        self._stride = strides[-1]

    def forward(self, slices: Tensor) -> Tensor:
        """Return the logits of lungs and lesions for every pixel."""
        height, width = slices.shape[-2:]
        logits = self.decode(self.encode(slices))[..., :height, :width].contiguous()
        return reaching_all(self.encoder, logits)

    def encode(self, slices: Tensor) -> list[Tensor]:
        """Return the encoder's features, finest first, of slices padded to fit its stride."""
        height, width = slices.shape[-2:]
        x = F.pad(
            (slices - self.mean) / self.std, (0, -width % self._stride, 0, -height % self._stride)
        )
        # Channels-last is faster. With one channel, torch records that layout only in a copy.
        return list(self.encoder(x.to(memory_format=torch.channels_last, copy=True)))

    def decode(self, features: list[Tensor]) -> Tensor:
        """Return the logits for the features from :meth:`encode`."""
        *skips, x = features
        x = self.dropout(x)
        for block, skip in zip(self.decoder, reversed(skips), strict=True):
            x = block(x, skip)
        logits: Tensor = self.head(x)
        return logits


def _timm_encoder(name: str, spec: UNetSpec) -> Any:
    """Return a timm model's first stages, each half the size of the last, down to the depth."""
    remedy = "Choose a convolutional model such as resnet18, and a depth from 2 to 5."
    try:
        layout = timm_layout(name, features_only=True)
    except (RuntimeError, AttributeError) as error:
        raise CovnetError(f"{name} cannot serve as a U-Net's encoder. {remedy}") from error
    strides = [s for s in layout.feature_info.reduction() if s <= 2**spec.depth]
    if (
        len(strides) < 2
        or strides[-1] != 2**spec.depth
        or any(coarse != 2 * fine for fine, coarse in pairwise(strides))
        or getattr(layout, "output_fmt", "NCHW") != "NCHW"
    ):
        raise CovnetError(
            f"{name} cannot serve as a U-Net's encoder of depth {spec.depth}. {remedy}"
        )
    return create_timm(
        name,
        pretrained=spec.pretrained,
        weights=spec.weights,
        features_only=True,
        out_indices=tuple(range(len(strides))),
        in_chans=1,
    )


def _convolution(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def _double_convolution(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(_convolution(inputs, outputs), _convolution(outputs, outputs))


class _ClassicEncoder(nn.Module):
    def __init__(self, channels: list[int]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(_double_convolution(*c) for c in pairwise([1, *channels]))

    def forward(self, x: Tensor) -> list[Tensor]:
        features: list[Tensor] = []
        for stage in self.stages:
            features.append(stage(F.max_pool2d(features[-1], 2) if features else x))
        return features


class _UpBlock(nn.Module):
    def __init__(self, below: int, skip: int, width: int) -> None:
        super().__init__()
        self.enlarge = nn.ConvTranspose2d(below, width, 2, stride=2)
        # Narrowing a pretrained encoder's wide features keeps the decoder light.
        self.narrow = nn.Identity() if skip == width else _convolution(skip, width, kernel=1)
        self.merge = _double_convolution(2 * width, width)

    def forward(self, below: Tensor, skip: Tensor) -> Tensor:
        merged: Tensor = self.merge(torch.cat([self.enlarge(below), self.narrow(skip)], dim=1))
        return merged
