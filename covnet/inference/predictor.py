"""A trained classifier, with the rules that turn its slices' answers into a scan's."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from covnet.data.needs import Needs, OpenLungs
from covnet.errors import CovnetError
from covnet.imaging import LUNG_WINDOW, SLICE_STEP, Canvas
from covnet.inference.decision import Decision, common_decision
from covnet.inference.familiarity import Familiar
from covnet.inference.saliency import Explanation, explain
from covnet.inference.table import slice_table, with_attention
from covnet.models import FusionNetwork
from covnet.models.clinical import Clinical
from covnet.segmentation import Masker, OpenLungSVM


class Predictor(nn.Module):
    """Maps (N, 1, H, W) slices in [0, 1], of any size, to (N, classes) logits.

    Attributes:
        network: The fusion network.
        decision: How a scan's slices become one answer.
        open_lungs: How a volume's slices are chosen for that answer.
        hu_window: The Hounsfield units that were black and white in training.
        familiar: What the training slices looked like, if that was recorded.
        ordered: Whether the classes are grades.
        slice_step: The millimetres between the slices that are taken from a thin-slice volume.
    """

    def __init__(
        self,
        network: FusionNetwork,
        decision: Decision | None = None,
        open_lungs: OpenLungs = "builtin",
        hu_window: tuple[int, int] = LUNG_WINDOW,
        familiar: Familiar | None = None,
        ordered: bool = False,
        slice_step: float = SLICE_STEP,
    ) -> None:
        super().__init__()
        self.network = network
        self.decision = decision or Decision()
        self.open_lungs, self.hu_window, self.familiar = open_lungs, hu_window, familiar
        self.ordered, self.slice_step = ordered, slice_step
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
        return [self.network]

    @property
    def encoders(self) -> list[Clinical]:
        """The clinical branches of all those networks."""
        return [encoder for network in self.networks for encoder in network.clinical.values()]

    @property
    def common_branches(self) -> list[str]:
        """The branches whose features of a slice are fixed, and the same for all networks."""
        return [
            key
            for key, branch in self.network.branches.items()
            if branch.static and not branch.spec.columns
        ]

    def forward(self, slices: Tensor) -> Tensor:
        """Return the logits, whose softmax is the risk of each class."""
        return self.as_risks(self.network(slices))

    def as_risks(self, logits: Tensor) -> Tensor:
        """Move a network's (B, classes) logits to the prevalence of the training set."""
        factors = self.decision.slice_factors
        return logits if factors is None else logits + logits.new_tensor(factors).log()

    def each(
        self,
        slices: Tensor,
        masks: Mapping[str, Tensor] = {},
        known: Mapping[str, Tensor] = {},
        columns: Mapping[str, np.ndarray] = {},
    ) -> Tensor:
        """Return what every network's `attend` gives, as (B, networks, classes + 1)."""
        return self.network.attend(
            slices, masks, _with_columns(self.network, known, columns, slices)
        )[:, None]

    def table(self, rows: pd.DataFrame, answers: np.ndarray) -> pd.DataFrame:
        """Return some rows with the networks' (N, classes + 1) probabilities and attention."""
        table = slice_table(rows, answers, self.classes, self.decision.slice_factors)
        return (
            with_attention(table, answers[:, -1])
            if self.network.spec.head.kind == "attention"
            else table
        )

    def explain(
        self,
        image: Tensor,
        target: str | None = None,
        given: Mapping[str, Tensor] = {},
        columns: Mapping[str, np.ndarray] = {},
    ) -> Explanation:
        """Trace the evidence for a class, by default the predicted one, in one (1, H, W) slice.

        Args:
            image: The slice.
            target: The class.
            given: Its own (1, H, W) `lungs` and `lesions`, for a model that needs them.
            columns: Its one value in each column, for a model that needs them.
        """
        on_canvas = self.canvas(image[None]).to(self.device)
        own = {kind: self.canvas(mask[None].float()) for kind, mask in given.items()}
        if target is None:
            with torch.no_grad():
                each = self.eval().each(on_canvas, self.network.masks(on_canvas, own), {}, columns)
            target = self.classes[int(each[..., :-1].softmax(2).mean(1).argmax())]
        if target not in self.classes:
            raise CovnetError(f"The model's classes are {', '.join(self.classes)}, not {target!r}.")
        return explain(self.networks, on_canvas, target, own, columns)

    def open_slices(self, volume: Tensor, by_area: Tensor) -> Tensor:
        """Say which of a volume's slices count, given those that `open_by_area` accepts."""
        if self.selector is not None:
            parts = (self.canvas(part).to(self.device) for part in volume.split(32))
            if (chosen := torch.cat([self.selector(part) for part in parts]).cpu() > 0).any():
                return chosen
        return by_area


class FoldMean(Predictor):
    """The mean of a cross-validation's models. It averages their probabilities."""

    def __init__(self, folds: Sequence[Predictor]) -> None:
        first, decision = folds[0], common_decision([fold.decision for fold in folds])
        familiar = Familiar.of_all([fold.familiar for fold in folds])
        rules = first.open_lungs, first.hu_window, familiar, first.ordered, first.slice_step
        super().__init__(first.network, decision, *rules)
        self.selector = first.selector
        self.others = nn.ModuleList(fold.network for fold in folds[1:])
        self._same_masks = _are_equal([network.unet for network in self.networks])
        self._common = [key for key in super().common_branches if self._is_common(key)]
        self.folds = tuple(folds)
        for network in self.networks[1:]:
            for key in self._common:
                network.branches[key].extractor = self.network.branches[key].extractor
            if self._same_masks:
                network.unet, network.masks = self.network.unet, self.network.masks

    @property
    def networks(self) -> list[FusionNetwork]:
        """The networks whose probabilities are averaged."""
        return [self.network, *cast("Iterable[FusionNetwork]", self.others)]

    @property
    def common_branches(self) -> list[str]:
        """The branches for which one pass will do."""
        return self._common

    def _is_common(self, key: str) -> bool:
        first, *others = branches = [network.branches[key] for network in self.networks]
        return (
            (self._same_masks or not first.spec.needs_unet)
            and all(other.spec == first.spec for other in others)
            and _are_equal([branch.extractor for branch in branches])
        )

    def each(
        self,
        slices: Tensor,
        masks: Mapping[str, Tensor] = {},
        known: Mapping[str, Tensor] = {},
        columns: Mapping[str, np.ndarray] = {},
    ) -> Tensor:
        """Return what every network's `attend` gives, as (B, networks, classes + 1)."""
        masks = masks or self.network.masks(slices)
        missing = [key for key in self._common if key not in known]
        known = {**known, **self.network.extract(slices, missing, masks)}
        logits = [
            net.attend(
                slices,
                masks if self._same_masks or not number else {},
                _with_columns(net, known, columns, slices),
            )
            for number, net in enumerate(self.networks)
        ]
        return torch.stack(logits, 1)

    def forward(self, slices: Tensor) -> Tensor:
        """Return the logits, whose softmax is the risk of each class."""
        mean = self.each(self.canvas(slices))[..., :-1].log_softmax(2).logsumexp(1)
        return self.as_risks(mean).log_softmax(1)


def _with_columns(
    network: FusionNetwork,
    known: Mapping[str, Tensor],
    columns: Mapping[str, np.ndarray],
    like: Tensor,
) -> dict[str, Tensor]:
    """Add a network's own encoding of the columns: each fold has learnt its own."""
    encoded = network.encode(columns) if columns else {}
    return {**known, **{key: values.to(like.device) for key, values in encoded.items()}}


def _are_equal(modules: Sequence[nn.Module | None]) -> bool:
    first, *others = ([] if m is None else list(m.state_dict().values()) for m in modules)
    return all(all(map(torch.equal, first, other)) for other in others)


Model = Predictor | Masker


def needs_of(model: Model) -> Needs:
    """Return what a model asks of a dataset."""
    if isinstance(model, Masker):
        return Needs(None, model.canvas, model.hu_window)
    rules = model.hu_window, model.open_lungs, model.selector
    return Needs(
        *(tuple(model.classes), model.canvas, *rules, model.network.masks),
        slice_step=model.slice_step,
        any_window=model.familiar is not None and model.familiar.odd_window,
    )
