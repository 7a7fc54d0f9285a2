"""What a methods section says about pretraining, the loss, the optimiser and the epochs."""

from collections.abc import Iterator, Mapping
from typing import Any

from pytorch_lightning import callbacks

from covnet.data.module import SliceData
from covnet.models import BranchSpec
from covnet.models.backbones import PretrainedCNN
from covnet.models.fitted import FittedHead
from covnet.training.classifier import Classifier
from covnet.training.history import AVERAGED
from covnet.training.launch import Options, listed
from covnet.training.task import Task

_OPTIMISERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "radam": "RAdam"}
# These callbacks only watch or save, or their effect is described from the history.
_WITHOUT_EFFECT = (
    *(callbacks.Checkpoint, callbacks.ProgressBar, callbacks.ModelSummary, callbacks.Timer),
    *(callbacks.LearningRateMonitor, callbacks.DeviceStatsMonitor, callbacks.ThroughputMonitor),
    *(callbacks.GradientAccumulationScheduler, callbacks.StochasticWeightAveraging),
)


def describe_training(
    task: Task, specs: Mapping[str, BranchSpec], trainer: Options, data: SliceData
) -> str:
    """Describe a task that has been trained. What can change in training is read from its history.

    Args:
        task: The task.
        specs: The branches whose starting weights are to be named, as the user set them. A
            checkpoint does not say where its weights came from.
        trainer: The settings of its Trainer.
        data: Its data.
    """
    sentences: list[str] = []
    if isinstance(task, Classifier):
        sentences += _starting_weights(task, specs)
        sentences += _augmentation(task.hparams["augmentation"], data.views)
        if isinstance(head := task.model.network.head, FittedHead):
            weights = f", with {_class_weights(task)}" * head.takes_class_weights
            sentences += [f"The head was fitted once over fixed features{weights}.", head.method()]
        else:
            sentences += _loss(task)
    if "train/loss" in task.best:
        sentences += _optimisation(task, trainer, data.batch_size)
        sentences += _length(task, trainer)
    return " ".join(filter(None, dict.fromkeys(sentences)))


def _starting_weights(task: Classifier, specs: Mapping[str, BranchSpec]) -> Iterator[str]:
    for key, spec in specs.items():
        branch, start = task.model.network.branches[key], "random weights"
        if not branch.has_weights:
            continue
        if spec.weights:
            start = "weights of our own"
        elif spec.pretrained and isinstance(branch.extractor, PretrainedCNN):
            config = getattr(branch.extractor.model, "pretrained_cfg", {})
            start = f"the pretrained weights {config.get('hf_hub_id') or 'of torchvision'}"
        yield f"{branch.name} started from {start}."
        if spec.trained_stages and branch.learns:
            yield f"Only its last {spec.trained_stages} stage(s) were trained."


def _augmentation(settings: Mapping[str, Any] | None, views: int) -> Iterator[str]:
    if settings:
        changes = [
            f"{name.replace('_', ' ')} {value}"
            for name, value in settings.items()
            if value and (name, value) != ("chance", 1)
        ]
        yield f"The training slices were augmented at random ({', '.join(changes)})."
    if views > 1:
        yield f"Each training slice was used in {views} views."


def _class_weights(task: Classifier) -> str:
    if task.balance.setting is True:
        return "balanced class weights"
    if len(set(task.balance.given)) == 1:
        return "equal class weights"
    pairs = zip(task.model.classes, task.balance.given, strict=True)
    return f"the class weights {' and '.join(f'{weight:g} for {name}' for name, weight in pairs)}"


def _loss(task: Classifier) -> Iterator[str]:
    loss, head = task.loss_settings, task.model.network.spec.head
    details = [f"gamma {loss.gamma:g}"] * (loss.name == "focal")
    details += [f"label smoothing {loss.label_smoothing:g}"] * bool(loss.label_smoothing)
    details += [f"{name} {value}" for name, value in loss.options.items()]
    details += [
        _class_weights(task),
        *[f"an L2 penalty of {head.l2:g} on the head"] * bool(head.l2),
    ]
    yield f"The loss was {loss.name.replace('_', '-')} ({', '.join(details)})."


def _optimisation(task: Task, trainer: Options, batch_size: int) -> Iterator[str]:
    settings = task.optimization
    details = [f"learning rate {settings.lr:g}"]
    for _, special in task.special_rates():
        part = "the window" if "weight_decay" in special else "the pretrained weights"
        details.append(f"{special['lr']:g} for {part}")
    details += [f"momentum {settings.momentum:g}"] * settings.has_momentum
    details += [f"weight decay {settings.weight_decay:g}"] * bool(settings.weight_decay)
    details += [f"{name} {value}" for name, value in settings.options.items()]
    schedule = {
        "step": f"multiplied by {settings.factor:g} every {settings.every} epochs",
        "plateau": f"multiplied by {settings.factor:g} after {settings.every} validations without "
        "a lower loss",
    }.get(settings.schedule, f"{settings.schedule} schedule")
    warmup = f", after {settings.warmup:g} epochs of warm-up" * bool(settings.warmup)
    name = _OPTIMISERS.get(settings.name, settings.name)
    yield (
        f"We trained with {name} ({', '.join(dict.fromkeys(details))}; {schedule}{warmup}) in "
        f"{_batches(task, trainer, batch_size)}."
    )
    if clip := trainer["gradient_clip_val"]:
        by_value = trainer["gradient_clip_algorithm"] == "value"
        yield f"Gradients were clipped to a {'value' if by_value else 'norm'} of {clip:g}."
    if names := [
        type(callback).__name__
        for callback in listed(trainer["callbacks"])
        if not isinstance(callback, _WITHOUT_EFFECT)
    ]:
        yield f"Training used the callback(s) {', '.join(names)}."


def _batches(task: Task, trainer: Options, batch_size: int) -> str:
    # Stochastic weight averaging adds an epoch that only measures the statistics of batch norm.
    records = task.history[: trainer["max_epochs"] if (trainer["max_epochs"] or 0) > 0 else None]
    steps = dict.fromkeys(
        (int(record["batch_size"]), int(record["accumulated_batches"]))
        for record in records
        if "batch_size" in record
    ) or [(batch_size, trainer["accumulate_grad_batches"])]
    return ", and later in ".join(
        f"batches of {size * count}"
        + f" (gradients accumulated over {count} of {size})" * (count > 1)
        for size, count in steps
    )


def _length(task: Task, trainer: Options) -> Iterator[str]:
    settings, limits = task.optimization, []
    plans = dict.fromkeys(int(r["planned_epochs"]) for r in task.history if "planned_epochs" in r)
    if AVERAGED in task.best:  # Averaging adds an epoch to the Trainer's limit.
        plans = {}
    if len(plans) > 1:
        lengths = ", and later to ".join(map(str, plans))
        yield f"The length of the cosine schedule was set to {lengths} epochs."
    if (most := next(reversed(plans), trainer["max_epochs"] or 0)) > 0:
        limits.append(f"{most} epochs")
    if trainer["max_steps"] > 0:
        limits.append(f"{trainer['max_steps']} steps")
    if trainer["max_time"]:
        limits.append("a time limit")
    if AVERAGED in task.best:
        kept = "the stochastic weight average of the last epochs"
    elif settings.monitor in task.best:
        kept = f"the weights with the best {settings.monitor}"
        limits += [f"{settings.patience} epochs without a better one"] * bool(settings.patience)
    else:
        kept = "the last weights"
    yield f"We kept {kept}{', and stopped after ' * bool(limits)}{' or after '.join(limits)}."
    share = trainer["overfit_batches"] or trainer["limit_train_batches"]
    if share is not None and (isinstance(share, int) or share < 1):
        amount = f"{share} batch(es)" if isinstance(share, int) else f"{share:.0%}"
        yield f"An epoch took only {amount} of the training set."
