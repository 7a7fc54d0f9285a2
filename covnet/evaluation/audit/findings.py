"""The audit's checks, in words."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypedDict

import pandas as pd

from covnet.data.module import SliceData
from covnet.evaluation.audit.duplicates import Pair, find_duplicates
from covnet.evaluation.audit.shortcuts import shortcut_aucs
from covnet.evaluation.intervals import Figure
from covnet.evaluation.summary import figure_text
from covnet.storage.cache import digest

# Raise this when the search for duplicates or the shortcuts change their results.
_VERSION = 2
_EXAMPLES = 5
# The interval leaves out the luck of training, and there are four shortcuts to be lucky with.
_ABOVE_CHANCE = 0.55
_COLUMNS = ["path", "slice", "patient", "label", "part"]


class Finding(TypedDict):
    """The outcome of one check, and whether it calls for attention."""

    check: str
    text: str
    flagged: bool
    examples: list[str]


@dataclass(frozen=True)
class Audit:
    """What the audit found.

    Attributes:
        findings: The outcome of each check.
        duplicates: A row per pair of copies: `kind`, `likeness`, and both slices.
        shortcuts: The AUC that each shortcut reaches.
    """

    findings: list[Finding]
    duplicates: pd.DataFrame
    shortcuts: dict[str, Figure]


def audit_data(data: SliceData) -> Audit:
    """Audit data that has been read, and its split if it has one."""
    manifest = data.manifest
    pairs, shortcuts = _measure(data)
    found = pd.DataFrame(pairs, columns=["first", "second", "exact", "likeness"])
    first, second = (
        manifest.loc[found[side], _COLUMNS].reset_index(drop=True) for side in ("first", "second")
    )
    kinds = {"kind": found["exact"].map({True: "exact", False: "near"})}
    copies = pd.concat(
        [pd.DataFrame(kinds), found["likeness"], first, second.add_prefix("other_")], axis=1
    )
    findings = [
        _of_copies("Duplicates", copies, "", flag=False),
        _of_copies("Conflicting labels", copies[first["label"] != second["label"]], "label"),
    ]
    if manifest["part"].notna().all():
        findings += [
            _of_copies("Copies in two parts", copies[first["part"] != second["part"]], "part"),
            _shared_patients(manifest, data.patients),
        ]
    findings += [_of_shortcut(name, auc) for name, auc in shortcuts.items()]
    return Audit(findings, copies, shortcuts)


def _measure(data: SliceData) -> tuple[list[Pair], dict[str, Figure]]:
    """Do the slow checks, which no split changes, once for all runs on this data."""
    content = data.manifest[["fingerprint", "path", "label", "patient"]].to_numpy().tolist()
    key, cache = digest(_VERSION, "audit", content, data.canvas), data.store.cache
    if (stored := cache.get("sources", key)) is None:
        payload = json.dumps([find_duplicates(data), shortcut_aucs(data)], default=int).encode()
        cache.put("sources", key, payload)
        stored = memoryview(payload)
    pairs, shortcuts = json.loads(bytes(stored))
    return pairs, shortcuts


def _finding(check: str, text: str, flagged: bool, examples: Iterable[str] = ()) -> Finding:
    return {"check": check, "text": text, "flagged": flagged, "examples": list(examples)}


def _of_copies(check: str, copies: pd.DataFrame, differing: str, flag: bool = True) -> Finding:
    if copies.empty:
        return _finding(check, "None.", False)

    def side(pair: "pd.Series[str]", prefix: str) -> str:
        index = f", slice {pair[f'{prefix}slice']}" if pair[f"{prefix}slice"] else ""
        note = f" ({pair[prefix + differing]})" if differing else ""
        return f"{pair[f'{prefix}path']}{index}{note}"

    exact = int((copies["kind"] == "exact").sum())
    text = f"{len(copies):,} pair(s) of slices: {exact:,} equal, {len(copies) - exact:,} nearly so."
    examples = (f"{side(p, '')} and {side(p, 'other_')}" for _, p in copies[:_EXAMPLES].iterrows())
    return _finding(check, text, flag, examples)


def _shared_patients(manifest: pd.DataFrame, origin: str) -> Finding:
    check, parts = "Patients in two parts", manifest.groupby("patient")["part"].unique()
    shared = parts[parts.map(len) > 1]
    if shared.empty:
        return _finding(check, f"None of {len(parts):,} {origin} patients.", False)
    seen = manifest["patient"][manifest["part"] == "test"].isin(shared.index)
    text = (
        f"{len(shared):,} of {len(parts):,} {origin} patients. {seen.mean():.0%} of the test "
        "slices are of patients that a model would already have seen."
    )
    examples = (f"{name} ({', '.join(sorted(own))})" for name, own in shared[:_EXAMPLES].items())
    return _finding(check, text, True, examples)


def _of_shortcut(name: str, auc: Figure) -> Finding:
    flagged = (auc["low"] or 0) > _ABOVE_CHANCE
    text = f"AUC {figure_text(auc)}{', better than chance' * flagged}."
    return _finding(f"The label from {name}", text, flagged)
