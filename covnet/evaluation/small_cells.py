"""What may be told of a column, so that no count of a few patients can be worked out.

A reader knows the size of each class, and this code. So a choice between two groups never depends
on which is smaller, and a hidden count looks the same whether it is small or protects a small one.
Every table that is published about a column has to come from `divide`: two tables that hid
different cells would give each other's away.
"""

from dataclasses import dataclass

import pandas as pd

from covnet.columns import MIN_PATIENTS
from covnet.evaluation.grouping import MISSING, subgroups_of

OTHERS = "other or missing"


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


def divide(rows: pd.DataFrame, values: pd.Series) -> list[Group]:
    """Divide some rows, each with a `patient` and a `label`, by their values in a column."""
    if rows["patient"].nunique() < MIN_PATIENTS:
        return []
    groups = _pooled(rows["patient"], subgroups_of(values))

    def is_small(names: list[str]) -> bool:
        members = pd.concat([groups[name] for name in names], axis=1).any(axis=1)
        sizes = rows["patient"].where(members).groupby(rows["label"], observed=True).nunique()
        return bool(sizes.min() < MIN_PATIENTS)

    hidden = [name for name in groups if is_small([name])]
    # The class sizes give the sum of the hidden groups. One full group makes that sum large.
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
