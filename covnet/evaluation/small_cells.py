"""What may be told of a column, so that no count of a few patients can be worked out.

This file owns the promise that nothing which is safe to send has a small cell. `divide` decides
what may be told, and results leave through `public`.

A reader knows the size of each class, and this code. So a choice between two groups never depends
on which is smaller, and a hidden count looks the same whether it is small or protects a small one.
Every table that is published about a column has to come from `divide`: two tables that hid
different cells would give each other's away.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from covnet.columns import MIN_PATIENTS
from covnet.evaluation.flow import BEFORE_THE_SPLIT
from covnet.evaluation.grouping import MISSING
from covnet.evaluation.intervals import undefined

OTHERS = "other or missing"
HIDDEN = f"it could reveal fewer than {MIN_PATIENTS} patients"
"""Why a metric is not given. A metric and its interval tell how many patients each class has."""
UNNAMED = "not shown"
_LEVELS = ("patient", "scan", "slice")


def public(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a report, a model card or W&B may take from the contents of `metrics.json`.

    Under `data.group`, a test set is one value of a column. So a cross-validation's folds lose
    their names and results, and `by_group`, which comes from `divide`, stands for them. A run whose
    own test set `divide` hides loses the sizes of its sets, and its test results are `withheld`.
    """
    shown, folds = dict(metrics), metrics.get("folds", [])
    if any(fold.get("group") for fold in folds):
        shown["folds"] = [{"group": UNNAMED, "decision": fold.get("decision")} for fold in folds]
        shown["has_group_of_one_class"] = any(
            "auc" in fold["slice"] and fold["slice"]["auc"]["value"] is None for fold in folds
        )
    if not metrics.get("hidden_test_group"):
        return shown
    shown["flow"] = [step for step in metrics["flow"] if step["step"] in BEFORE_THE_SPLIT]
    if metrics.get("set") != "validation":
        levels = [level for level in _LEVELS if level in metrics]
        shown |= {level: dict.fromkeys(metrics[level], undefined(HIDDEN)) for level in levels}
        shown |= {
            "withheld": True,
            "group": UNNAMED,
            "counts": dict.fromkeys(metrics["counts"], 0),
            "by_class": {level: {} for level in levels},
            **{key: {} for key in ("patients_by_class", "by_subgroup", "shortcuts_on_test_set")},
        }
        shown.pop("unscored", None)
    return shown


@dataclass(frozen=True)
class Group:
    """Enough patients that their number may be told.

    Attributes:
        name: The value, or range of values, that they have.
        members: Whether each row is one of them.
        by_class: Whether their number in each class may be told, or any result that implies it.
    """

    name: str
    members: "pd.Series[bool]"
    by_class: bool


def divide(rows: pd.DataFrame, names: pd.Series) -> list[Group]:
    """Divide some rows, each with a `patient` and a `label`, by the categorical name of each."""
    if rows["patient"].nunique() < MIN_PATIENTS:
        return []
    groups = _pooled(rows["patient"], names)

    def is_small(chosen: list[str]) -> bool:
        members = pd.concat([groups[name] for name in chosen], axis=1).any(axis=1)
        sizes = rows["patient"].where(members).groupby(rows["label"], observed=True).nunique()
        return bool(sizes.min() < MIN_PATIENTS)

    hidden = [name for name in groups if is_small([name])]
    # Subtraction from the class sizes gives the sum of the hidden groups, so that sum must not be
    # small. Hiding one more group, which is large in every class, makes sure of that.
    if hidden and is_small(hidden):
        hidden += [name for name in groups if name not in hidden][-1:]
    return [Group(name, members, name not in hidden) for name, members in groups.items()]


def _pooled(patients: pd.Series, names: pd.Series) -> "dict[str, pd.Series[bool]]":
    """Join the rare values, and add the last other one if they are still few."""
    sizes = patients.groupby(names, observed=True).nunique()
    groups = {str(name): names == name for name in sizes.index[sizes >= MIN_PATIENTS]}
    rest, title = ~names.isin(list(groups)), OTHERS
    if 0 < patients[rest].nunique() < MIN_PATIENTS:
        name, members = groups.popitem()
        rest |= members
        # In a smaller group, to know that five have the named value would narrow down the rest.
        if name != MISSING and patients[rest].nunique() >= 2 * MIN_PATIENTS - 1:
            title = f"{name}, {OTHERS}"
    if rest.any():
        groups[title] = rest | groups.pop(title, False)
    return groups
