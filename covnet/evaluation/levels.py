"""The predictions by scan and by patient, from those by slice."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import pandas as pd

from covnet.data.labelling import common_labels, is_inferred
from covnet.inference.decision import Decision
from covnet.inference.table import DECIMALS, probability_columns

LOCAL_FOLD = "local_fold"
"""The column with the folds of an adaptation.

These share one model, so the statistics take them as one test set. Under the name `fold`, each
would be taken as a model of its own.
"""


def fold_numbers(table: pd.DataFrame) -> pd.Series:
    """Return the fold whose decision applies to each row; 0 in a table without folds."""
    return table.get("fold", table.get(LOCAL_FOLD, pd.Series(0, table.index)))


def scan_table(
    slices: pd.DataFrame,
    classes: Sequence[str],
    decisions: Sequence[Decision],
    columns: Sequence[str],
    *,
    ordered: bool,
) -> pd.DataFrame:
    """Return a row for each scan, by the decision of its fold.

    A split by slice can divide a scan among folds. It then counts in that of its first slice.
    """
    kept = [*columns, *slices.columns.intersection(["fold", LOCAL_FOLD])]
    first = slices.drop_duplicates("scan").set_index("scan")[kept]
    folds = slices["scan"].map(fold_numbers(first))
    tables = [
        decisions[cast("int", fold)].scan_table(rows, classes, ordered=ordered)
        for fold, rows in slices.groupby(folds)
    ]
    return pd.concat(tables, ignore_index=True).join(first, on="scan")


def patient_table(
    scans: pd.DataFrame, classes: Sequence[str], decisions: Sequence[Decision], *, ordered: bool
) -> pd.DataFrame:
    """Return a row for each patient. An inferred group is no patient, so its scans stay apart.

    With two classes, a patient gets the answer of the scan that is most likely positive. With
    more, the probabilities are the mean over the scans.
    """
    scans = scans.reset_index(drop=True)
    apart = scans["scan"].where(is_inferred(scans["patient"]), "")
    person = scans.groupby(["patient", apart], sort=False).ngroup()
    folds = fold_numbers(scans)
    if len(classes) == 2:
        deciding = scans.loc[scans["margin"].groupby(person).idxmax()]
        by_fold = (
            decisions[cast("int", fold)].as_patients(rows, classes)
            for fold, rows in deciding.groupby(folds)
        )
        patients = pd.concat(by_fold).loc[deciding.index]
    else:
        patients, columns = scans[~person.duplicated()].copy(), probability_columns(classes)
        # Classes are called on the network's own scale, on which all are equally common.
        uncalibrated = pd.DataFrame(
            decisions[fold].scans.inverse(risks)
            for risks, fold in zip(scans[columns].to_numpy(), folds, strict=True)
        )
        called = uncalibrated.groupby(person).mean().round(DECIMALS).to_numpy().argmax(1)
        patients[columns] = scans[columns].groupby(person).mean().round(DECIMALS).to_numpy()
        patients["predicted"] = np.array(classes)[called]
    labels = common_labels(scans.assign(person=person), "person", classes, ordered=ordered)
    patients["label"] = labels.to_numpy()
    patients["slices"] = scans["slices"].groupby(person).sum().to_numpy()
    patients.insert(2, "scans", person.value_counts().sort_index().to_numpy())
    return patients.drop(columns="scan").reset_index(drop=True)
