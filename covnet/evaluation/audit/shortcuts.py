"""How well the label is predicted from what cannot show disease."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from covnet.columns import category, is_numeric, number, words_of
from covnet.data.cohort import Cohort
from covnet.data.patients.likeness import sizes, tones
from covnet.data.store.slices import CODE
from covnet.evaluation.classification import measure
from covnet.evaluation.intervals import Metric, undefined
from covnet.evaluation.predictions import Predictions
from covnet.evaluation.summary import HISTOGRAM
from covnet.imaging import resize
from covnet.imaging.reading import storage_format
from covnet.inference.table import slice_table
from covnet.segmentation import fuzzy_lungs, lung_field
from covnet.storage.cache import code_hash, digest

SHORTCUTS = ("image size", "file format", HISTOGRAM, "the slice with its lungs blanked")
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


class _Clue(NamedTuple):
    """What a forest sees of one shortcut: `features` for some `rows` of the cohort's table."""

    rows: pd.DataFrame
    features: np.ndarray
    min_leaf: int = 2


def shortcut_aucs(cohort: Cohort) -> dict[str, Metric]:
    """Return the AUC of a forest over each shortcut, cross-validated by patient on a sample."""

    def compute() -> dict[str, Metric]:
        patients = _sample(cohort).groupby("label")["patient"].nunique()
        if len(patients) < 2:
            return dict.fromkeys(SHORTCUTS, undefined("the data has one class"))
        if patients.min() < _FOLDS:
            return dict.fromkeys(SHORTCUTS, undefined(f"a class has fewer than {_FOLDS} patients"))
        return {name: _cross_validated_auc(clue) for name, clue in _clues(cohort).items()}

    return dict(cohort.store.cache.remembered(_key(cohort, "aucs"), compute))


def shortcut_predictions(cohort: Cohort) -> dict[str, list[dict[str, Any]]]:
    """Give each shortcut the model's own task: learn from its sets, and predict its test set.

    Only this makes a shortcut's AUC comparable with the model's. Within a hospital a shortcut can
    be perfect, and still be worse than chance at the hospital on which the model is tested.

    Returns:
        The rows of each shortcut's predictions table. Data without a training set has none.
    """

    def compute() -> dict[str, list[dict[str, Any]]]:
        tables = {}
        for name, clue in _clues(cohort).items():
            train = clue.rows["part"].isin(["train", "val"]).to_numpy()
            test = (clue.rows["part"] == "test").to_numpy()
            if test.any() and set(clue.rows["label"][train]) == set(cohort.classes):
                table = _predicted(clue, cohort.classes, train, test)
                tables[name] = [{str(k): v for k, v in r.items()} for r in table.to_dict("records")]
        return tables

    if not cohort.rows("train"):
        return {}
    key = _key(cohort, cohort.classes, cohort.table["part"].tolist())
    return dict(cohort.store.cache.remembered(key, compute))


def _key(cohort: Cohort, *further: object) -> str:
    """Return a cache key, so that all folds and variants on this data share the slow steps."""
    rows = cohort.table[["fingerprint", "path", "label", "patient"]]
    content = rows.to_numpy().tolist(), [dict(item.columns) for item in cohort.items]
    code = CODE, code_hash("evaluation", "columns.py")
    return digest(code, content, cohort.store.canvas, further)


def _sample(cohort: Cohort) -> pd.DataFrame:
    shuffled = cohort.table.groupby("label").sample(frac=1, random_state=0)
    return shuffled.groupby("label").head(_MAX_SLICES // shuffled["label"].nunique())


def _clues(cohort: Cohort) -> dict[str, _Clue]:
    sample, patients = _sample(cohort), cohort.table.drop_duplicates(["patient", "label"])
    images = zip(SHORTCUTS, _image_features(cohort, sample), strict=True)
    clues = {name: _Clue(sample, features) for name, features in images}
    for name, values in _confounders(cohort, patients).items():
        if is_numeric(values):
            features = values.map(number).astype(float).to_numpy()[:, None]
        else:
            features = pd.get_dummies(values.map(category)).to_numpy(float)
        # A leaf must hold many patients, or the forest would learn single ages by heart.
        min_leaf = max(len(patients) // 20, 2)
        clues[f"{name} alone"] = _Clue(patients, np.nan_to_num(features, nan=-1), min_leaf)
    return clues


def _confounders(cohort: Cohort, patients: pd.DataFrame) -> dict[str, pd.Series]:
    """Return each patient's site, scanner, age and sex, from the table or else from the headers."""
    columns, confounders = cohort.columns.loc[patients.index], dict[str, pd.Series]()
    sources = [cohort.items[item].source for item in patients["item"]]
    for name, (words, keyword) in _CONFOUNDERS.items():
        matches = {str(h): values for h, values in columns.items() if words & words_of(str(h))}
        if not matches and all(source.kind == "dicom" for source in sources):
            matches = {name: pd.Series([s.tag(keyword) or "" for s in sources], patients.index)}
        confounders |= {h: values for h, values in matches.items() if (values != "").any()}
    return confounders


def _image_features(cohort: Cohort, sample: pd.DataFrame) -> list[np.ndarray]:
    """Return the features of each of `SHORTCUTS`."""

    def blanked_thumbnails() -> list[list[int]]:
        images = (cohort.layers([row]) for row in sample.index)
        blanked = (resize(image * ~lung_field(fuzzy_lungs(image)), _THUMBNAIL) for image in images)
        return [(thumbnail * 255).round().int().flatten().tolist() for thumbnail in blanked]

    signatures = np.stack([cohort.store.signature(item) for item in sample["item"]])
    height, width = sizes(signatures).T.astype(float)
    formats = sample["item"].map(lambda item: storage_format(cohort.items[item].source))
    return [
        np.column_stack([height, width, height / width]),
        pd.get_dummies(formats).to_numpy(float),
        tones(signatures),
        np.array(cohort.store.cache.remembered(_key(cohort, "thumbnails"), blanked_thumbnails)),
    ]


def _predicted(
    clue: _Clue, classes: Sequence[str], train: np.ndarray, test: np.ndarray
) -> pd.DataFrame:
    """Fit a forest to some rows of a clue, and return the predictions table of others."""
    from sklearn.ensemble import ExtraTreesClassifier

    probabilities = pd.DataFrame(1 / len(classes), clue.rows.index[test], list(classes))
    if (clue.features != clue.features[0]).any():
        forest = ExtraTreesClassifier(
            _TREES, min_samples_leaf=clue.min_leaf, class_weight="balanced", random_state=0
        )
        forest.fit(clue.features[train], clue.rows["label"].to_numpy(str)[train])
        probabilities = pd.DataFrame(
            forest.predict_proba(clue.features[test]), columns=forest.classes_
        ).reindex(columns=list(classes), fill_value=0)
    return slice_table(clue.rows.loc[test, ["patient", "label"]], probabilities.to_numpy(), classes)


def _cross_validated_auc(clue: _Clue) -> Metric:
    from sklearn.model_selection import StratifiedGroupKFold

    if (clue.features == clue.features[0]).all():
        return undefined("it is the same for all slices")
    labels, patients = (clue.rows[column].to_numpy(str) for column in ("label", "patient"))
    classes, places = sorted(set(clue.rows["label"])), np.arange(len(labels))
    splitter = StratifiedGroupKFold(_FOLDS, shuffle=True, random_state=0)
    tables = [
        _predicted(clue, classes, train, np.isin(places, test))
        for train, test in splitter.split(places, labels, patients)
        if len(test)
    ]
    # The forests weigh the classes equally, so their scores share one scale and all pairs count.
    # Within folds, a rare class would leave too few pairs to flag even a perfect shortcut.
    return measure(Predictions(pd.concat(tables), classes), ["auc"])["auc"]
