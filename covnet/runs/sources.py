"""The one record of what a run's results came from, and the check that it still holds.

Every run writes `sources.json`. Before a command uses or continues anything that is stored, it
compares that record with the data, the weights and the code as they are now. A change to what the
model learnt from is refused. After a change to what is only reported, the test is run again.

The record holds digests of whole columns, from which no single value can be read.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Self

from covnet.errors import CovnetError, listing
from covnet.models.probes import Probes, changed_parts
from covnet.storage.atomic import write_text
from covnet.storage.run_folder import RunFolder, read_stored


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
        refuse_changes(changes, other)


def refuse_changes(changes: list[str], run: RunFolder) -> None:
    """Raise the error that lists what has changed since a run was trained, if anything has."""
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
