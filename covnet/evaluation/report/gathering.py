"""Gathering what a report shows beyond the predictions."""

from dataclasses import dataclass, field, replace

import numpy as np

from covnet.columns import find_column
from covnet.data.cohort import Cohort
from covnet.data.given_masks import KINDS
from covnet.errors import CovnetError
from covnet.evaluation.audit import audit_cohort
from covnet.evaluation.audit.shortcuts import shortcut_predictions
from covnet.evaluation.report.appendix import Appendix, Mistake
from covnet.evaluation.report.methods import describe
from covnet.evaluation.report.study import Rows, characteristics
from covnet.evaluation.results import Results
from covnet.evaluation.saliency import as_jpeg, draw
from covnet.inference.predictor import Model, Predictor
from covnet.inference.table import probability_columns
from covnet.process import ranks


@dataclass(frozen=True)
class Reporting:
    """What goes into a classifier's report.

    Args:
        audit: Audit the data for copies, shared patients and shortcuts.
        errors: How many of the most confident errors, and of the copies, `cases.html` shows.
        subgroups: Give the results for each value of these columns. Numbers are binned.
    """

    audit: bool = True
    errors: int = 6
    subgroups: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.errors < 0:
            raise CovnetError("report.errors must be 0 or more.")

    def completed(self, results: Results, model: Model, cohort: Cohort) -> Results:
        """Return the results with the model's description, the audit and the errors."""
        if not isinstance(model, Predictor):
            return results

        def gather() -> Appendix:
            appendix = replace(results.appendix, mistakes=self._mistakes(results, model, cohort))
            # A run that is scored again keeps what it says of its whole cohort.
            if not (appendix.model and appendix.characteristics):
                appendix = replace(
                    appendix,
                    model=describe(model, cohort),
                    characteristics=self._characteristics(results, model, cohort),
                    small_cells_hidden=True,
                )
            if not self.audit:
                return appendix if self.errors else replace(appendix, copies={})
            audit = audit_cohort(cohort, images=self.errors)
            return replace(
                appendix,
                findings=audit.findings,
                copies=audit.images,
                # Data without a training set has none, unless an adaptation's folds gave them.
                shortcut_predictions=shortcut_predictions(cohort) or appendix.shortcut_predictions,
            )

        return replace(self.by_subgroup(results), appendix=ranks.on_first_patiently(gather))

    def _characteristics(self, results: Results, model: Predictor, cohort: Cohort) -> Rows:
        encoders = model.network.clinical.values()
        inputs = [name for encoder in encoders if not encoder.numbers for name in encoder.columns]
        features = [name for encoder in encoders if encoder.numbers for name in encoder.columns]
        named = [find_column(name, cohort.headings) for name in (*self.subgroups, *inputs)]
        group = results.about.get("group_column")
        return characteristics(cohort, named, without=features, group=group, ordered=model.ordered)

    def by_subgroup(self, results: Results) -> Results:
        """Return the results with the subgroups' columns named."""
        columns = [find_column(name, results.about.get("columns", [])) for name in self.subgroups]
        return replace(results, about=results.about | {"subgroups": columns})

    def _mistakes(self, results: Results, model: Predictor, cohort: Cohort) -> list[Mistake]:
        answers = [
            "path",
            "slice",
            "patient",
            "label",
            "predicted",
            *probability_columns(model.classes),
        ]
        table = results.slices[answers].merge(
            cohort.table[["path", "slice"]].reset_index(names="row")
        )
        table["probability"] = table[probability_columns(model.classes)].max(axis=1)
        wrong = table[table["label"] != table["predicted"]]
        # One patient's slices would otherwise fill the list.
        ranked = wrong.sort_values("probability", ascending=False, kind="stable")
        mistakes = list[Mistake]()
        for row in ranked.drop_duplicates("patient")[: self.errors].to_dict("records"):
            item, _, mark = cohort.addresses[row["row"]]
            masks = cohort.store.given(item, mark).split(1) if mark else ()
            given = {kind: mask / 255 for kind, mask in zip(KINDS, masks, strict=False)}
            columns = {name: np.array([text]) for name, text in cohort.items[item].columns.items()}
            explanation = model.explain(
                cohort.layers([row["row"]])[0], row["predicted"], given, columns
            )
            mistakes.append(
                Mistake(
                    path=row["path"],
                    slice=row["slice"],
                    label=row["label"],
                    predicted=row["predicted"],
                    probability=row["probability"],
                    shares=explanation.shares,
                    jpeg=as_jpeg(draw(explanation)),
                )
            )
        return mistakes
