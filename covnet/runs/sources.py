"""The one record of what a run's results came from, and the check that it still holds.

Every run writes `sources.json`. Before a command uses or continues anything that is stored, it
compares that record with the data, the weights and the code as they are now. A change to what the
model learnt from is refused. After a change to what is only reported, the test is run again.

The record holds digests of whole columns, from which no single value can be read.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import torch

from covnet.columns import category, heading_key, matching_columns, number
from covnet.config.merging import leaves, read_config
from covnet.config.recipes import find_config
from covnet.config.settings import Settings
from covnet.data.assembly import relative_path
from covnet.data.cohort import Cohort
from covnet.data.items import Item
from covnet.data.module import SliceData
from covnet.errors import CovnetError, listing
from covnet.imaging.identifiers import identifier
from covnet.inference.checkpoints import BUILTIN
from covnet.models.probes import Probes, changed_parts, pattern, probe
from covnet.registry import is_own
from covnet.storage.atomic import write_text
from covnet.storage.cache import digest
from covnet.storage.run_folder import RunFolder, read_stored
from covnet.storage.tables import read_csv
from covnet.training import Classifier
from covnet.training.classifier import is_recipe
from covnet.training.task import Task

_FREE_TO_MOVE = (".root", "data.labels", ".table", ".weights", ".segmenter", ".num_workers")
_IDS = "the patients' ids"


@dataclass(frozen=True)
class Sources:
    """What a run was made from.

    Attributes:
        learnt_from: A digest of each thing that the model or its split depends on, under a name
            that a message can show.
        probes: The outputs of the user's own parts for a fixed input.
        columns: A digest of each column of the data. The results show them all.
        settings: Those of the model and the data, by dotted key, apart from the places of files.
        inherited: The keys of the training sets of the weights that the run started from. None
            stands for one that is not known.
        is_verified: Whether the test patients are known to be new to those weights.
    """

    learnt_from: dict[str, str] = field(default_factory=dict)
    probes: Probes = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    settings: dict[str, object] = field(default_factory=dict)
    inherited: list[str | None] = field(default_factory=list)
    is_verified: bool = True

    @classmethod
    def of(cls, settings: Settings, task: Task, cohort: Cohort) -> Self:
        """Return what a run would be made from now."""
        data, root = settings.data, settings.data.location
        items = _by_path(data.found.items, root)
        paths = [relative_path(item, root) for item in cohort.items]
        decoded = dict(zip(paths, cohort.store.fill(), strict=True))
        learnt_from = {
            "the files or their pixels": digest(
                sorted((p, d.fingerprints) for p, d in decoded.items())
            ),
            "the labels": digest([(path, item.labels) for path, item in items.items()]),
            _IDS: _ids({path: items[path] for path in cohort.table["path"].unique()}),
            "the data's own split": digest([(path, item.part) for path, item in items.items()]),
        }
        if any(scan.marks for scan in decoded.values()):
            learnt_from["the masks"] = digest(sorted((p, d.marks) for p, d in decoded.items()))
        columns = _columns(items)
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
        return cls(learnt_from, _probes(task), columns, values)

    @classmethod
    def read(cls, run: RunFolder) -> Self | None:
        """Return a run's record. There is none before it begins, and in formats 1 to 3."""
        try:
            return cls(**read_stored(run.sources, json.loads)) if run.sources.exists() else None
        except TypeError as error:
            raise CovnetError(f"Cannot read {run.sources}. Restore the run's file.") from error

    def write(self, run: RunFolder) -> None:
        """Write the record into a run's folder."""
        write_text(run.sources, json.dumps(asdict(self)) + "\n")

    def changes_since(self, before: "Sources") -> list[str]:
        """Return what an earlier run learnt from and is different now."""
        now = self.columns | self.learnt_from
        changed = [
            name for name, value in before.learnt_from.items() if now.get(name, value) != value
        ]
        return changed + [
            f"the code of {name.partition(' #')[0]}"
            for name in changed_parts(before.probes, self.probes)
        ]


def check_unchanged(now: Sources, run: RunFolder) -> None:
    """Refuse to go on with a run if it, or one that it is pooled with, had other sources."""
    for other in _trained_runs(run):
        if (before := Sources.read(other)) is None:
            continue
        changes = now.changes_since(before)
        if other.path.resolve() == run.path.resolve():
            keys = before.settings | now.settings
            edited = (key for key in keys if now.settings.get(key) != before.settings.get(key))
            changes += [f"the setting {key}" for key in edited]
        _refuse(changes, other)


def _refuse(changes: list[str], run: RunFolder) -> None:
    if changes:
        raise CovnetError(
            f"The data or the model has changed since {run.path} was trained. Restore what is "
            f"listed here, or start again in another folder.{listing(changes)}"
        )


def _trained_runs(run: RunFolder) -> list[RunFolder]:
    """Return the runs that have learnt anything, among a run and those that it is pooled with."""
    whole = run.path if run.is_stage else run.whole.path
    records = [*whole.glob("sources.json"), *whole.glob("fold-*/sources.json")]
    records += whole.glob("repeat-*/*/fold-*/sources.json")
    folders = (record.parent for record in sorted(records))
    return [RunFolder(folder) for folder in folders if any(folder.rglob("best.ckpt"))]


def check_agreement(runs: Sequence[RunFolder]) -> None:
    """Refuse to pool runs that learnt from different data, weights or code."""
    learnt_from: dict[str, str] = {}
    probes: Probes = {}
    for run in runs:
        if (sources := Sources.read(run)) is None:
            continue
        if changes := sources.changes_since(Sources(learnt_from, probes)):
            raise CovnetError(
                f"{run.path} cannot be pooled with the runs before it, as these have changed in "
                f"between. Start again in another folder.{listing(changes)}"
            )
        learnt_from, probes = learnt_from | sources.learnt_from, probes | sources.probes


def check_patient_ids(run: RunFolder, data: SliceData) -> None:
    """Refuse to score a run's own test set if its split may no longer keep the patients apart.

    Data that holds only some of the run's files cannot be checked.
    """
    if (sources := Sources.read(run)) is None:
        return
    items = _by_path(data.found.items, data.location)
    paths = set(read_csv(run.split, only=["path"])["path"])
    if paths <= items.keys() and sources.learnt_from[_IDS] != _ids({p: items[p] for p in paths}):
        _refuse([_IDS], run)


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


def _probes(task: Task) -> Probes:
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
