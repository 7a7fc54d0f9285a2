"""What a trained model makes of the local slices, kept so that no pixel is needed again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from covnet.data.batches import Batch
from covnet.data.cohort import ROW_COLUMNS, Cohort
from covnet.inference import loop
from covnet.inference.predictor import Predictor
from covnet.inference.runtime import Runtime
from covnet.inference.table import slice_table, with_attention
from covnet.models.correction import Correction


@dataclass(frozen=True, eq=False)
class Answers:
    """The input and the output of a model's heads, for some labelled slices.

    Attributes:
        model: The model.
        rows: The slices' scans, patients and labels, indexed by their rows in the cohort.
        features: (N, networks, features), what each head sees.
        logits: (N, networks, classes).
        attention: (N,) scores, whose softmax over a scan weighs its slices.
    """

    model: Predictor
    rows: pd.DataFrame
    features: Tensor
    logits: Tensor
    attention: np.ndarray

    @classmethod
    def of(cls, model: Predictor, cohort: Cohort, batch_size: int, runtime: Runtime) -> Self:
        """Pass all slices of a cohort through a model, shared among the ranks."""
        runtime.place(model.eval())
        _, features, logits, attention = loop.for_rows(
            model, cohort, range(len(cohort)), batch_size, runtime, _features_and_output
        )
        tensors = torch.from_numpy(features), torch.from_numpy(logits)
        return cls(model, cohort.table[ROW_COLUMNS], *tensors, attention)

    def select(self, kept: np.ndarray) -> "Answers":
        """Return the answers for the rows at which a Boolean array is true."""
        tensors = self.features[kept], self.logits[kept]
        return Answers(self.model, self.rows[kept], *tensors, self.attention[kept])

    def corrected(self, corrections: Sequence[Correction]) -> Tensor:
        """Return the logits after a correction of each network, or as they are if there is none."""
        if not corrections:
            return self.logits
        inputs = zip(corrections, self.logits.unbind(1), self.features.unbind(1), strict=True)
        return torch.stack([correction(*arguments) for correction, *arguments in inputs], 1)

    def table(self, logits: Tensor) -> pd.DataFrame:
        """Return the slice table of some logits for these rows, before any calibration."""
        probabilities = self.model.mean_probabilities(logits.softmax(2).numpy())
        table = slice_table(self.rows, probabilities, self.model.classes)
        return with_attention(table, self.attention) if self.model.network.attends else table


def _features_and_output(model: Predictor, runtime: Runtime, batch: Batch) -> loop.Rows:
    fused = runtime.apply(model.fuse, batch)
    with runtime.inference():
        logits, attention = loop.checked(model.decide(fused))
    arrays = torch.stack(fused, 1).float().cpu(), logits, attention.mean(1)
    return batch.rows, *(values.numpy() for values in arrays)
