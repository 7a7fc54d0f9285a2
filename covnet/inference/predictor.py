"""A trained classifier, with the rules that turn its slices' answers into a scan's."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from covnet.data.intake import Intake
from covnet.data.needs import Needs
from covnet.errors import CovnetError
from covnet.imaging import Canvas
from covnet.inference.adaptations import Adaptation
from covnet.inference.calibration import Calibration
from covnet.inference.decision import Decision, common_decision
from covnet.inference.familiarity import Familiar
from covnet.inference.saliency import Explanation, explain
from covnet.inference.table import slice_table, with_attention
from covnet.models import FusionNetwork
from covnet.models.clinical import Clinical, Columns
from covnet.models.network import Output
from covnet.segmentation import Masker, OpenLungSVM


class Predictor(nn.Module):
    """Maps (N, 1, H, W) slices in [0, 1], of any size, to (N, classes) logits.

    Attributes:
        network: The fusion network.
        decision: How a scan's slices become one answer.
        intake: How scans are read and their slices chosen. The canvas is the network's.
        familiar: What the training slices looked like, if that was recorded.
        ordered: Whether the classes are grades.
        adaptations: What `covnet.adapt` has done to it, from the first time to the last.
    """

    def __init__(
        self,
        network: FusionNetwork,
        decision: Decision | None = None,
        intake: Intake = Intake(),
        familiar: Familiar | None = None,
        ordered: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.decision = network, decision or Decision()
        self.intake = replace(intake, canvas=network.spec.canvas)
        self.familiar, self.ordered = familiar, ordered
        self.adaptations: tuple[Adaptation, ...] = ()
        self.selector = OpenLungSVM() if intake.open_lungs == "hog_svm" else None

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

    @property
    def calibrations(self) -> list[Calibration]:
        """What turns each network's probabilities for a slice into risks."""
        return [self.decision.slices]

    def forward(self, slices: Tensor) -> Tensor:
        """Return the logits, whose softmax is the risk of each class."""
        return self.mean_logits(self.each(self.canvas(slices)))

    def each(
        self,
        slices: Tensor,
        masks: Mapping[str, Tensor] = {},
        known: Mapping[str, Tensor] = {},
        columns: Columns = {},
    ) -> Output:
        """Return what every network's `classify` gives, with the networks along a second axis."""
        return self.decide(self.fuse(slices, masks, known, columns))

    def fuse(
        self,
        slices: Tensor,
        masks: Mapping[str, Tensor] = {},
        known: Mapping[str, Tensor] = {},
        columns: Columns = {},
    ) -> list[Tensor]:
        """Return what each network's head sees."""
        masks = masks or self.network.masks(slices)
        if self.networks[1:]:  # The folds share one pass through their common branches.
            missing = [key for key in self.common_branches if key not in known]
            known = {**known, **self.network.extract(slices, missing, masks)}
        return [
            net.fuse(slices, masks if net.masks is self.network.masks else {}, known, columns)
            for net in self.networks
        ]

    def decide(self, fused: Sequence[Tensor]) -> Output:
        """Apply each network's head to its own features, and stack the outputs."""
        outputs = map(FusionNetwork.decide, self.networks, fused)
        return Output(*(torch.stack(values, 1) for values in zip(*outputs, strict=True)))

    def mean_logits(self, outputs: Output) -> Tensor:
        """Return the logits of the networks' mean, whose softmax is the risk of each class."""
        slopes, intercepts = self._as_tensors(self.calibrations, outputs.logits)
        return (outputs.logits * slopes + intercepts)[:, 0]

    def _as_tensors(self, rules: Sequence[Calibration], like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (rules, 1) slopes and the (rules, classes) intercepts of some calibrations."""
        neutral = (1.0,) * len(self.classes)
        factors = like.new_tensor([rule.factors or neutral for rule in rules])
        return like.new_tensor([[rule.slope] for rule in rules]), factors.log()

    def mean_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Average (N, networks, classes) probabilities, on the scale that `decision` takes."""
        return probabilities[:, 0].astype(float)

    def table(
        self, rows: pd.DataFrame, probabilities: np.ndarray, attention: np.ndarray
    ) -> pd.DataFrame:
        """Return some rows with their (N, networks, classes) probabilities and (N,) attention."""
        mean = self.mean_probabilities(probabilities)
        table = slice_table(rows, mean, self.classes, self.decision.slices)
        return with_attention(table, attention) if self.network.attends else table

    def with_decision(self, decision: Decision) -> Self:
        """Return a model that shares these networks, and turns their output into other answers."""
        other = copy.copy(self)
        other.decision = decision
        return other

    def discard_adaptations(self) -> None:
        """Drop any correction, which no longer fits once the model is trained again."""
        self.adaptations, self.network.correction = (), None
        self.network.spec = replace(self.network.spec, is_corrected=False)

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
        masks = {kind: self.canvas(mask[None].float()) for kind, mask in given.items()}
        if target is None:
            with torch.no_grad():
                outputs = self.eval().each(
                    on_canvas, self.network.masks(on_canvas, masks), {}, columns
                )
            target = self.classes[int(outputs.logits.softmax(2).mean(1).argmax())]
        if target not in self.classes:
            raise CovnetError(f"The model's classes are {', '.join(self.classes)}, not {target!r}.")
        return explain(self.networks, on_canvas, target, masks, columns)


class FoldMean(Predictor):
    """The mean of a cross-validation's models. It averages their probabilities."""

    def __init__(self, folds: Sequence[Predictor]) -> None:
        first, decision = folds[0], common_decision([fold.decision for fold in folds])
        familiar = Familiar.of_all([fold.familiar for fold in folds])
        super().__init__(first.network, decision, first.intake, familiar, first.ordered)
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

    @property
    def calibrations(self) -> list[Calibration]:
        """The calibration of each fold."""
        return [fold.decision.slices for fold in self.folds]

    def mean_logits(self, outputs: Output) -> Tensor:
        """Return the logarithm of the folds' mean risks, under the model's own calibration."""
        slopes, intercepts = self._as_tensors(self.calibrations, outputs.logits)
        by_fold = (outputs.logits * slopes + intercepts).log_softmax(2)
        logits = by_fold.logsumexp(1) - math.log(len(self.folds))
        rules = Calibration.mean(self.calibrations), self.decision.slices
        slopes, intercepts = self._as_tensors(rules, logits)
        # The two calibrations are the same unless the model was adapted.
        return (logits - intercepts[0]) * (slopes[1] / slopes[0]) + intercepts[1]

    def mean_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Average the folds' risks, and undo the folds' mean calibration."""
        by_fold = zip(self.calibrations, probabilities.astype(float).swapaxes(0, 1), strict=True)
        risks = np.mean([calibration.risks(values) for calibration, values in by_fold], 0)
        return Calibration.mean(self.calibrations).inverse(risks)


def _are_equal(modules: Sequence[nn.Module | None]) -> bool:
    first, *others = ([] if m is None else list(m.state_dict().values()) for m in modules)
    return all(all(map(torch.equal, first, other)) for other in others)


Model = Predictor | Masker


def needs_of(model: Model) -> Needs:
    """Return what a model asks of a dataset."""
    if isinstance(model, Masker):
        # It deals with the field itself, since its masks lie on the scan's own grid.
        return Needs(
            model.canvas, model.hu_window, "all", any_window=False, usual_field=False, classes=None
        )
    intake = replace(model.intake, any_window=bool(model.familiar and model.familiar.odd_window))
    parts: dict[str, Any] = {"selector": model.selector, "masks": model.network.masks}
    return Needs(**vars(intake) | parts, classes=tuple(model.classes))
