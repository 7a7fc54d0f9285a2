"""Grad-CAM for any extractor, whose layers are found by watching it run."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from covnet.imaging import resize
from covnet.models.branch import Branch

_MIN_SIDE = 7  # In a coarser map, one cell covers a large part of the slice.
# The output of these layers may be an attention matrix, which would be mistaken for a map.
_PASSING = (nn.Dropout, nn.Identity, nn.Softmax)


def _as_map(output: Tensor) -> Tensor | None:
    """Return a layer's output as (B, C, side, side), if it has a layout in space."""
    if output.ndim == 3:  # These are a transformer's tokens, of which the patches come last.
        side = math.isqrt(output.size(1))
        return output[:, -side * side :].reshape(len(output), side, side, -1).permute(0, 3, 1, 2)
    if output.ndim == 4 and output.size(2) == output.size(3):
        return output
    if output.ndim == 4 and output.size(1) == output.size(2):
        return output.permute(0, 3, 1, 2)
    return None


class _WithMasks(nn.Module):
    """A branch as a function of its view alone."""

    def __init__(self, branch: Branch, masks: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.branch, self.masks = branch, masks

    def forward(self, view: Tensor) -> Tensor:
        features: Tensor = self.branch(view, self.masks)
        return features


def _layers(branch: Branch, view: Tensor) -> dict[int, nn.Module]:
    """Return the last layer of each side whose map reaches the features."""
    calls: dict[nn.Module, list[object]] = defaultdict(list)
    hooks = [
        module.register_forward_hook(lambda layer, _, output: calls[layer].append(output))
        for module in branch.extractor.modules()
        if not isinstance(module, _PASSING)
    ]
    try:
        features = branch(view)
    finally:
        for hook in hooks:
            hook.remove()
    outputs = {
        layer: output
        for layer, (output, *again) in calls.items()
        if not again
        and isinstance(output, Tensor)
        and output.requires_grad
        and _as_map(output) is not None
        and (output.ndim == 4 or isinstance(layer, nn.LayerNorm))
    }
    if not outputs:
        return {}
    gradients = torch.autograd.grad(
        features.square().sum(), list(outputs.values()), materialize_grads=True
    )
    layers = {}
    for layer, gradient in zip(outputs, gradients, strict=True):
        if (maps := _as_map(gradient)) is not None and maps.size(2) > 1 and maps.any():
            layers[maps.size(2)] = layer
    return layers


def _is_unpadded(extractor: nn.Module) -> bool:
    convolutions = (m for m in extractor.modules() if type(m) is nn.Conv2d)
    return any(c.stride == (1, 1) != c.kernel_size and c.padding == (0, 0) for c in convolutions)


def grad_cam(
    branch: Branch, view: Tensor, masks: Mapping[str, Tensor], direction: Tensor
) -> Tensor | None:
    """Map what moves a branch's features in a direction, or return None if it has no such layer.

    Args:
        branch: The branch, trained or frozen.
        view: (1, 1, S, S), its region of the slice.
        masks: Its masks, by their role.
        direction: (D,), the gradient of a score by the branch's features.
    """
    from pytorch_grad_cam import GradCAM  # This import takes a second.

    # Without this gradient, a frozen backbone would record no graph.
    view = view.detach().requires_grad_()
    watched = list(branch.taps)
    margin = 0
    if not watched:
        if not (layers := _layers(branch, view)):
            return None
        side = min((side for side in layers if side >= _MIN_SIDE), default=max(layers))
        watched = [layers[side]]
        if _is_unpadded(branch.extractor):  # The map then covers only the middle of the view.
            stride = 2 ** int(math.log2(branch.size / side))
            margin = round(view.size(2) * (1 - side * stride / branch.size) / 2)
    method = GradCAM(_WithMasks(branch, masks), watched, reshape_transform=_as_map)
    # `with GradCAM(...)` is avoided, because its `__exit__` hides an IndexError.
    try:
        heat = torch.from_numpy(method(view, [lambda features: features @ direction]))[None]
    finally:
        method.activations_and_grads.release()
        branch.zero_grad()
    inner = view.size(2) - 2 * margin
    return nn.functional.pad(resize(heat, (inner, inner)), (margin,) * 4).to(view.device)
