"""The cohort flow: who was listed, left out, trained on, held out and tested, by class.

This file owns the promise that everyone is accounted for. The flow is stored in `metrics.json`,
and every output takes its words from `accounting` and its table from `flow_table`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import pandas as pd

from covnet.data.exclusions import Exclusion
from covnet.data.labelling import labelled_scans, patient_labels
from covnet.data.splits import HELD_OUT
from covnet.storage.coverage import SLICE

Kind = Literal[
    "excluded", "no_answer", "included", "seen", "train", "val", "test", "held_out", "unscored"
]
TITLES: dict[Kind, str] = {
    "excluded": "Excluded",
    "no_answer": "No answer",
    "included": "Included",
    "seen": "Left out, as the model was trained on them",
    "train": "Training",
    "val": "Validation",
    "test": "Test",
    "held_out": "Held out",
    "unscored": "Not scored",
}
BEFORE_THE_SPLIT: tuple[Kind, ...] = ("excluded", "no_answer", "included")
_NO_CLASS = "no class"


class Step(TypedDict):
    """One box of the flow. A patient or scan counts as left out only if none of it is used.

    Attributes:
        step: What became of them.
        reason: Why they were excluded or got no answer. It is empty for the other steps.
        files: The number of images, volumes and series.
        slices: The number of slices, which is 0 for files that were not used.
        scans: The number of scans of each class.
        patients: The number of patients, or of inferred groups, of each class.
    """

    step: Kind
    reason: str
    files: int
    slices: int
    scans: dict[str, int]
    patients: dict[str, int]


@dataclass(frozen=True)
class FlowCounter:
    """Counts the steps of a task's flow.

    Attributes:
        classes: The class names. A U-Net has none.
        ordered: Whether they are grades.
    """

    classes: Sequence[str]
    ordered: bool = False

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> "FlowCounter":
        """Return the counter for the task that the head of a `metrics.json` describes."""
        return cls(about.get("classes", ()), bool(about.get("ordered")))

    def flow(
        self,
        table: pd.DataFrame,
        excluded: Sequence[Exclusion],
        scored: pd.DataFrame,
    ) -> list[Step]:
        """Return the flow of one run.

        Args:
            table: The cohort's rows. Their `part` is a set, `seen`, or missing on other data.
            excluded: The scans that are not in the table.
            scored: The `path` and `slice` of the rows that were scored.
        """
        kinds = table["part"].fillna("test").replace(HELD_OUT, "held_out")
        slices, scored_slices = (pd.MultiIndex.from_frame(rows[SLICE]) for rows in (table, scored))
        is_scored = slices.isin(scored_slices)
        scored_kind = kinds[is_scored].iloc[0]
        kinds = kinds.mask((kinds == scored_kind) & ~is_scored, "unscored")
        if scored_kind != "test":  # the run leaves its test set alone
            kinds = kinds.replace("test", "held_out")
        steps = [*self._exclusions(table, excluded), self._step("included", table)]
        for kind in TITLES:
            if len(rows := table[kinds == kind]):
                is_set = kind in ("train", "val", "test")
                steps.append(self._step(kind, rows, used=None if is_set else table[is_scored]))
        return steps

    def joined(self, folds: Sequence[list[Step]], scored: pd.DataFrame, kind: Kind) -> list[Step]:
        """Return the flow of a cross-validation, whose folds together `scored` some rows."""
        steps = [step for step in folds[0] if step["step"] in BEFORE_THE_SPLIT]
        included, tested = steps[-1], self._step(kind, scored)
        if kind == "val":
            return [*steps, tested, *_rest("unscored", included, [tested])]
        unscored = [step for fold in folds for step in fold if step["step"] == "unscored"]
        counted = [tested, *([_total("unscored", unscored)] if unscored else [])]
        return [*steps, *counted, *_rest("held_out", included, counted)]

    def _exclusions(self, included: pd.DataFrame, excluded: Sequence[Exclusion]) -> list[Step]:
        by_reason: dict[tuple[Kind, str], list[dict[str, str]]] = {}
        for scan in excluded:
            kind: Kind = "no_answer" if scan.reason.has_no_answer else "excluded"
            reason = scan.message.partition(". ")[0].removesuffix(".")
            row = {"path": scan.path, "scan": scan.scan, "patient": scan.patient}
            by_reason.setdefault((kind, reason), []).append(row | {"label": scan.label or ""})
        steps, counted = [], included
        for (kind, reason), records in sorted(by_reason.items()):
            rows = pd.DataFrame(records)
            step = self._step(kind, rows, used=counted)
            step["reason"], step["files"], step["slices"] = reason, len(rows), 0
            steps.append(step)
            counted = pd.concat([counted, rows])
        return steps

    def _step(self, kind: Kind, rows: pd.DataFrame, used: pd.DataFrame | None = None) -> Step:
        """Count some rows. A scan or patient that is among the `used` rows too does not count."""
        labels = rows["label"] if self.classes else pd.Series("", rows.index)
        rows = rows.filter(["path", "scan", "patient"]).assign(label=labels)
        scans = labelled_scans(rows, self.classes, ordered=self.ordered).set_index("scan")["label"]
        patients = patient_labels(rows, self.classes, ordered=self.ordered)
        if used is not None:
            scans = scans[~scans.index.isin(used["scan"])]
            patients = patients[~patients.index.isin(used["patient"])]
        return Step(
            step=kind,
            reason="",
            files=int(rows["path"].nunique()),
            slices=len(rows),
            scans=self._by_class(scans),
            patients=self._by_class(patients),
        )

    def _by_class(self, labels: pd.Series) -> dict[str, int]:
        counts = {name: int((labels == name).sum()) for name in self.classes}
        others = len(labels) - sum(counts.values())
        return counts | ({_NO_CLASS: others} if others else {})


def _total(kind: Kind, steps: Sequence[Step], signs: Sequence[int] = ()) -> Step:
    """Add up some steps, or subtract those whose sign is -1."""
    signed = list(zip(signs or [1] * len(steps), steps, strict=True))

    def by_class(unit: Literal["scans", "patients"]) -> dict[str, int]:
        names = dict.fromkeys(name for step in steps for name in step[unit])
        sums = {n: sum(sign * step[unit].get(n, 0) for sign, step in signed) for n in names}
        return {name: max(count, 0) for name, count in sums.items()}

    return Step(
        step=kind,
        reason="",
        files=max(sum(sign * step["files"] for sign, step in signed), 0),
        slices=max(sum(sign * step["slices"] for sign, step in signed), 0),
        scans=by_class("scans"),
        patients=by_class("patients"),
    )


def _rest(kind: Kind, whole: Step, counted: Sequence[Step]) -> list[Step]:
    rest = _total(kind, [whole, *counted], [1] + [-1] * len(counted))
    return [rest] if rest["files"] else []


def total_of(metrics: Mapping[str, Any], *kinds: Kind) -> Step:
    """Return the sum of the steps of some kinds. Results of older releases have no flow."""
    return _total(kinds[0], [step for step in metrics.get("flow", []) if step["step"] in kinds])


def _who(step: Step, metrics: Mapping[str, Any]) -> str:
    """Count a step in words: its patients or, where none is lost whole, its scans or files."""
    units = [("patient", step["patients"])] * (metrics["patients"] == "given")
    for unit, by_class in [*units, ("scan", step["scans"])]:
        if count := sum(by_class.values()):
            classes = ", ".join(f"{name}: {n:,}" for name, n in by_class.items() if n)
            text = f"{count:,} {unit}{'s' * (count > 1)}"
            return f"{text} ({classes})" if metrics.get("classes") else text
    return f"{step['files']:,} file(s) of scans that are otherwise used"


def accounting(metrics: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each group of the dataset that the results say nothing about."""
    listed, sentences = _who(total_of(metrics, *BEFORE_THE_SPLIT), metrics), []
    wordings: dict[Kind, str] = {
        "no_answer": "The model gives no answer for {who} of the {listed}, so they were left out "
        "and the results do not hold for such cases.",
        "excluded": "The study excluded {who} for lack of a scan, a row or a class.",
        "seen": "The test left out {who} that the model was trained on.",
        "held_out": "These results do not include the held-out test set of {who}.",
        "unscored": "Not scored: {who}.",
    }
    for kind, wording in wordings.items():
        if not (step := total_of(metrics, kind))["files"]:
            continue
        unit: Literal["patients", "scans"] = (
            "patients" if metrics["patients"] == "given" else "scans"
        )
        if kind == "no_answer" and not any(step[unit].values()):
            wording = f"The model gives no answer for {{who}}. None of the {unit} was lost by that."
        elif kind == "held_out" and not any(step["patients"].values()):
            wording = "Held out, since their patients were tested on other scans: {who}."
        sentences.append(wording.format(who=_who(step, metrics), listed=listed))
    return sentences


def flow_table(metrics: Mapping[str, Any]) -> list[list[str]]:
    """Return the flow as rows of text under a header, or nothing if the results have none."""
    steps: list[Step] = metrics.get("flow", [])
    if not steps:
        return []
    listed = total_of(metrics, *BEFORE_THE_SPLIT)
    are_patients = metrics["patients"] == "given"
    unit: Literal["patients", "scans"] = "patients" if are_patients else "scans"
    classes = list(listed[unit]) if metrics.get("classes") else []

    def row(title: str, step: Step, slices: int) -> list[str]:
        counts = [sum(step["patients"].values()), sum(step["scans"].values())]
        counts += [step[unit].get(name, 0) for name in classes]
        return [
            title,
            f"{step['files']:,}",
            f"{slices:,}" * bool(slices),
            *map("{:,}".format, counts),
        ]

    header = ["step", "images, volumes or series", "slices"]
    header += ["patients" if are_patients else "inferred groups", "scans"]
    return [
        [*header, *(f"{unit}: {name}" for name in classes)],
        row("Listed", listed, 0),
        *(
            row(". ".join(filter(None, (TITLES[s["step"]], s["reason"]))), s, s["slices"])
            for s in steps
        ),
    ]
