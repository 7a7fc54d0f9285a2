"""The file of the built-in weights: tensors and plain data, with convolutions in 8 bits."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import nn

from covnet.imaging import Canvas
from covnet.segmentation.inference.masker import Masker
from covnet.segmentation.inference.views import view_classifier
from covnet.segmentation.unet import UNet, UNetSpec
from covnet.storage.atomic import atomic_path

BUILTIN_VERSION = 1
"""The version of the built-in weights that new models and `covnet segment builtin` use."""


def builtin_weights(version: int) -> Path:
    """Return the file of one version. Earlier versions choose the slices of stored models."""
    return Path(__file__).parents[1] / f"weights/builtin-{version}.ckpt"


BUILTIN_WEIGHTS = builtin_weights(BUILTIN_VERSION)


@dataclass(frozen=True)
class Weights:
    """A segmenter, and the classifier of views that was fitted on its features."""

    masker: Masker
    views: nn.Sequential


def write_weights(weights: Weights, path: Path) -> None:
    """Write a file for :func:`read_weights`. Each filter is scaled and rounded to 8 bits."""
    masker = weights.masker
    tensors, scales = dict(masker.unet.state_dict()), {}
    for name, tensor in tensors.items():
        if tensor.ndim == 4:
            scales[name] = tensor.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12) / 127
            tensors[name] = (tensor / scales[name]).round().to(torch.int8).contiguous()
    contents = {
        "unet": asdict(masker.unet.spec) | {"pretrained": False, "weights": None},
        "canvas": asdict(masker.canvas),
        "scout": masker.scout,
        "tensors": tensors,
        "scales": scales,
        "views": dict(weights.views.state_dict()),
    }
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        torch.save(contents, file)


def read_weights(path: Path) -> Weights:
    """Read a file of :func:`write_weights`, in eval mode on the CPU."""
    contents = torch.load(path, map_location="cpu", weights_only=True)
    # The caller's random numbers are left alone, and the modules must outlive its inference mode.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"):
        unet = UNet(UNetSpec(**contents["unet"]))
        views = view_classifier(len(contents["views"]["0.running_mean"]))
        scales = contents["scales"]
        unet.load_state_dict({k: v * scales.get(k, 1) for k, v in contents["tensors"].items()})
        views.load_state_dict(contents["views"])
        unet.to(memory_format=torch.channels_last)
    masker = Masker(unet, Canvas(**contents["canvas"]), contents["scout"])
    return Weights(masker.eval(), views.eval())
