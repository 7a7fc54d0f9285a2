"""What a checkpoint holds: a model, and the plain data that rebuilds it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from covnet.errors import CovnetError
from covnet.evaluation.decision import Decision, common_decision
from covnet.evaluation.saliency import Explanation, explain
from covnet.imaging import Canvas
from covnet.models import BranchSpec, FusionNetwork, HeadSpec, NetworkSpec, WindowSpec
from covnet.models.branch import Extractors
from covnet.segmentation import OpenLungSVM, UNet, UNetSpec, is_open, lung_area, segment
from covnet.training.checkpoint import FORMAT, HEADER, read_checkpoint

OpenLungs = Literal["lung_area", "hog_svm", "all"]
_PREFIX = "model."
# A checkpoint has all its weights, so rebuilding neither downloads nor reads any.
_NO_FETCHING: dict[str, Any] = {"pretrained": False, "weights": None}


class Predictor(nn.Module):
    """Maps (N, 1, H, W) slices in [0, 1], of any size, to (N, classes) logits.

    Attributes:
        network: The fusion network.
        decision: How a scan's slices become one answer.
        open_lungs: How a volume's slices are chosen for that answer.
    """

    def __init__(
        self,
        network: FusionNetwork,
        decision: Decision | None = None,
        open_lungs: OpenLungs = "lung_area",
    ) -> None:
        super().__init__()
        self.network = network
        self.decision = decision or Decision()
        self.open_lungs = open_lungs
        self.selector = OpenLungSVM() if open_lungs == "hog_svm" else None

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the logits. A binary task's positive is last."""
        return self.network.classes

    @property
    def device(self) -> torch.device:
        """Where the model's tensors lie."""
        return next(chain(self.parameters(), self.buffers())).device

    @property
    def canvas(self) -> Canvas:
        """The size and fit that slices are brought to."""
        return self.network.spec.canvas

    @property
    def networks(self) -> list[FusionNetwork]:
        """The networks whose probabilities are averaged."""
        return [module for module in self.modules() if isinstance(module, FusionNetwork)]

    def forward(self, slices: Tensor) -> Tensor:
        """Return the logits."""
        logits: Tensor = self.network(slices)
        return logits

    def explain(self, picture: Tensor, target: str | None = None) -> Explanation:
        """Trace the evidence for a class, by default the most probable, in one (1, H, W) slice."""
        on_canvas = self.canvas(picture[None]).to(self.device)
        if target is None:
            with torch.no_grad():
                target = self.classes[int(self.eval()(on_canvas).argmax())]
        if target not in self.classes:
            raise CovnetError(f"The model's classes are {', '.join(self.classes)}, not {target!r}.")
        return explain(self.networks, on_canvas, target)

    def open_slices(self, volume: Tensor) -> Tensor:
        """Say which of a volume's slices count towards its answer."""
        if self.selector is not None:
            parts = (self.canvas(part).to(self.device) for part in volume.split(32))
            margins = [self.selector(part) for part in parts]
            return torch.cat(margins).cpu() > 0
        if self.open_lungs == "all":
            return torch.ones(len(volume), dtype=torch.bool)
        return is_open(lung_area(volume))

    def header(self) -> dict[str, Any]:
        """Return the plain data that, with the tensors, rebuilds this model."""
        spec = asdict(self.network.spec)
        for part in (*spec["branches"].values(), spec["unet"] or {}):
            part.update(_NO_FETCHING if part else {})
        rules = {"decision": asdict(self.decision), "open_lungs": self.open_lungs}
        return {"format": FORMAT, "task": "classification", **spec, **rules}


class FoldMean(Predictor):
    """The mean of a cross-validation's models. Its logits are the log of their mean probability."""

    def __init__(self, folds: Sequence[Predictor]) -> None:
        super().__init__(folds[0].network, common_decision([fold.decision for fold in folds]))
        self.open_lungs, self.selector = folds[0].open_lungs, folds[0].selector
        self.others = nn.ModuleList(fold.network for fold in folds[1:])
        self._shared = [key for key in self.network.branches if self._is_shared(key)]

    def _is_shared(self, key: str) -> bool:
        """Say whether a branch gives all folds the same features, so that one pass will do."""
        first, *others = (network.branches[key] for network in self.networks)
        if not first.static or first.spec.needs_unet:
            return False
        weights = first.extractor.state_dict().values()
        return all(
            other.spec == first.spec
            and all(map(torch.equal, weights, other.extractor.state_dict().values()))
            for other in others
        )

    def forward(self, slices: Tensor) -> Tensor:
        """Return the logits."""
        on_canvas = self.canvas(slices)
        known = self.network.extract(on_canvas, self._shared)
        logs = torch.stack([net.classify(on_canvas, known).log_softmax(1) for net in self.networks])
        return logs.logsumexp(0).log_softmax(1)

    def header(self) -> dict[str, Any]:
        """Refuse: a checkpoint holds one network."""
        raise CovnetError("A mean of folds cannot be saved as one checkpoint. Copy its folder.")


class Masker(nn.Module):
    """Maps (N, 1, H, W) slices in [0, 1] to (N, 2, H, W) logits of lungs and lesions."""

    def __init__(self, unet: UNet, canvas: Canvas) -> None:
        super().__init__()
        self.unet = unet
        self.canvas = canvas

    def forward(self, slices: Tensor) -> Tensor:
        """Return the logits of one pass. `segment` gives better masks."""
        return self.canvas.restore(self.unet(self.canvas(slices)), (slices.size(2), slices.size(3)))

    def segment(self, scan: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lungs and lesions of one scan's slices, each (N, H, W) bool."""
        return segment(self.unet, self.canvas, scan)

    def header(self) -> dict[str, Any]:
        """Return the plain data that, with the tensors, rebuilds this model."""
        spec = {"unet": asdict(self.unet.spec) | _NO_FETCHING, "canvas": asdict(self.canvas)}
        return {"format": FORMAT, "task": "segmentation", **spec}


def as_checkpoint(model: Predictor | Masker) -> dict[str, Any]:
    """Return the contents of a checkpoint that holds a model alone."""
    return {HEADER: model.header(), "state_dict": model.state_dict(prefix=_PREFIX)}


def _build(header: dict[str, Any], extractors: Extractors) -> Predictor | Masker:
    canvas = Canvas(**header["canvas"])
    unet = header["unet"] and replace(UNetSpec(**header["unet"]), **_NO_FETCHING)
    if header["task"] == "segmentation":
        return Masker(UNet(unet), canvas)
    spec = NetworkSpec(
        classes=header["classes"],
        branches={k: BranchSpec(**b | _NO_FETCHING) for k, b in header["branches"].items()},
        canvas=canvas,
        head=HeadSpec(**header["head"]),
        window=header["window"] and WindowSpec(**header["window"]),
        unet=unet,
        unet_canvas=header["unet_canvas"] and Canvas(**header["unet_canvas"]),
    )
    network = FusionNetwork(spec, extractors)
    return Predictor(network, Decision(**header["decision"]), header["open_lungs"])


def read_model(path: Path, extractors: Extractors = {}) -> Predictor | Masker:
    """Rebuild the model in a checkpoint file, in eval mode on the CPU."""
    checkpoint = read_checkpoint(path)
    try:
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
            model = _build(checkpoint[HEADER], extractors)
        tensors = checkpoint["state_dict"].items()
        model.load_state_dict({key.removeprefix(_PREFIX): tensor for key, tensor in tensors})
    except CovnetError as error:
        raise CovnetError(f"Cannot load {path}. {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = " ".join(repr(error).split())[:200]
        raise CovnetError(f"{path} does not describe a whole covnet model: {cause}") from error
    return model.eval()
