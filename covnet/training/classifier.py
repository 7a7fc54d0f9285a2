"""Training the fusion network."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pytorch_lightning.callbacks import GradientAccumulationScheduler
from torch import Tensor, nn

from covnet.data.augmentation import Augmentation
from covnet.data.batches import Batch
from covnet.data.intake import Intake
from covnet.errors import CovnetError
from covnet.evaluation.metrics import VALIDATION_METRICS
from covnet.inference.checkpoints import load, restore_rules
from covnet.inference.predictor import Predictor
from covnet.models import BranchSpec, FusionNetwork, HeadSpec, NetworkSpec, WindowSpec
from covnet.models.backbones import PretrainedCNN
from covnet.models.network import Output
from covnet.models.scaling import Scaler
from covnet.process import ranks
from covnet.process.gradients import reaching_all
from covnet.segmentation import Masker
from covnet.storage.checkpoint import HEADER
from covnet.training.balance import Balance
from covnet.training.head_fitting import fit_head
from covnet.training.losses import Loss
from covnet.training.optimizer import Optimization
from covnet.training.preparation import Prepared, cached_features, prepare, slice_metrics
from covnet.training.task import Task

_RESCALING_SLICES = 256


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
        compile: Train the whole network through `torch.compile`, on a GPU as a CUDA graph.
        intake: How scans are read and their slices chosen.
        masker: A U-Net to take in place of `segmenter`.
        start: A trained model to go on with, in place of a new one.

    Example:
        Fuse a small CNN with Hu moments, and train both under a stock Trainer.

        >>> from pytorch_lightning import Trainer
        >>> from covnet.data.sets import Phantoms
        >>> from covnet.models import BranchSpec
        >>> task = Classifier(["non-covid", "covid"], BranchSpec("small_cnn"), {"hu": BranchSpec()})
        >>> task.model.network.feature_counts
        {'backbone': 7744, 'hu': 7}
        >>> Trainer(max_epochs=1).fit(task, Phantoms(people=16, depth=1))  # doctest: +SKIP
    """

    model: Predictor
    kind = Predictor
    metrics = VALIDATION_METRICS
    setting_classes: ClassVar = {
        "optimizer": Optimization,
        "loss": Loss,
        "augmentation": Augmentation,
    }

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
        masker: Masker | None = None,
        start: Predictor | None = None,
    ) -> None:
        if not 0 < specificity < 1:
            raise CovnetError("model.specificity must lie between 0 and 1, such as 0.9.")
        specs = branch_specs(backbone, branches, blank_lungs=blank_lungs)
        if start is None:
            if masker is None and segmenter and any(spec.needs_unet for spec in specs.values()):
                masker = _trained_masker(segmenter)
            spec = NetworkSpec(list(classes), specs, intake.canvas, head, window, fusion=fusion)
            start = Predictor(FusionNetwork(spec, masker), intake=intake)
        super().__init__(
            start,
            augmentation.build() if augmentation else None,
            (key for key, spec in specs.items() if spec.is_pretrained),
            augmentation=augmentation,
            balance=balance,
            specificity=specificity,
            optimizer=optimizer,
            loss=loss,
            compile=compile,
        )
        self.loss, self.loss_settings = loss.build(len(classes)), loss
        self.balance, self.specificity = Balance(balance, start.classes), specificity
        self._prepared: Prepared | None = None
        self._compiled: Callable[..., Output] | None = None

    @classmethod
    def from_model(cls, model: Predictor, **settings: Any) -> Self:
        """Return a task that goes on with a trained model."""
        return cls(settings.pop("classes", model.classes), start=model, **settings)

    @property
    def backbone(self) -> nn.Module | None:
        """The CNN of the branch `backbone`, as Lightning's `BackboneFinetuning` looks for it."""
        branch = self.model.network.branches.get("backbone")
        return None if branch is None else branch.extractor

    def fixed_modules(self) -> list[nn.Module]:
        """Return the frozen layers, the static branches, the U-Net and the choice of slices."""
        selector = self.model.selector
        return [*self.model.network.fixed_modules(), *(selector.modules() if selector else ())]

    def _weigh_classes(self, *parts: str) -> None:
        cohort = self.data.cohort
        self.class_weights = {
            part: self.balance.weights(cohort.labels[cohort.rows(part)]).to(self.runtime.device)
            for part in parts
        }

    def prepare_training(self) -> None:
        """Fit to the training set all that gradients do not train."""
        self._prepared = prepare(
            self.model, self.data, self.runtime, self.balance, self.specificity
        )
        self.features = self._prepared.features
        self._weigh_classes("train", "val")
        if self.model.network.is_fitted:
            scratch = Path(self.trainer.default_root_dir)
            fit_head(self._prepared, self.needs, self.seed, scratch)

    def configure_optimizers(self) -> Any:
        """Return the optimiser and the schedule. A fitted head has neither."""
        return None if self.model.network.is_fitted else super().configure_optimizers()

    def setup(self, stage: str) -> None:
        """Refuse what a fitted head cannot do under a Trainer."""
        super().setup(stage)
        if stage != "fit" or not self.model.network.is_fitted:
            return
        if self.loss_settings != Loss():
            raise CovnetError("This head has a loss of its own, so `loss` would have no effect.")
        if self.trainer.world_size > 1:
            raise CovnetError(
                "This head is fitted without gradients, which DDP refuses. Use one device, or "
                "`covnet.train`, where all devices extract features."
            )

    def teardown(self, stage: str) -> None:
        """Let go of the data, and leave the scalers independent of any ranks."""
        self._prepared = self._compiled = None
        vars(self).pop("features", None)
        for module in self.modules():
            if isinstance(module, Scaler):
                module.total = None

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore what belongs to the checkpoint's weights and is no tensor."""
        super().on_load_checkpoint(checkpoint)
        restore_rules(self.model, checkpoint[HEADER])

    def on_validation_start(self) -> None:
        """Fill the feature cache, unless training has done so."""
        if self.trainer.state.fn != "fit":
            self._prepare_scoring("val")

    def on_test_start(self) -> None:
        """Fill the feature cache."""
        self._prepare_scoring("test")

    on_predict_start = on_test_start

    def _prepare_scoring(self, part: str) -> None:
        self.features = cached_features(self.model, self.data.cohort, self.runtime, part)
        self._weigh_classes(part)

    def on_validation_epoch_start(self) -> None:
        """Measure afresh the scaling of branches that train, after any swap of averaged weights.

        Running statistics lag some steps behind the weights, and come from augmented slices. That
        shifts every logit the same way, at worst all to one side of the threshold.
        """
        if self.trainer.state.fn != "fit" or self.trainer.sanity_checking:
            return
        sample = ranks.share(self._rescaled_rows)
        for key, branch in self.model.network.branches.items():
            if isinstance(branch.scaler, Scaler) and not branch.static:
                branch.scaler.fit(self.features.stream(key, sample))

    @property
    def scaler_batch_count(self) -> float:
        """The number of batches on which the scaling is measured before each validation."""
        return len(self._rescaled_rows) / self.data.step_size

    @property
    def _rescaled_rows(self) -> list[int]:
        training = self.data.cohort.rows("train")
        return training[:: -(-len(training) // _RESCALING_SLICES)]

    def completed(self, batch: Batch) -> Batch:
        """Add the columns' features and, unless it was augmented, the cached ones to a batch."""
        encoders = self.model.network.clinical
        features = {key: encoder.encode(batch.columns) for key, encoder in encoders.items()}
        if not self.trainer.training or self.needs.augment is None:
            features |= self.features.completed(batch).features
        if self.device.type == "cuda" and torch.accelerator.is_available():
            features = {key: values.pin_memory() for key, values in features.items()}
        return batch._replace(features=features)

    def _answer(self, batch: Batch, part: str) -> tuple[Tensor, Output]:
        """Return each slice's weighted loss, and the network's output."""
        network = self.model.network
        classify = self._compiled if self._compiled and part == "train" else network.classify
        output = classify(batch.slices, batch.masks, batch.features)
        losses = self.loss(reaching_all(network, output.logits), batch.labels)
        return losses * self.class_weights[part][batch.labels], output

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        """Take a step. A fitted head needs none, so a user's Trainer goes on to validate it."""
        if self.model.network.is_fitted:
            self.trainer.should_stop = True
            return None
        return super().training_step(batch, batch_idx)

    def losses(self, batch: Batch) -> Tensor:
        """Return each slice's weighted loss."""
        losses, _ = self._answer(batch, "train")
        network = self.model.network
        return losses + network.penalty() if network.spec.head.l2 else losses

    def assess(self, batch: Batch) -> tuple[Tensor, ...]:
        """Return each slice's loss, probabilities and attention score."""
        losses, output = self._answer(batch, "test" if self.trainer.testing else "val")
        return losses, output.logits.softmax(1), output.attention

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the (B, classes) risks."""
        return self.model.mean_logits(self.model.each(*batch.inputs)).softmax(1)

    def score(self, rows: np.ndarray, *values: np.ndarray) -> dict[str, float]:
        """Score the slices. In training, first choose the decision that suits these weights."""
        probabilities, attention = values
        if self._prepared is not None:
            self._prepared.decide(rows, probabilities, attention)
        return slice_metrics(self.model, self.data.cohort, rows, probabilities, attention)

    def compile_model(self) -> None:
        """Compile the whole network for the training steps, whose batches all have one size."""
        # A CUDA graph overwrites its gradients in the next step, so they cannot be accumulated.
        accumulates = self.trainer.accumulate_grad_batches > 1 or any(
            isinstance(callback, GradientAccumulationScheduler)
            for callback in self.trainer.callbacks  # type: ignore[attr-defined]
        )
        mode = "reduce-overhead" if self.device.type == "cuda" and not accumulates else None
        self._compiled = torch.compile(self.model.network.classify, mode=mode, dynamic=False)

    def special_rates(self) -> Iterator[tuple[nn.Module, dict[str, float]]]:
        """Yield the pretrained backbones and the window."""
        network = self.model.network
        for key, branch in network.branches.items():
            if isinstance(branch.extractor, PretrainedCNN) and key in self.pretrained_parts:
                yield branch.extractor, {"lr": self.optimization.pretrained_lr}
        if network.window is not None:
            yield network.window, {"lr": self.optimization.window_lr, "weight_decay": 0.0}


def branch_specs(
    backbone: BranchSpec | None, branches: dict[str, BranchSpec] | None, *, blank_lungs: bool
) -> dict[str, BranchSpec]:
    """Return the settled settings of all branches by their key, with the backbone first."""
    if "backbone" in (branches or {}):
        raise CovnetError("model.branches cannot have one named backbone: use model.backbone.")
    if backbone is not None and backbone.name is None:
        raise CovnetError("The backbone has no name. Set --model.backbone.name, such as vgg16.")
    named = {"backbone": backbone, **(branches or {})}
    specs = {key: spec.under(key) for key, spec in named.items() if spec is not None}
    if not blank_lungs:
        return specs
    return {key: replace(spec, region="outside_lungs", mask="unet") for key, spec in specs.items()}


def is_recipe(segmenter: str | None) -> bool:
    """Say whether `model.segmenter` names a U-Net that has to be trained first."""
    return Path(segmenter or "").suffix in (".yaml", ".yml")


def _trained_masker(run: str) -> Masker:
    if is_recipe(run):
        raise CovnetError(f"{run} is a recipe. Train it first, or let `covnet.train` do both.")
    if not isinstance(model := load(run), Masker):
        raise CovnetError(f"model.segmenter must be the run of a U-Net, and {run} is a classifier.")
    return model
