"""What is fitted to the training set before any head: encodings, selection and scaling."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from covnet.data.assembly import MIN_ODD_SHARE
from covnet.data.cohort import Cohort
from covnet.data.labelling import labelled_scans
from covnet.data.module import SliceData
from covnet.data.tables.checks import check_inputs
from covnet.evaluation.classification import validation_metrics
from covnet.inference.familiarity import Familiar
from covnet.inference.features import FeatureCache
from covnet.inference.predictor import Predictor
from covnet.inference.runtime import Runtime
from covnet.inference.table import class_numbers, slice_table, with_attention
from covnet.models.fitted import FittedHead
from covnet.models.scaling import Scaler
from covnet.models.selection import EntropySelection
from covnet.process import ranks
from covnet.training.balance import Balance
from covnet.training.deciding import DecisionFitter

_MEASURED_SLICES = 2000
_BATCH = 32


@dataclass(frozen=True)
class Prepared:
    """A model whose head is ready to learn, with all that it learns from.

    Attributes:
        model: The model.
        data: The data.
        runtime: The device and precision.
        features: The cached features of the training and the validation set.
        balance: The weights of the classes.
        learnt_shares: How much each class counts when the head learns.
        decisions: Makes the model's decision from its answers on the validation set.
    """

    model: Predictor
    data: SliceData
    runtime: Runtime
    features: FeatureCache
    balance: Balance
    learnt_shares: np.ndarray
    decisions: DecisionFitter

    def decide(self, rows: np.ndarray, probabilities: np.ndarray, attention: np.ndarray) -> None:
        """Give the model the decision that suits its network's answers for validation rows."""
        table = slice_table(self.data.cohort.table.loc[rows], probabilities, self.model.classes)
        if self.model.network.attends:
            table = with_attention(table, attention)
        self.model.decision = self.decisions.fit(table)


def prepare(
    model: Predictor, data: SliceData, runtime: Runtime, balance: Balance, specificity: float
) -> Prepared:
    """Extract the features that are fixed, and fit all that comes between them and the head.

    Args:
        model: The model, on the runtime's device.
        data: The data.
        runtime: The device and precision.
        balance: The weights of the classes.
        specificity: The specificity that the model's cuts must reach.
    """
    cohort, network = data.cohort, model.network
    training = cohort.rows("train")
    model.ordered = data.order is not None
    model.discard_adaptations()
    fit_columns(model, cohort)
    features = cached_features(model, cohort, runtime, "train", "val")
    for key, branch in network.branches.items():
        batches = partial(features.stream, key, ranks.share(training))
        if isinstance(branch.selection, EntropySelection):
            branch.selection.fit(batches, ranks.gather)
        if isinstance(branch.scaler, Scaler):
            branch.scaler.total = ranks.total if ranks.world() > 1 else None
            if branch.static:
                branch.scaler.fit(map(branch.selection, batches()))
    model.familiar = familiar_range(cohort, training)

    labels = head_labels(model, cohort, "train")
    counts, weights = balance.counts(labels).numpy(), balance.weights(labels).numpy()
    shares = counts * weights
    if isinstance(network.head, FittedHead):
        shares = network.head.learnt_shares(counts, weights)
    decisions = DecisionFitter(
        cohort.table.loc[training],
        model.classes,
        shares,
        specificity,
        ordered=model.ordered,
        chooses_rule=not data.group,  # A rule that suits some hospitals need not suit another.
    )
    model.decision = decisions.prior
    return Prepared(model, data, runtime, features, balance, shares, decisions)


def familiar_range(cohort: Cohort, rows: Sequence[int]) -> Familiar:
    """Measure what some rows of a cohort look like, on an even sample of them."""
    sample = rows[:: -(-len(rows) // _MEASURED_SLICES)]
    slices = (cohort.layers(sample[at : at + _BATCH]) for at in range(0, len(sample), _BATCH))
    items = set(cohort.table["item"].iloc[list(rows)])
    share = len(items & cohort.in_other_window) / len(items)
    return Familiar.of(slices, odd_window=share >= MIN_ODD_SHARE)


def cached_features(
    model: Predictor, cohort: Cohort, runtime: Runtime, *parts: str
) -> FeatureCache:
    """Return the feature cache, filled for some of `train`, `val` and `test`."""
    return FeatureCache(model, cohort, cohort.rows(*parts), runtime)


def fit_columns(model: Predictor, cohort: Cohort) -> None:
    """Learn to encode any clinical columns from the training set, or refuse them."""
    for encoder in model.network.clinical.values():
        ranks.on_first(partial(check_inputs, cohort, encoder.columns))
        scans = cohort.table.drop_duplicates(["scan", "part"])
        columns = {
            str(name): values[scans.index].to_numpy() for name, values in cohort.columns.items()
        }
        patients, is_training = scans["patient"].to_numpy(), scans["part"].eq("train").to_numpy()
        ranks.on_each(partial(encoder.fit, columns, patients, is_training))


def head_labels(model: Predictor, cohort: Cohort, part: str) -> Tensor:
    """Return the labels that a head learns from: of scans if it pools them, or else of slices."""
    rows = cohort.rows(part)
    if not model.network.attends:
        return cohort.labels[rows]
    scans = labelled_scans(cohort.table.loc[rows], model.classes, ordered=model.ordered)
    return torch.from_numpy(class_numbers(scans["label"], model.classes))


def slice_metrics(
    model: Predictor,
    cohort: Cohort,
    rows: np.ndarray,
    probabilities: np.ndarray,
    attention: np.ndarray,
) -> dict[str, float]:
    """Return the metrics of a network's (N, classes) probabilities for some rows."""
    table = model.table(cohort.table.loc[rows], probabilities[:, None], attention)
    return validation_metrics(table, model.classes)
