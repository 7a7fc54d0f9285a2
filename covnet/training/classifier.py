"""Training the fusion network."""

from collections.abc import Iterator, Sequence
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
from covnet.data.cohort import Cohort
from covnet.data.intake import Intake
from covnet.data.tables.checks import check_inputs
from covnet.data.tables.classes import spelling
from covnet.errors import CovnetError
from covnet.inference.checkpoints import load
from covnet.inference.decision import Decision, choose_decision
from covnet.inference.familiarity import Familiar
from covnet.inference.features import FeatureCache
from covnet.inference.predictor import Predictor
from covnet.inference.table import reweighted
from covnet.models import BranchSpec, FusionNetwork, HeadSpec, NetworkSpec, WindowSpec
from covnet.models.backbones import PretrainedCNN
from covnet.models.network import Output
from covnet.models.scaling import Scaler
from covnet.models.selection import EntropySelection
from covnet.segmentation import Masker
from covnet.training.head_fitting import examples, fit_head, scan_labels
from covnet.training.losses import Loss
from covnet.training.optimizer import Optimization
from covnet.training.task import Task

_RESCALING_SLICES = 256
_MEASURED_SLICES = 2000


class Classifier(Task):
    """A CNN and handcrafted descriptors side by side, under one head.

    Args:
        classes: The class names, with a binary task's positive one last.
        backbone: The CNN branch, or null for none.
        branches: Further branches by name. A null entry drops one that a recipe has.
        head: The classifier over all branches' features.
        window: A learnable intensity window ahead of the branches.
        segmenter: The U-Net for the masks that need one: `builtin`, which is the default, a run,
            or a recipe to train first.
        augmentation: Random changes to training batches. With null, the features of frozen
            backbones and of descriptors are computed once and cached.
        blank_lungs: A control: every branch sees the slice with its lungs blanked.
        balance: Weight the loss so that every class counts the same; or give the weights by class,
            as in `{covid: 3}`. The probabilities are risks at the training prevalence either way.
        specificity: Sensitivity is also reported at this specificity, fixed on validation.
        optimizer: How the weights are trained.
        fusion: What joins the branches' features: concat, gated, or one that you have registered.
        loss: What training minimises.
        compile: Run the backbones that are trained through `torch.compile`.
        intake: How scans are read and their slices chosen.
        start: A trained model to go on with, in place of a new one.
    """

    model: Predictor
    kind = Predictor
    metrics = ("accuracy", "balanced_accuracy", "auc")

    def __init__(
        self,
        classes: Sequence[str],
        backbone: BranchSpec | None = None,
        branches: dict[str, BranchSpec] | None = None,
        head: HeadSpec = HeadSpec(),
        window: WindowSpec | None = None,
        segmenter: str | None = None,
        augmentation: Augmentation | None = None,
        blank_lungs: bool = False,
        balance: bool | dict[str, float] = True,
        specificity: float = 0.9,
        optimizer: Optimization = Optimization(),
        fusion: str = "concat",
        loss: Loss = Loss(),
        *,
        compile: bool = False,
        intake: Intake = Intake(),
        start: Predictor | None = None,
    ) -> None:
        if "backbone" in (branches or {}):
            raise CovnetError("model.branches cannot have one named backbone: use model.backbone.")
        if backbone is not None and backbone.name is None:
            raise CovnetError("The backbone has no name. Set --model.backbone.name, such as vgg16.")
        if not 0 < specificity < 1:
            raise CovnetError("model.specificity must lie between 0 and 1, such as 0.9.")
        named = {"backbone": backbone, **(branches or {})}
        specs = {key: spec.under(key) for key, spec in named.items() if spec is not None}
        if blank_lungs:
            specs = {
                k: replace(spec, region="outside_lungs", mask="unet") for k, spec in specs.items()
            }
        if start is None:
            needs_unet = any(spec.needs_unet for spec in specs.values())
            masker = _masker(segmenter) if segmenter and needs_unet else None
            spec = NetworkSpec(list(classes), specs, intake.canvas, head, window, fusion=fusion)
            start = Predictor(FusionNetwork(spec, masker), intake=intake)
        super().__init__(start, optimizer, augmentation.build() if augmentation else None, compile)
        if start.network.is_fitted and loss != Loss():
            raise CovnetError(
                f"The {head.kind} head is fitted by a loss of its own, so model.loss would have no "
                "effect. Add --model.head.kind=fc."
            )
        self.loss, self.loss_settings = loss.build(len(classes)), loss
        self.specificity = specificity
        self.balance = _by_class(balance, start.classes) if isinstance(balance, dict) else balance
        self.pretrained = {key for key, spec in specs.items() if spec.is_pretrained}
        self._features: FeatureCache | None = None
        if start.network.is_fitted:
            # A Trainer needs something to optimise, and DDP refuses a model without a gradient.
            self.placeholder = nn.Parameter(torch.zeros(()))
            self.strict_loading = False

    @property
    def features(self) -> FeatureCache:
        """The cached features of the Trainer's data."""
        assert self._features is not None
        return self._features

    def _prepare(self, *parts: str) -> None:
        """Fill the feature cache for some sets, and weigh their classes."""
        cohort = self.data.cohort
        self._features = FeatureCache(self.model, cohort, cohort.rows(*parts), self.runtime)
        self.class_weights = {
            part: self.weigh(cohort.labels[cohort.rows(part)]).to(self.runtime.device)
            for part in parts
        }

    def weigh(self, labels: Tensor) -> Tensor:
        """Return the weight of each class in a loss over some examples."""
        counts = self._counts(labels)
        if isinstance(self.balance, list):
            return torch.tensor(self.balance)
        return counts.sum() / (len(counts) * counts) if self.balance else torch.ones(len(counts))

    def _counts(self, labels: Tensor) -> Tensor:
        return labels.bincount(minlength=len(self.model.classes)).clamp_min(1)

    def fit_columns(self, cohort: Cohort) -> None:
        """Learn to encode any clinical columns from the training set, or refuse them."""
        for encoder in self.model.network.clinical.values():
            ranks.on_first(partial(check_inputs, cohort, encoder.columns))
            scans = cohort.table.drop_duplicates(["scan", "part"])
            columns = {
                str(name): values[scans.index].to_numpy() for name, values in cohort.columns.items()
            }
            patients, training = scans["patient"].to_numpy(), scans["part"].eq("train").to_numpy()
            ranks.on_each(partial(encoder.fit, columns, patients, training))

    def on_fit_start(self) -> None:
        """Fit to the training set all that gradients do not train."""
        super().on_fit_start()
        cohort, network = self.data.cohort, self.model.network
        training = cohort.rows("train")
        self.model.ordered = self.data.order is not None
        self.fit_columns(cohort)
        self._prepare("train", "val")
        self._plain = self._plain_decision(cohort)
        for key, branch in network.branches.items():
            batches = partial(self.features.stream, key, ranks.share(training))
            if isinstance(branch.selection, EntropySelection):
                branch.selection.fit(batches, ranks.gather)
            if isinstance(branch.scaler, Scaler):
                branch.scaler.total = ranks.total
                if branch.static:
                    branch.scaler.fit(map(branch.selection, batches()))
        sample = training[:: -(-len(training) // _MEASURED_SLICES)]
        slices = (cohort.layers(sample[at : at + 32]) for at in range(0, len(sample), 32))
        self.model.familiar = Familiar.of(slices, odd_window=cohort.odd_window)
        if network.is_fitted:
            fit_head(self, self.model, self.features, self.weigh)

    def _plain_decision(self, cohort: Cohort) -> Decision:
        scans, taught = (of(self.model, cohort, "train") for of in (scan_labels, examples))
        counts, weights = self._counts(taught).numpy(), self.weigh(taught).numpy()
        return Decision.at_prevalence(counts, self._counts(scans).numpy(), counts * weights)

    def on_fit_end(self) -> None:
        """Leave the scalers independent of any ranks."""
        for scaler in self.modules():
            if isinstance(scaler, Scaler):
                scaler.total = torch.clone

    def on_validation_start(self) -> None:
        """Measure afresh the scaling of branches that train.

        Running statistics lag some steps behind the weights, and come from augmented slices. That
        shifts every logit the same way, at worst all to one side of the threshold.
        """
        if self.trainer.state.fn != "fit":
            self._prepare("val")
        elif not self.trainer.sanity_checking:
            sample = ranks.share(self._rescaled_rows)
            for key, branch in self.model.network.branches.items():
                if isinstance(branch.scaler, Scaler) and not branch.static:
                    branch.scaler.fit(self.features.stream(key, sample))

    @property
    def rescaled_batches(self) -> float:
        """The batches of the training set that pass through the model before each validation."""
        return len(self._rescaled_rows) / self.data.step_size

    @property
    def _rescaled_rows(self) -> list[int]:
        training = self.data.cohort.rows("train")
        return training[:: -(-len(training) // _RESCALING_SLICES)]

    def on_test_start(self) -> None:
        """Fill the feature cache."""
        self._prepare("test")

    on_predict_start = on_test_start

    def completed(self, batch: Batch) -> Batch:
        """Add the columns' features and, unless it was augmented, the cached ones to a batch."""
        features = {
            key: own.encode(batch.columns) for key, own in self.model.network.clinical.items()
        }
        if not self.trainer.training or self.needs.augment is None:
            features |= self.features.completed(batch).features
        if self.device.type == "cuda" and torch.accelerator.is_available():
            features = {key: values.pin_memory() for key, values in features.items()}
        return batch._replace(features=features)

    def _answer(self, batch: Batch, part: str) -> tuple[Tensor, Output]:
        """Return each slice's weighted loss, and the network's output."""
        output = self.model.network.classify(*batch.inputs)
        return self.loss(output.logits, batch.labels) * self.class_weights[part][
            batch.labels
        ], output

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Take a step. A fitted head needs none, so the Trainer goes on to validate it."""
        if not self.model.network.is_fitted:
            return super().training_step(batch, batch_idx)
        self.trainer.should_stop = True
        return self.placeholder * 0

    def losses(self, batch: Batch) -> Tensor:
        """Return each slice's weighted loss."""
        return self._answer(batch, "train")[0] + self.model.network.penalty()

    def assess(self, batch: Batch) -> tuple[Tensor, ...]:
        """Return each slice's loss, probabilities and attention score."""
        losses, output = self._answer(batch, "test" if self.trainer.testing else "val")
        return losses, output.logits.softmax(1), output.attention

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the (B, classes) risks."""
        return self.model.mean_logits(self.model.each(*batch.inputs)).softmax(1)

    def score(self, rows: np.ndarray, *values: np.ndarray) -> dict[str, float]:
        """Score the slices. While fitting, also choose this epoch's rule for whole scans."""
        classes, cohort = self.model.classes, self.data.cohort
        probabilities, attention = values
        if self.trainer.state.fn == "fit":
            rule, ordered = self._plain, self.model.ordered
            self.model.decision = rule
            table = self.model.table(cohort.table.loc[rows], probabilities[:, None], attention)
            if "attention" in table:
                rule = replace(rule, aggregation="attention")
            elif not self.data.group:  # a rule that suits some hospitals does not suit another
                rule = choose_decision(table, classes, rule, ordered=ordered)
            self.model.decision = rule.with_cuts(table, classes, self.specificity, ordered=ordered)
        truth = cohort.labels[rows], len(classes)
        called, risks = probabilities, reweighted(probabilities, self.model.decision.slice_factors)
        scores = {"accuracy": multiclass_accuracy(torch.tensor(called), *truth, "micro")}
        if len(truth[0].unique()) == len(classes):
            scores["balanced_accuracy"] = multiclass_accuracy(torch.tensor(called), *truth, "macro")
            scores["auc"] = multiclass_auroc(torch.tensor(risks), *truth)
        return {name: value.item() for name, value in scores.items()}

    def networks(self) -> list[nn.Module]:
        """Return the extractors that learn."""
        return [own.extractor for own in self.model.network.branches.values() if own.learns]

    def own_rates(self) -> Iterator[tuple[nn.Module, dict[str, float]]]:
        """Yield the pretrained backbones and the window."""
        network = self.model.network
        for key, branch in network.branches.items():
            if isinstance(branch.extractor, PretrainedCNN) and key in self.pretrained:
                yield branch.extractor, {"lr": self.optimization.pretrained_lr}
        if network.window is not None:
            yield network.window, {"lr": self.optimization.window_lr, "weight_decay": 0.0}


def _by_class(weights: dict[str, float], classes: Sequence[str]) -> list[float]:
    """Return the weights in the order of the classes. A class without one gets 1."""
    given = {spelling(name): float(weight) for name, weight in weights.items()}
    for name, weight in weights.items():
        if spelling(name) not in map(spelling, classes) or weight <= 0:
            raise CovnetError(
                f"model.balance has `{name}: {weight}`. It gives weights above 0 to any of: "
                f"{', '.join(classes)}."
            )
    return [given.get(spelling(name), 1.0) for name in classes]


def is_recipe(segmenter: str | None) -> bool:
    """Say whether `model.segmenter` names a U-Net that has to be trained first."""
    return Path(segmenter or "").suffix in (".yaml", ".yml")


def _masker(run: str) -> Masker:
    if is_recipe(run):
        raise CovnetError(f"{run} is a recipe. Train it first, or let `covnet.train` do both.")
    if not isinstance(model := load(run), Masker):
        raise CovnetError(f"model.segmenter must be the run of a U-Net, and {run} is a classifier.")
    return model
