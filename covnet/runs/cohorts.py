"""A run's cohort, which is split once, and each stage's view of it."""

from covnet.config.settings import Settings
from covnet.data.cohort import Cohort
from covnet.data.intake import is_long
from covnet.data.module import SliceData
from covnet.data.splits import HELD_OUT
from covnet.data.tables.checks import check_subgroups
from covnet.inference.predictor import Model, Predictor
from covnet.inference.runtime import Runtime
from covnet.models.weights import is_builtin
from covnet.process import ranks
from covnet.runs.first_pass import prepare
from covnet.runs.progress import sibling_splits
from covnet.runs.stages import Stage
from covnet.storage.tables import read_csv
from covnet.training import Classifier
from covnet.training.head_fitting import check_size
from covnet.training.preparation import fit_columns

# A size that is estimated from a few scans is refused only if this share of it is too large.
_SAFE_SHARE = 0.8


def split_once(stage: Stage, runtime: Runtime, *, has_its_weights: bool = True) -> Cohort:
    """Split a stage's data, or take up its stored split, and check that its task can use it.

    Args:
        stage: The stage.
        runtime: The device and precision.
        has_its_weights: Whether no earlier stage has yet to train a part of its model.
    """
    data, task = stage.settings.data, stage.task
    if stage.checkpoint is not None:
        return data.read(task.needs, read_csv(stage.folder.split))
    check_segmenter(task.model, data)
    data.siblings = ranks.on_first(lambda: sibling_splits(stage.folder))
    if not isinstance(task, Classifier):
        return data.split(task.needs)
    # After the first fold, the early checks have passed and the cache is full.
    if is_long(data.found.items) and not data.siblings:
        _first_pass(stage.settings, task, runtime, with_features=has_its_weights)
    cohort = data.split(task.needs)
    check_size(task.model, task.needs, len(cohort.rows("train")), data.views)
    _check_columns(stage.settings, task, cohort)
    return cohort


def earlier_cohort(stage: Stage, final: Stage, cohort: Cohort, runtime: Runtime) -> Cohort:
    """Return the cohort of a stage that comes before the run's own.

    Args:
        stage: That stage.
        final: The run's own stage.
        cohort: The run's cohort.
        runtime: The device and precision.
    """
    if stage.has_own_data:
        return split_once(stage, runtime)
    if stage.checkpoint is not None:
        before, now = (
            split.groupby("path")["part"].agg(set)
            for split in (read_csv(stage.folder.split), cohort.table)
        )
        if not before.equals(now):  # The stage could then have seen the run's test set.
            ranks.fail(
                f"{stage.folder.path} was split differently: the data has changed. Start a new run."
            )
    if isinstance(model := stage.task.model, Predictor):
        model.selector = final.task.needs.selector  # Splitting has fitted it.
        return cohort
    return stage.settings.data.read(stage.task.needs).following(cohort.table)


def _first_pass(
    settings: Settings, task: Classifier, runtime: Runtime, *, with_features: bool
) -> None:
    """Check a large dataset by its headers, and then fill the cache."""
    data = settings.data
    outline = ranks.on_first(lambda: data.outline(task.needs))
    _check_columns(settings, task, outline)
    held_out = outline.table["item"][outline.rows(HELD_OUT)]
    unused = {outline.items[number].source.path for number in held_out}
    share = len(outline.rows("train")) / (len(outline) - len(unused)) * _SAFE_SHARE

    def check_slices(count: float) -> None:
        if data.protocol == "patient":
            check_size(task.model, task.needs, int(count * share), data.views)

    prepare(data, task.needs, task.model if with_features else None, runtime, check_slices, unused)


def _check_columns(settings: Settings, task: Classifier, cohort: Cohort) -> None:
    fit_columns(task.model, cohort)
    ranks.on_first(lambda: check_subgroups(cohort, settings.reporting.subgroups))


def check_segmenter(model: Model, data: SliceData) -> None:
    """Refuse to test the built-in segmenter, alone or inside a model, on its own training data."""
    unet = model.network.unet if isinstance(model, Predictor) else model.unet
    if data.known_to_builtin and unet and is_builtin(unet):
        ranks.fail(
            f"The built-in segmenter was trained on the masks of {data.title}, so results on them "
            "would be optimistically biased. Use other data, or a U-Net that has not seen the test "
            "patients, as with --model.segmenter=unet_resnet18.yaml."
        )
