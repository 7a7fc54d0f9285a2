"""How well the label is predicted from what cannot show disease."""

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict

from covnet.data.cohort import Cohort
from covnet.data.likeness import sizes, tones
from covnet.evaluation.intervals import Figure, undefined
from covnet.evaluation.metrics import estimates
from covnet.imaging import Source, resize
from covnet.imaging.pictures import picture_format
from covnet.inference.table import slice_table
from covnet.segmentation import fuzzy_lungs, lung_field

SHORTCUTS = ("picture size", "file format", "grey histogram", "the slice with its lungs blanked")
_MAX_SLICES = 1200
_FOLDS = 5
_TREES = 50
_THUMBNAIL = (16, 16)


def shortcut_aucs(cohort: Cohort) -> dict[str, Figure]:
    """Return the AUC of a forest over each shortcut, cross-validated by patient on a sample."""
    table = cohort.table
    sample = table.groupby("label").sample(frac=1, random_state=0)
    sample = sample.groupby("label").head(_MAX_SLICES // table["label"].nunique())
    patients = sample.groupby("label")["patient"].nunique()
    if len(patients) < 2:
        return dict.fromkeys(SHORTCUTS, undefined("the data has one class"))
    if patients.min() < _FOLDS:
        return dict.fromkeys(SHORTCUTS, undefined(f"a class has fewer than {_FOLDS} patients"))
    clues = _clues(cohort, sample)
    return {name: _auc(clue, sample) for name, clue in zip(SHORTCUTS, clues, strict=True)}


def _format(source: Source) -> str:
    kind = picture_format(source.path) if source.kind == "picture" else source.kind
    return f"{kind} {source.path.suffix.lower() if source.kind != 'dicom' else ''}"


def _clues(cohort: Cohort, sample: pd.DataFrame) -> list[np.ndarray]:
    signatures = np.stack([cohort.store.signature(item) for item in sample["item"]])
    height, width = sizes(signatures).T.astype(float)
    formats = pd.get_dummies(sample["item"].map(lambda item: _format(cohort.items[item].source)))
    outside = []
    for row in sample.index:
        picture = cohort.layers([row])
        outside.append(resize(picture * ~lung_field(fuzzy_lungs(picture)), _THUMBNAIL).flatten())
    return [
        np.column_stack([height, width, height / width]),
        formats.to_numpy(float),
        tones(signatures),
        torch.stack(outside).numpy(),
    ]


def _auc(clue: np.ndarray, sample: pd.DataFrame) -> Figure:
    if (clue == clue[0]).all():  # the folds' differing shares of the classes would rank the slices
        return undefined("it is the same for all slices")
    classes = sorted(set(sample["label"]))
    probabilities = cross_val_predict(
        ExtraTreesClassifier(_TREES, min_samples_leaf=2, class_weight="balanced", random_state=0),
        clue,
        sample["label"].to_numpy(str),
        groups=sample["patient"].to_numpy(str),
        cv=StratifiedGroupKFold(_FOLDS, shuffle=True, random_state=0),
        method="predict_proba",
    )
    return estimates(slice_table(sample, probabilities, classes), classes)["auc"].figure()
