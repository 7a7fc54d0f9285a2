import numpy as np
import pandas as pd
import pytest

from covnet import CovnetError
from covnet.data.batches import OrderedBatches, TrainingBatches
from covnet.data.splits import PublishedSplit, check_parts, fold_by_patient, split_by_slice
from covnet.process import ranks


def manifest(patients, seed=0, classes=2):
    sizes = np.random.default_rng(seed).integers(1, 30, patients)
    patient = np.repeat(np.arange(patients), sizes)
    return pd.DataFrame({"patient": patient, "label": patient % classes, "path": "x"}).astype(str)


@pytest.mark.parametrize("seed", range(4))
def test_folds_test_every_patient_once_and_split_none(seed):
    table = manifest(60, seed, classes=2 + seed % 2)
    folds = [fold_by_patient(table, fold, 5, seed) for fold in range(5)]
    assert (sum(parts == "test" for parts in folds) == 1).all()
    for parts in folds:
        assert parts.groupby(table["patient"]).nunique().max() == 1
        assert pd.crosstab(parts, table["label"]).to_numpy().min() > 0
        people = table.groupby(parts)["patient"].nunique()
        assert people["val"] / (people["val"] + people["train"]) == pytest.approx(0.15, abs=0.04)


def test_the_published_split_has_the_papers_sizes():
    table = pd.DataFrame({"label": ["covid"] * 1252 + ["non-covid"] * 1230})
    parts = split_by_slice(table, PublishedSplit(200, 0.1, balanced=True), None, 5, 0)
    assert parts.value_counts().to_dict() == {"train": 2054, "val": 228, "test": 200}
    assert table[parts == "test"]["label"].value_counts().tolist() == [100, 100]


def test_too_little_data_is_refused():
    with pytest.raises(CovnetError, match="Too few patients"):
        fold_by_patient(manifest(8), 0, 5, 0)
    with pytest.raises(CovnetError, match=r"--data\.published\.test"):
        split_by_slice(manifest(8), PublishedSplit(200), None, 5, 0)


def test_a_shared_patient_is_refused():
    table = manifest(30)
    table["part"] = split_by_slice(table, PublishedSplit(), None, 5, 0)
    with pytest.raises(CovnetError, match="more than one set"):
        check_parts(table, by_patient=True)


@pytest.mark.parametrize("world", [2, 3])
def test_a_global_batch_is_the_same_on_any_number_of_ranks(world, monkeypatch):
    rows = list(range(100, 123))

    def epoch(number):
        batches = TrainingBatches(None, rows, 7, seed=1)
        return [batches.rows_of(3 * number + step) for step in range(len(batches))]

    alone = epoch(2)
    assert alone != epoch(3)
    monkeypatch.setattr(ranks, "world", lambda: world)
    shuffled, ordered = [], []
    for rank in range(world):
        monkeypatch.setattr(ranks, "rank", lambda rank=rank: rank)
        shuffled.append(epoch(2))
        ordered += OrderedBatches(None, rows, 5).batches
    for whole, *shares in zip(alone, *shuffled, strict=True):
        assert sorted(row for share in shares for row in share) == sorted(whole)
    assert sorted(row for batch in ordered for row in batch) == rows
