"""A run's `Sources` as they are now: digests of its data and weights, and probes of its code."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from covnet.columns import category, heading_key, matching_columns, number
from covnet.config.merging import leaves, read_config
from covnet.config.recipes import find_config
from covnet.config.settings import Settings
from covnet.data.assembly import relative_path
from covnet.data.cohort import Cohort
from covnet.data.items import Item
from covnet.data.module import SliceData
from covnet.errors import CovnetError
from covnet.imaging.identifiers import identifier
from covnet.inference.checkpoints import BUILTIN
from covnet.models.probes import Probes, pattern, probe
from covnet.registry import is_own
from covnet.runs.sources import Sources, refuse_changes
from covnet.storage.cache import digest
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv
from covnet.training import Classifier
from covnet.training.classifier import is_recipe
from covnet.training.task import Task

log = logging.getLogger(__name__)

_FREE_TO_MOVE = (".root", "data.labels", ".table", ".weights", ".segmenter", ".num_workers")
_IDS, _LABELS = "the patients' ids", "the labels"


def current_sources(settings: Settings, task: Task | None, cohort: Cohort) -> Sources:
    """Return what a run would be made from now. An adaptation has no task."""
    data, root = settings.data, settings.data.location
    items = _by_path(data.found.items, root)
    paths = [relative_path(item, root) for item in cohort.items]
    used = {path: items[path] for path in sorted(cohort.table["path"].unique())}
    decoded = dict(zip(paths, cohort.store.fill(), strict=True))
    learnt_from = {
        "the files or their pixels": digest(
            sorted((p, d.fingerprints) for p, d in decoded.items())
        ),
        _LABELS: _labels(items),
        _IDS: _ids(used),
        "the data's own split": digest([(path, item.part) for path, item in items.items()]),
    }
    if any(scan.marks for scan in decoded.values()):
        learnt_from["the masks"] = digest(sorted((p, d.marks) for p, d in decoded.items()))
    columns = _columns(used)
    inputs = [name for name in (data.group, data.numbered_within) if name]
    headings = list(dict.fromkeys(name for item in items.values() for name in item.columns))
    for key, spec in settings.branches.items():
        matches = [h for name in spec.columns for h in matching_columns(name, headings)]
        inputs += matches
        if any("*" in name for name in spec.columns):
            name = f"the columns that {', '.join(spec.columns)} in the branch {key!r} stand for"
            learnt_from[name] = digest(list(map(heading_key, matches)))
    learnt_from |= {name: columns[name] for name in map(_column, inputs) if name in columns}
    for weights in starting_weights(settings):
        if files := _files_of(Path(weights).expanduser()):
            learnt_from[f"the weights in {weights}"] = digest(list(map(_file_hash, files)))
    if is_recipe(recipe := settings.model.get("segmenter")):
        with suppress(CovnetError):  # Once its U-Net is trained, a run can do without it.
            learnt_from[f"the recipe {recipe}"] = digest(read_config(find_config(str(recipe))))
    fixed = {key: settings.config[key] for key in ("seed_everything", "task", "model", "data")}
    values = {key: value for key, value in leaves(fixed) if not key.endswith(_FREE_TO_MOVE)}
    return Sources(learnt_from, _probes(task), columns, values)


def check_table(run: RunFolder, data: SliceData) -> None:
    """Refuse to score a run's own test set if its ids, or a column that it learnt from, changed.

    Data that holds only some of the run's files cannot be checked.
    """
    if (sources := Sources.read(run)) is None:
        return
    items = _by_path(data.found.items, data.location)
    if (paths := set(read_csv(run.split, only=["path"])["path"])) <= items.keys():
        used = {path: items[path] for path in sorted(paths)}
        now = Sources({_IDS: _ids(used)}, columns=_columns(used))
        refuse_changes(now.changes_since(sources), run)
        if sources.learnt_from[_LABELS] != _labels(items) and not run.number:
            log.info(
                "The data lists other scans or labels than in training. Only the run's own test "
                "set is scored. For new patients, name the data with --config data/folder.yaml."
            )


def starting_weights(settings: Settings) -> list[str]:
    """Return the files and runs that a model takes weights from."""
    parts = [*settings.branches.values(), settings.model.get("unet")]
    names = [part.weights for part in parts if part is not None]
    if (segmenter := settings.model.get("segmenter")) != BUILTIN and not is_recipe(segmenter):
        names.append(segmenter)
    return list(dict.fromkeys(name for name in names if name))


def _by_path(items: Sequence[Item], root: Path) -> dict[str, Item]:
    by_path = {relative_path(item, root): item for item in items}
    return {path: by_path[path] for path in sorted(by_path)}


def _labels(items: dict[str, Item]) -> str:
    return digest([(path, item.labels) for path, item in items.items()])


def _ids(items: dict[str, Item]) -> str:
    return digest(
        [
            (path, identifier(item.patient or ""), item.source.patient)
            for path, item in sorted(items.items())
        ]
    )


def _column(heading: str) -> str:
    return f"the column {heading_key(heading)!r}"


def _columns(items: dict[str, Item]) -> dict[str, str]:
    """Digest each column by what its cells mean, so that saving the table again changes nothing."""
    cells: dict[str, list[tuple[str, object]]] = {}
    for path, item in items.items():
        for heading, text in item.columns.items():
            value = number(text)
            cells.setdefault(heading, []).append((path, category(text) if value is None else value))
    return {_column(heading): digest(values) for heading, values in cells.items()}


def _files_of(weights: Path) -> list[Path]:
    if not weights.is_dir():
        return [weights] if weights.is_file() else []
    run = RunFolder(weights)
    files = [run.exported, run.best, *(fold.best for fold in run.fold_folders.values())]
    return [file for file in files if file.is_file()]


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _probes(task: Task | None) -> Probes:
    """Return the outputs of a task's own parts, each with a digest of its settings after a #.

    Two variants of an ablation may give the same part other options, and then other outputs.
    """
    if not isinstance(task, Classifier):
        return {}
    network, loss = task.model.network, task.loss_settings
    spec = network.spec
    branches = [(b.name, b.options, b.size, b.pooling, b.keep) for b in spec.branches.values()]
    settings = digest(branches, spec.canvas, spec.head, network.width)
    probes = {f"{name} #{settings}": values for name, values in network.probes.items()}
    if is_own("loss", loss.name):
        classes = len(network.classes)
        logits, labels = 3 * pattern(8, classes), torch.arange(8) % classes
        probes[f"the loss {loss.name!r} #{digest(loss)}"] = probe(
            lambda: loss.build(classes), lambda module: module(logits, labels)
        )
    return probes
