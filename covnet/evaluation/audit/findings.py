"""The audit's checks, in words."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import numpy as np
import pandas as pd
from PIL import Image

from covnet.data.cohort import Cohort
from covnet.data.patients.copies import find_copies
from covnet.evaluation.audit.shortcuts import shortcut_aucs
from covnet.evaluation.intervals import Metric
from covnet.evaluation.saliency import as_jpeg
from covnet.evaluation.summary import metric_text

_EXAMPLES = 5
# At least four shortcuts are tried, so an interval that only just excludes 0.5 may be luck.
_ABOVE_CHANCE = 0.55
_COLUMNS = ["path", "slice", "patient", "label", "part"]


class Finding(TypedDict):
    """The outcome of one check, and whether it needs attention. Only `examples` names anyone."""

    check: str
    text: str
    flagged: bool
    examples: list[str]
    auc: NotRequired[Metric]


@dataclass(frozen=True)
class Audit:
    """What the audit found.

    Attributes:
        findings: The outcome of each check.
        duplicates: A row per pair of copies: `kind`, `likeness`, and both slices.
        shortcuts: The AUC that each shortcut reaches.
        images: Some pairs of copies side by side, as base64 JPEGs by their captions.
    """

    findings: list[Finding]
    duplicates: pd.DataFrame
    shortcuts: dict[str, Metric]
    images: dict[str, str]


def audit_cohort(cohort: Cohort, images: int = 0) -> Audit:
    """Audit a cohort, and its split if it has one. `images` is how many copies to draw."""
    table, pairs, shortcuts = cohort.table, find_copies(cohort), shortcut_aucs(cohort)
    matches = pd.DataFrame(pairs, columns=["first", "second", "exact", "likeness"])
    first, second = (
        table.loc[matches[side], _COLUMNS].reset_index(drop=True) for side in ("first", "second")
    )
    kinds = {"kind": matches["exact"].map({True: "exact", False: "near"})}
    copies = pd.concat(
        [pd.DataFrame(kinds), matches["likeness"], first, second.add_prefix("other_")], axis=1
    )
    findings = [
        _of_copies("Duplicates", copies, "", flag=False),
        _of_copies("Conflicting labels", copies[first["label"] != second["label"]], "label"),
    ]
    if table["part"].notna().all():
        findings += [
            _of_copies("Copies in two sets", copies[first["part"] != second["part"]], "part"),
            _shared_patients(table, cohort.patients),
        ]
    findings += [_of_shortcut(name, auc) for name, auc in shortcuts.items()]
    # Copies in different patients or classes matter most.
    alike = (first[["patient", "label"]] == second[["patient", "label"]]).all(axis=1)
    drawn = {}
    for at in alike.sort_values(kind="stable").index[:images]:
        levels = (
            (np.hstack(list(cohort.layers(pairs[at][:2])[:, 0])) * 255).round().astype(np.uint8)
        )
        drawn[_pair_text(copies.loc[at], "label")] = as_jpeg(Image.fromarray(levels))
    return Audit(findings, copies, shortcuts, drawn)


def _pair_text(pair: Any, differing: str) -> str:
    def side(prefix: str) -> str:
        index = f", slice {pair[f'{prefix}slice']}" if pair[f"{prefix}slice"] else ""
        note = f" ({pair[prefix + differing]})" if differing else ""
        return f"{pair[f'{prefix}path']}{index}{note}"

    return f"{side('')} and {side('other_')}"


def _finding(check: str, text: str, flagged: bool, examples: Iterable[str] = ()) -> Finding:
    return {"check": check, "text": text, "flagged": flagged, "examples": list(examples)}


def _of_copies(check: str, copies: pd.DataFrame, differing: str, flag: bool = True) -> Finding:
    if copies.empty:
        return _finding(check, "None.", False)
    exact = int((copies["kind"] == "exact").sum())
    text = f"{len(copies):,} pair(s) of slices: {exact:,} equal, {len(copies) - exact:,} nearly so."
    examples = (_pair_text(pair, differing) for _, pair in copies[:_EXAMPLES].iterrows())
    return _finding(check, text, flag, examples)


def _shared_patients(table: pd.DataFrame, origin: str) -> Finding:
    check, parts = "Patients in two sets", table.groupby("patient")["part"].unique()
    shared = parts[parts.map(len) > 1]
    if shared.empty:
        return _finding(check, f"None of {len(parts):,} {origin} patients.", False)
    seen = table["patient"][table["part"] == "test"].isin(shared.index)
    text = (
        f"{len(shared):,} of {len(parts):,} {origin} patients. {seen.mean():.0%} of the test "
        "slices are of patients that a model would already have seen."
    )
    examples = (f"{name} ({', '.join(sorted(sets))})" for name, sets in shared[:_EXAMPLES].items())
    return _finding(check, text, True, examples)


def _of_shortcut(name: str, auc: Metric) -> Finding:
    flagged = (auc["low"] or 0) > _ABOVE_CHANCE
    text = f"AUC {metric_text(auc)}{', better than chance' * flagged}."
    return _finding(f"The label from {name}", text, flagged) | {"auc": auc}
