"""What a report shows beyond the predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from covnet.evaluation.audit import Finding

History = list[dict[str, float]]


class Mistake(TypedDict):
    """A misclassified slice, with its saliency as a base64 JPEG."""

    path: str
    slice: int
    label: str
    predicted: str
    probability: float
    shares: dict[str, float]
    jpeg: str


@dataclass(frozen=True)
class Appendix:
    """Plain data, stored beside the report so that a cross-validation can join it.

    Attributes:
        model: A sentence that describes the model.
        training: Sentences that say how it was trained.
        characteristics: The cohort by class, as rows of text under a header.
        small_cells_hidden: Whether those are safe to send. If not, only the class sizes are kept.
        histories: A record per epoch, for each fold.
        findings: The outcome of each of the audit's checks.
        shortcut_predictions: The rows of each shortcut's predictions for the model's test set.
        mistakes: The most confident errors.
        copies: Pairs of copies side by side, as base64 JPEGs by their captions.
    """

    model: str = ""
    training: str = ""
    characteristics: list[list[str]] = field(default_factory=list)
    small_cells_hidden: bool = False
    histories: list[History] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    shortcut_predictions: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    mistakes: list[Mistake] = field(default_factory=list)
    copies: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.small_cells_hidden:
            object.__setattr__(self, "characteristics", self.characteristics[:2])

    @classmethod
    def joined(cls, folds: Sequence["Appendix"]) -> "Appendix":
        """Join the folds' appendices. A check that flags any fold is shown for that fold."""
        mistakes = sorted((m for f in folds for m in f.mistakes), key=lambda m: -m["probability"])
        checks = zip(*(fold.findings for fold in folds if fold.findings), strict=False)
        predictions: dict[str, list[dict[str, Any]]] = {}
        for number, fold in enumerate(folds):
            for name, rows in fold.shortcut_predictions.items():
                predictions.setdefault(name, []).extend(row | {"fold": number} for row in rows)
        return replace(
            max(folds, key=lambda fold: fold.small_cells_hidden),
            shortcut_predictions=predictions,
            histories=[history for fold in folds for history in fold.histories],
            findings=[max(same, key=lambda finding: finding["flagged"]) for same in checks],
            mistakes=mistakes[: max(len(fold.mistakes) for fold in folds)],
        )
