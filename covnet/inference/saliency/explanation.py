"""One slice's decision, traced back through every branch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from covnet.inference.saliency.grad_cam import grad_cam
from covnet.inference.saliency.shares import shapley_values
from covnet.models import FusionNetwork
from covnet.models.masks import lesion_logits


@dataclass(frozen=True)
class Explanation:
    """The evidence for one class in one slice.

    Attributes:
        image: (S, S), the slice on the canvas.
        target: The class that is explained.
        maps: (S, S) in [0, 1] for each branch: Grad-CAM for a CNN, the size of the gradient for
            a descriptor, and the lesion map for a branch that it guides. Empty under
            a head without a gradient, such as trees.
        log_odds: What each branch adds to the class's log-odds, beyond an average training slice.
    """

    image: Tensor
    target: str
    maps: dict[str, Tensor]
    log_odds: dict[str, float]

    @property
    def shares(self) -> dict[str, float]:
        """The log-odds as shares of their total size. A negative one speaks against the class."""
        total = sum(map(abs, self.log_odds.values())) or 1.0
        return {key: value / total for key, value in self.log_odds.items()}


def explain(
    networks: Sequence[FusionNetwork],
    image: Tensor,
    target: str,
    given: Mapping[str, Tensor] = {},
    columns: Mapping[str, np.ndarray] = {},
) -> Explanation:
    """Explain a class in a (1, 1, S, S) slice on the canvas, averaging over some networks."""
    number = networks[0].classes.index(target)
    with _with_gradients():
        image = image.detach().clone()
        traces = [_trace(n.eval(), image, n.masks(image, given), columns, number) for n in networks]
    maps, values = zip(*traces, strict=True)
    summed = {
        key: torch.stack([by_key[key] for by_key in maps]).sum(0)[0, 0].cpu() for key in maps[0]
    }
    return Explanation(
        image[0, 0].cpu(),
        target,
        {key: heat / heat.max().clamp_min(1e-30) for key, heat in summed.items()},
        dict(zip(networks[0].branches, np.mean(values, 0).tolist(), strict=True)),
    )


@contextmanager
def _with_gradients() -> Iterator[None]:
    """Record gradients, and allow the backward passes that deterministic CUDA lacks."""
    was = torch.are_deterministic_algorithms_enabled()
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.use_deterministic_algorithms(was, warn_only=warns)


def _trace(
    network: FusionNetwork,
    image: Tensor,
    masks: Mapping[str, Tensor],
    columns: Mapping[str, np.ndarray],
    target: int,
) -> tuple[dict[str, Tensor], np.ndarray]:
    def log_odds(blocks: Sequence[Tensor]) -> Tensor:
        fused = network.fusion(dict(zip(network.branches, blocks, strict=True)))
        (logits,) = network.decide(fused).logits
        odds: Tensor = logits[target] - torch.cat(
            [logits[:target], logits[target + 1 :]]
        ).logsumexp(0)
        return odds

    windowed = (network.window(image) if network.window else image).detach().requires_grad_()
    seen = {key: b.view(windowed, masks) for key, b in network.branches.items()}
    views = {key: view for key, (view, _) in seen.items()}
    known = network.extract(image, list(network.clinical), masks, columns)
    features = {
        key: known[key] if key in known else branch(*seen[key])
        for key, branch in network.branches.items()
    }
    leaves = {key: values.detach().requires_grad_() for key, values in features.items()}
    blocks = list(network.blocks(leaves).values())
    score, maps = log_odds(blocks), {}
    if score.requires_grad:
        directions = torch.autograd.grad(score, list(leaves.values()), materialize_grads=True)
        for (key, branch), direction in zip(network.branches.items(), directions, strict=True):
            if "lesion_score" in branch.spec.masks:  # Such a branch sees only the lesions.
                maps[key] = _blurred(
                    lesion_logits(masks[branch.spec.masks["lesion_score"]]).sigmoid()
                )
                continue
            if not features[key].requires_grad:
                continue
            heat = grad_cam(branch, *seen[key], direction[0]) if branch.has_weights else None
            if heat is None:
                heat = _blurred(_backpropagated(features[key], windowed, direction).abs())
            else:  # The branch's view may be a crop, so its map is moved back onto the canvas.
                reach = _backpropagated(views[key], windowed, torch.ones_like(heat))
                heat = _backpropagated(views[key], windowed, heat) / reach.clamp_min(1e-6)
            maps[key] = heat.nan_to_num(0, 0, 0)
    return maps, shapley_values(blocks, log_odds)


def _backpropagated(output: Tensor, source: Tensor, weights: Tensor) -> Tensor:
    return torch.autograd.grad(output, source, weights, retain_graph=True)[0]


def _blurred(heat: Tensor) -> Tensor:
    """Smooth a map, since the gradients of single pixels look like noise."""
    from kornia.filters import gaussian_blur2d

    sigma = heat.size(2) / 100
    return gaussian_blur2d(heat, 2 * int(3 * sigma) + 1, (sigma, sigma))
