"""Training the fusion network."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_auroc

from covnet import ranks
from covnet.data.augmentation import Augmentation
from covnet.data.batches import Batch
from covnet.data.module import SliceData
from covnet.errors import CovnetError
from covnet.evaluation.decision import choose_decision, slice_table
from covnet.imaging import Canvas
from covnet.models import BranchSpec, FusionNetwork, HeadSpec, NetworkSpec, WindowSpec
from covnet.models.backbones import PretrainedCNN
from covnet.models.branch import Extractors
from covnet.models.scaling import Scaler
from covnet.models.selection import EntropySelection
from covnet.segmentation import UNetSpec
from covnet.training.features import FeatureCache
from covnet.training.hardware import Runtime
from covnet.training.optimizer import Optimization
from covnet.training.run_folder import RunFolder
from covnet.training.task import Task
from covnet.training.trained import Masker, Predictor, read_model

_RESCALING_SLICES = 256


def _read_masker(run: str) -> Masker:
    model = read_model(RunFolder.checkpoint_of(run))
    if not isinstance(model, Masker):
        raise CovnetError(f"model.segmenter must be the run of a U-Net, and {run} is a classifier.")
    return model


class Classifier(Task):
    """A CNN and handcrafted descriptors side by side, under one head.

    Args:
        backbone: The CNN branch, or null for none.
        branches: Further branches by name. A null entry drops one that a recipe has.
        head: The classifier over all branches' features.
        window: A learnable intensity window ahead of the branches.
        segmenter: The U-Net for the regions that need one: a run, or a recipe to train first.
        pretrain: Train the backbone first, alone under this head, and then freeze it.
        augmentation: Random changes to training batches. With null, the features of frozen
            backbones and of descriptors are computed once and cached.
        blank_lungs: A control: every branch sees the slice with its lungs blanked.
        balance: Weight the loss so that every class counts the same.
        specificity: Sensitivity is also reported at this specificity, fixed on validation.
        optimizer: How the weights are trained.
    """

    model: Predictor

    def __init__(
        self,
        backbone: BranchSpec | None = None,
        branches: dict[str, BranchSpec] | None = None,
        head: HeadSpec = HeadSpec(),
        window: WindowSpec | None = None,
        segmenter: str | None = None,
        pretrain: HeadSpec | None = None,
        augmentation: Augmentation | None = None,
        blank_lungs: bool = False,
        balance: bool = True,
        specificity: float = 0.9,
        optimizer: Optimization = Optimization(),
    ) -> None:
        super().__init__(optimizer)
        if "backbone" in (branches or {}):
            raise CovnetError("model.branches cannot have one named backbone: use model.backbone.")
        if backbone is not None and backbone.name is None:
            raise CovnetError("The backbone has no name. Set --model.backbone.name, such as vgg16.")
        if pretrain is not None:
            if backbone is None or backbone.frozen or pretrain.kind != "fc":
                raise CovnetError(
                    "model.pretrain needs an fc head and a backbone that is not frozen. To do "
                    "without that stage, set --model.pretrain=null."
                )
            backbone = replace(backbone, frozen=True)
        if not 0 < specificity < 1:
            raise CovnetError("model.specificity must lie between 0 and 1, such as 0.9.")
        self.pretrain, self.specificity = pretrain, specificity
        self.planned_unet: tuple[UNetSpec, Canvas] | None = None
        named = {"backbone": backbone, **(branches or {})}
        self.branches = {key: branch for key, branch in named.items() if branch is not None}
        if blank_lungs:
            self.branches = {
                key: replace(branch, region="outside_lungs", mask="fuzzy")
                for key, branch in self.branches.items()
            }
        self.head, self.window, self.segmenter, self.balance = head, window, segmenter, balance
        # In a list, so that kornia's modules stay out of the checkpoint and keep their mode.
        self._augment = [augmentation.build()] if augmentation else []

    @property
    def _needs_unet(self) -> bool:
        return any(branch.needs_unet for branch in self.branches.values())

    @property
    def trains_unet(self) -> bool:
        """Whether a U-Net has to be trained first."""
        return self._needs_unet and Path(self.segmenter or "").suffix in (".yaml", ".yml")

    def build(self, data: SliceData, extractors: Extractors) -> Predictor:
        """Return a new network for the data's classes, with its pretrained weights."""
        spec = NetworkSpec(data.name_classes(), self.branches, data.canvas, self.head, self.window)
        masker = None
        if self.planned_unet is not None:
            unet, canvas = self.planned_unet
            spec = replace(spec, unet=replace(unet, pretrained=False), unet_canvas=canvas)
        elif self.segmenter and self._needs_unet:
            masker = _read_masker(self.segmenter)
            spec = replace(spec, unet=masker.unet.spec, unet_canvas=masker.canvas)
        network = FusionNetwork(spec, extractors)
        if network.is_fitted and data.views > 1 and not self._augment:
            raise CovnetError("data.views above 1 needs model.augmentation. Set --data.views=1.")
        if masker is not None and network.unet is not None:
            network.unet.load_state_dict(masker.unet.state_dict())
        return Predictor(network, open_lungs=data.open_lungs)

    def prepare(self, data: SliceData, runtime: Runtime, seed: int) -> None:
        """Fill the feature cache, and fit the static branches' selection and scaling."""
        super().prepare(data, runtime, seed)
        network, training = self.model.network, data.rows("train")
        self.features = FeatureCache(network, data, runtime)
        self.features.fill(data.rows("train", "val"))
        for key, branch in network.branches.items():
            batches = partial(self.features.stream, key, ranks.share(training))
            if isinstance(branch.selection, EntropySelection):
                branch.selection.fit(batches)
            if isinstance(branch.scaler, Scaler) and branch.static:
                branch.scaler.fit(map(branch.selection, batches()))
        self.labels = data.slices().labels
        self.class_weights = {
            part: self._class_weights(self.labels[data.rows(part)]).to(runtime.device)
            for part in ("train", "val")
        }

    def _class_weights(self, labels: Tensor) -> Tensor:
        counts = labels.bincount(minlength=len(self.model.classes)).clamp_min(1)
        return len(labels) / (len(counts) * counts) if self.balance else torch.ones(len(counts))

    def _cross_entropy(self, logits: Tensor, labels: Tensor, part: str) -> Tensor:
        # Targets as probabilities avoid NLLLoss, which deterministic CUDA may refuse.
        targets = nn.functional.one_hot(labels, logits.size(1)).float()
        return nn.functional.cross_entropy(
            logits, targets, self.class_weights[part], reduction="none"
        )

    @torch.no_grad()
    def augmented(self, slices: Tensor) -> Tensor:
        """Return a random view of each slice."""
        with torch.autocast(slices.device.type, enabled=False):
            changed: Tensor = self._augment[0](slices)
        return changed.clamp(0, 1)

    def losses(self, batch: Batch) -> Tensor:
        """Return each slice's weighted cross-entropy."""
        network = self.model.network
        if self._augment:
            logits = network.classify(self.augmented(batch.slices))
        else:
            logits = network.classify(batch.slices, self.features.known(batch))
        return self._cross_entropy(logits, batch.labels, "train") + network.penalty()

    def on_validation_start(self) -> None:
        """Measure afresh the scaling of branches that train.

        Running statistics lag some steps behind the weights, and come from augmented slices. That
        shifts every logit the same way, at worst all to one side of the threshold.
        """
        training = self.data.rows("train")
        sample = ranks.share(training[:: -(-len(training) // _RESCALING_SLICES)])
        for key, branch in self.model.network.branches.items():
            if isinstance(branch.scaler, Scaler) and not branch.static:
                branch.scaler.fit(self.features.stream(key, sample))

    def validate(self, batch: Batch) -> Tensor:
        """Return each slice's loss and probabilities."""
        logits = self.model.network.classify(batch.slices, self.features.known(batch))
        loss = self._cross_entropy(logits, batch.labels, "val")
        return torch.column_stack([loss, logits.softmax(1)])

    def score(self, rows: np.ndarray, values: np.ndarray) -> dict[str, float]:
        """Score the slices, and choose this epoch's rule for whole scans."""
        classes = self.model.classes
        table = slice_table(self.data.manifest.loc[rows], values, classes)
        rule = choose_decision(table, classes)
        self.model.decision = rule.with_cuts(table, classes, self.specificity)
        probabilities, labels = torch.from_numpy(values), self.labels[rows]
        scores = {"accuracy": multiclass_accuracy(probabilities, labels, len(classes), "micro")}
        if len(labels.unique()) == len(classes):
            scores["auc"] = multiclass_auroc(probabilities, labels, len(classes))
        return {name: value.item() for name, value in scores.items()}

    def own_rates(self) -> Iterator[tuple[nn.Module, dict[str, float]]]:
        """Yield the pretrained backbones and the window."""
        network = self.model.network
        for key, branch in network.branches.items():
            if isinstance(branch.extractor, PretrainedCNN) and self.branches[key].pretrained:
                yield branch.extractor, {"lr": self.optimization.pretrained_lr}
        if network.window is not None:
            yield network.window, {"lr": self.optimization.window_lr, "weight_decay": 0.0}
