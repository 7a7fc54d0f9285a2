"""How well the label is predicted from what cannot show disease."""

import numpy as np
import pandas as pd
import torch

from covnet.columns import category, is_numeric, number, words_of
from covnet.data.cohort import Cohort
from covnet.data.patients.likeness import sizes, tones
from covnet.evaluation.intervals import Metric, undefined
from covnet.evaluation.metrics import estimates
from covnet.imaging import Source, resize
from covnet.imaging.images import image_format
from covnet.inference.table import slice_table
from covnet.segmentation import fuzzy_lungs, lung_field

SHORTCUTS = ("image size", "file format", "grey histogram", "the slice with its lungs blanked")
_MAX_SLICES = 1200
_FOLDS = 5
_TREES = 50
_THUMBNAIL = (16, 16)
_CONFOUNDERS = {
    "site": (
        {"site", "hospital", "centre", "center", "clinic", "institution", "source"},
        "InstitutionName",
    ),
    "scanner": ({"scanner", "manufacturer", "vendor", "kernel"}, "ManufacturerModelName"),
    "age": ({"age"}, "PatientAge"),
    "sex": ({"sex", "gender"}, "PatientSex"),
}
"""The words by which a heading is known, and the DICOM tag that says the same."""


def shortcut_aucs(cohort: Cohort) -> dict[str, Metric]:
    """Return the AUC of a forest over each shortcut, cross-validated by patient on a sample."""
    table = cohort.table
    sample = table.groupby("label").sample(frac=1, random_state=0)
    sample = sample.groupby("label").head(_MAX_SLICES // table["label"].nunique())
    patients = sample.groupby("label")["patient"].nunique()
    if len(patients) < 2:
        return dict.fromkeys(SHORTCUTS, undefined("the data has one class"))
    if patients.min() < _FOLDS:
        return dict.fromkeys(SHORTCUTS, undefined(f"a class has fewer than {_FOLDS} patients"))
    clues = dict(zip(SHORTCUTS, _clues(cohort, sample), strict=True))
    found = {name: _auc(clue, sample) for name, clue in clues.items()}
    people = table.drop_duplicates(["patient", "label"])
    for name, values in _confounders(cohort, people).items():
        if is_numeric(values):  # leaves of many patients, or the forest would learn single ages
            clue = values.map(number).astype(float).to_numpy()[:, None]
        else:
            clue = pd.get_dummies(values.map(category)).to_numpy(float)
        found[f"{name} alone"] = _auc(
            np.nan_to_num(clue, nan=-1), people, max(len(people) // 20, 2)
        )
    return found


def _confounders(cohort: Cohort, people: pd.DataFrame) -> dict[str, pd.Series]:
    """Return each patient's site, scanner, age and sex, from the table or else from the headers."""
    columns, found = cohort.columns.loc[people.index], dict[str, pd.Series]()
    sources = [cohort.items[item].source for item in people["item"]]
    for name, (words, keyword) in _CONFOUNDERS.items():
        own = {str(h): values for h, values in columns.items() if words & words_of(str(h))}
        if not own and all(source.kind == "dicom" for source in sources):
            own = {name: pd.Series([source.tag(keyword) or "" for source in sources], people.index)}
        found |= {heading: values for heading, values in own.items() if (values != "").any()}
    return found


def _format(source: Source) -> str:
    kind = image_format(source.path) if source.kind == "image" else source.kind
    return f"{kind} {source.path.suffix.lower() if source.kind != 'dicom' else ''}"


def _clues(cohort: Cohort, sample: pd.DataFrame) -> list[np.ndarray]:
    signatures = np.stack([cohort.store.signature(item) for item in sample["item"]])
    height, width = sizes(signatures).T.astype(float)
    formats = pd.get_dummies(sample["item"].map(lambda item: _format(cohort.items[item].source)))
    outside = []
    for row in sample.index:
        image = cohort.layers([row])
        outside.append(resize(image * ~lung_field(fuzzy_lungs(image)), _THUMBNAIL).flatten())
    return [
        np.column_stack([height, width, height / width]),
        formats.to_numpy(float),
        tones(signatures),
        torch.stack(outside).numpy(),
    ]


def _auc(clue: np.ndarray, sample: pd.DataFrame, leaf: int = 2) -> Metric:
    from sklearn.ensemble import ExtraTreesClassifier
    from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict

    if (clue == clue[0]).all():
        return undefined("it is the same for all slices")
    classes = sorted(set(sample["label"]))
    labels, patients = (sample[column].to_numpy(str) for column in ("label", "patient"))
    splitter = StratifiedGroupKFold(_FOLDS, shuffle=True, random_state=0)
    splits, folds = list(splitter.split(clue, labels, patients)), np.zeros(len(sample), int)
    for fold, (_, test) in enumerate(splits):
        folds[test] = fold
    probabilities = cross_val_predict(
        ExtraTreesClassifier(
            _TREES, min_samples_leaf=leaf, class_weight="balanced", random_state=0
        ),
        clue,
        labels,
        cv=splits,
        method="predict_proba",
    )
    table = slice_table(sample.assign(fold=folds), probabilities, classes)
    return estimates(table, classes)["auc"].metric()
