"""Keeping only the slices of each volume that show open lungs."""

import logging

import pandas as pd
import torch

from covnet import ranks
from covnet.data.items import refuse
from covnet.data.module import SliceData
from covnet.errors import CovnetError
from covnet.training.trained import Predictor

log = logging.getLogger(__name__)

_SVM_SLICES = 2000


def _volume_rows(data: SliceData) -> pd.DataFrame:
    volumes = [number for number, item in enumerate(data.items) if item.source.kind != "picture"]
    return data.manifest[data.manifest["item"].isin(volumes)]


def fit_selector(model: Predictor, data: SliceData) -> None:
    """Fit the model's open-lung SVM, if it has one, to the lung-area rule on the training part."""
    if model.selector is None:
        return
    rows = _volume_rows(data).query("part == 'train'")
    if rows.empty:
        raise CovnetError("data.open_lungs=hog_svm needs volumes to learn from. Use lung_area.")
    rows = rows.sample(min(len(rows), _SVM_SLICES), random_state=data.seed)
    slices = data.slices()
    model.selector.fit(
        (slices[[row]].slices for row in rows.index), torch.tensor(list(rows["open"]))
    )


def keep_open_slices(model: Predictor, data: SliceData) -> None:
    """Drop the closed slices from the manifest, and refuse volumes that have no others."""
    rows = _volume_rows(data)
    if model.open_lungs == "all" or rows.empty:
        return

    def choose() -> pd.Index:
        is_open = rows["open"]
        if model.selector is not None:
            slices = data.slices()
            work = ranks.progress(rows.index, "Choosing slices", "slice")
            is_open = pd.Series(
                [bool(model.open_slices(slices[[r]].slices)) for r in work], rows.index
            )
        usable = is_open.groupby(rows["path"]).any() & rows["open"].groupby(rows["path"]).any()
        refuse([f"{data.location / str(path)}: no lungs found" for path in usable.index[~usable]])
        return rows.index[~is_open]

    closed = ranks.on_first(choose)
    data.manifest = data.manifest.drop(closed).reset_index(drop=True)
    log.info("Left out %d of %d volume slices, as their lungs are closed.", len(closed), len(rows))
