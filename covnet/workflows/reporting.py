"""Gathering what a report shows beyond the predictions."""

import base64
import io
from dataclasses import dataclass, replace

from covnet import ranks
from covnet.data.module import SliceData
from covnet.errors import CovnetError
from covnet.evaluation.audit import audit_data
from covnet.evaluation.metrics import probability_columns
from covnet.evaluation.report.appendix import Appendix, Mistake
from covnet.evaluation.report.methods import describe
from covnet.evaluation.results import Results
from covnet.evaluation.saliency import draw
from covnet.training.trained import Masker, Predictor


@dataclass(frozen=True)
class Reporting:
    """What goes into a classifier's report.

    Args:
        audit: Audit the data for copies, shared patients and shortcuts.
        errors: How many of the most confident errors to show. With 0 it holds no patient's picture.
    """

    audit: bool = True
    errors: int = 6

    def __post_init__(self) -> None:
        if self.errors < 0:
            raise CovnetError("report.errors starts at 0.")

    def completed(self, results: Results, model: Predictor | Masker, data: SliceData) -> Results:
        """Return the results with the model's description, the audit and the errors."""
        if isinstance(model, Masker):
            return results

        def gather() -> Appendix:
            return replace(
                results.appendix,
                model=describe(model.network),
                findings=audit_data(data).findings if self.audit else results.appendix.findings,
                mistakes=self._mistakes(results, model, data),
            )

        return replace(results, appendix=ranks.on_first_patiently(gather))

    def _mistakes(self, results: Results, model: Predictor, data: SliceData) -> list[Mistake]:
        table = results.slices.merge(data.manifest[["path", "slice"]].reset_index(names="row"))
        table["probability"] = table[probability_columns(model.classes)].max(axis=1)
        wrong = table[table["label"] != table["predicted"]]
        # One patient's slices would otherwise fill the list.
        ranked = wrong.sort_values("probability", ascending=False, kind="stable")
        slices, mistakes = data.slices(), list[Mistake]()
        for row in ranked.drop_duplicates("patient")[: self.errors].to_dict("records"):
            explanation = model.explain(slices[[row["row"]]].slices[0], row["predicted"])
            jpeg = io.BytesIO()
            draw(explanation).save(jpeg, "JPEG", quality=85)
            mistakes.append(
                Mistake(
                    path=row["path"],
                    slice=row["slice"],
                    label=row["label"],
                    predicted=row["predicted"],
                    probability=row["probability"],
                    shares=explanation.shares,
                    jpeg=base64.b64encode(jpeg.getvalue()).decode(),
                )
            )
        return mistakes
