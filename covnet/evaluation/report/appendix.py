"""What a report shows beyond the predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypedDict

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
        flow: The scans that were included and excluded, in the same form.
        parts: The number of slices and patients that trained and that validated.
        histories: A record per epoch, for each fold.
        findings: The audit's.
        mistakes: The most confident errors.
        copies: Pairs of copies side by side, as base64 JPEGs by their captions.
    """

    model: str = ""
    training: str = ""
    characteristics: list[list[str]] = field(default_factory=list)
    small_cells_hidden: bool = False
    flow: list[list[str]] = field(default_factory=list)
    parts: dict[str, list[int]] = field(default_factory=dict)
    histories: list[History] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)
    copies: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.small_cells_hidden:
            object.__setattr__(self, "characteristics", self.characteristics[:2])

    @classmethod
    def joined(cls, folds: Sequence["Appendix"]) -> "Appendix":
        """Join the folds'. A check shows a fold that it flags, if there is one."""
        mistakes = sorted((m for f in folds for m in f.mistakes), key=lambda m: -m["probability"])
        checks = zip(*(fold.findings for fold in folds if fold.findings), strict=False)
        return replace(
            max(folds, key=lambda fold: fold.small_cells_hidden),
            parts={},
            flow=[row for row in folds[0].flow if row[0] not in ("Training", "Validation", "Test")],
            histories=[history for fold in folds for history in fold.histories],
            findings=[max(same, key=lambda finding: finding["flagged"]) for same in checks],
            mistakes=mistakes[: max(len(fold.mistakes) for fold in folds)],
        )
