"""Keeping only the slices of each volume that show open lungs."""

import logging

import numpy as np
import pandas as pd
import torch

from covnet.data.cohort import Cohort
from covnet.data.needs import Needs
from covnet.process import ranks
from covnet.segmentation import OpenLungSVM

log = logging.getLogger(__name__)

_MAX_SVM_SLICES = 2000


def keep_open_slices(cohort: Cohort, needs: Needs) -> Cohort:
    """Return the cohort without the closed slices of its volumes."""
    table = cohort.table
    volumes = [number for number, item in enumerate(cohort.items) if item.source.kind != "image"]
    rows = table[table["item"].isin(volumes)]
    if needs.selector is not None and not needs.selector.weight.any():
        _fit(needs.selector, cohort, rows[rows["part"] == "train"])
    if needs.open_lungs == "all" or rows.empty:
        return cohort
    is_open = rows["open"].astype(bool)
    if (selector := needs.selector) is not None:
        scans = list(rows.groupby("item").groups.values())
        for scan_rows in ranks.progress(scans, "Choosing slices", "scan"):
            slices = (cohort.layers([row]) for row in scan_rows)
            is_open.loc[scan_rows] = np.array(selector.choose(slices, list(is_open[scan_rows])))
    closed = rows.index[~is_open]
    if len(closed):
        log.info(
            "Left out %d of %d volume slices, as they show little lung.", len(closed), len(rows)
        )
    return cohort.select(~table.index.isin(closed))


def _fit(selector: OpenLungSVM, cohort: Cohort, rows: pd.DataFrame) -> None:
    """Fit the SVM to the rule of lung area, on training slices."""
    if rows.empty:
        ranks.fail("data.open_lungs=hog_svm needs volumes to learn from. Use builtin.")
    rows = rows.sample(min(len(rows), _MAX_SVM_SLICES), random_state=0)
    selector.fit((cohort.layers([row]) for row in rows.index), torch.tensor(list(rows["open"])))
