"""Making a new fold fit the splits that the other folds of its cross-validation have stored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from covnet.data.changes import changed_files, describe
from covnet.data.cohort import Cohort
from covnet.data.items import Item
from covnet.data.needs import Needs
from covnet.data.patients.naming import has_patient
from covnet.data.splits import Splitter, group_values, used_items
from covnet.errors import CovnetError
from covnet.storage.coverage import HELD_OUT, SLICE


class NoSuchFoldError(CovnetError):
    """The data has fewer groups with a usable scan than the fold's number asks for."""


def adopted(items: Sequence[Item], names: list[str], before: Sequence[str | None]) -> list[str]:
    """Return each item's patient, with the inferred groups of a stored split in place of its own.

    A patient who has an id keeps it, so that an edited id is still noticed. Pseudonyms are numbered
    together with the inferred groups, so the stored ones are taken if they divide the scans alike.
    """
    rows = [(has_patient(i), n, b or n) for i, n, b in zip(items, names, before, strict=True)]
    given = {(new, old) for has_id, new, old in rows if has_id}
    olds = {old for _, old in given}
    is_alike = len(given) == len(dict(given)) == len(olds)

    def is_adopted(has_id: bool, new: str, old: str) -> bool:
        if has_id:
            return is_alike and new.startswith("patient-") and old.startswith("patient-")
        return old.startswith("inferred-") or old in olds

    return [old if is_adopted(has_id, new, old) else new for has_id, new, old in rows]


def check_siblings(
    cohort: Cohort, needs: Needs, splitter: Splitter, siblings: Mapping[int, pd.DataFrame]
) -> None:
    """Refuse a cohort, not yet split, from which the other folds would be drawn differently."""
    for fold, split in siblings.items():
        if fold == splitter.fold:
            continue
        changes = changed_files(cohort.table, split, needs)
        if lines := describe(changes) or describe(
            _moved(cohort, replace(splitter, fold=fold), split)
        ):
            raise CovnetError(
                f"The data has changed since fold {fold} was split, so with fold {splitter.fold} "
                "not everyone would be tested exactly once. Restore the data and its table, or "
                f"start a new cross-validation.{lines}"
            )


def has_fold(cohort: Cohort, splitter: Splitter) -> bool:
    """Say whether a fold has anything to test. A group whose scans are all left out has none."""
    group, fold = splitter.group, splitter.fold or 0
    return group is None or fold < len(group_values(group, used_items(cohort)))


def _moved(cohort: Cohort, splitter: Splitter, split: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the files that a fold would now treat differently, under the likeliest cause."""
    both = split.merge(cohort.table.reset_index(), on=SLICE, suffixes=("", "_now"))
    if (renamed := both["patient"] != both["patient_now"]).any():
        return {"another patient": both["path"][renamed]}
    was_tested, other_group = both["part"] == "test", f"another {splitter.group}"
    if not has_fold(cohort, splitter):
        return {other_group: both["path"][was_tested]}
    parts = splitter.parts(cohort)[both["index"]].to_numpy()
    tested = both["path"][was_tested != (parts == "test")]
    held_out = both["path"][(both["part"] == HELD_OUT) != (parts == HELD_OUT)]
    if splitter.group is not None:
        return {other_group: tested} if len(tested) else {f"{other_group} or `part`": held_out}
    return {"another `part`": held_out} if len(held_out) else {"another fold": tested}
