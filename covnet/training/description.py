"""What a methods section says about pretraining, the loss, the optimiser and the epochs."""

from collections.abc import Iterator, Mapping

from covnet.models import BranchSpec
from covnet.models.backbones import PretrainedCNN
from covnet.training.classifier import Classifier
from covnet.training.task import Task

_OPTIMISERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "radam": "RAdam"}


def describe_training(task: Task, specs: Mapping[str, BranchSpec], batch: int, epochs: int) -> str:
    """Describe a task that has been trained.

    Args:
        task: The task.
        specs: Its branches as the user set them. A checkpoint does not say where weights came from.
        batch: The batch size.
        epochs: The most epochs.
    """
    sentences = list(_of_classifier(task, specs)) if isinstance(task, Classifier) else []
    own = task.optimization
    if not (task.history and "train/loss" in task.best):
        return " ".join(
            [*sentences, "The head was fitted once over fixed features, without epochs."]
        )
    warmup = f" after {own.warmup:g} epochs of warm-up" * bool(own.warmup)
    stop = f", or until {own.patience} had passed without a better {own.monitor}" * bool(
        own.patience
    )
    sentences.append(
        f"We trained with {_OPTIMISERS.get(own.name, own.name)} (learning rate {own.lr:g}, and "
        f"{own.pretrained_lr:g} for any pretrained weights; {own.schedule} schedule{warmup}) in "
        f"batches of {batch} for up to {epochs} epochs{stop}, and kept the best epoch."
    )
    return " ".join(dict.fromkeys(sentences))


def _of_classifier(task: Classifier, specs: Mapping[str, BranchSpec]) -> Iterator[str]:
    for key, branch in task.model.network.branches.items():
        if not branch.has_weights:
            continue
        spec, start = specs[key], "random weights"
        if spec.weights:
            start = "weights of our own"
        elif spec.pretrained and isinstance(branch.extractor, PretrainedCNN):
            config = getattr(branch.extractor.model, "pretrained_cfg", {})
            start = f"the pretrained weights {config.get('hf_hub_id') or 'of torchvision'}"
        yield f"{branch.name} started from {start}."
        if spec.trained_stages and branch.learns:
            yield f"Only its last {spec.trained_stages} stage(s) were trained."
    if not task.model.network.is_fitted:
        loss = task.loss_settings
        details = [f"gamma {loss.gamma:g}"] * (loss.name == "focal")
        details += [f"label smoothing {loss.label_smoothing:g}"] * bool(loss.label_smoothing)
        weights = "balanced" if task.balance is True else task.balance or "equal"
        details.append(f"class weights {weights}")
        yield f"The loss was {loss.name.replace('_', '-')} ({', '.join(details)})."
