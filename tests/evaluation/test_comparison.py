import numpy as np
import pytest
from scipy import stats

from covnet import CovnetError
from covnet.evaluation.comparison import compare_tables
from tests.evaluation.simulation import BINARY, rivals, simulated


def calls_different(models):
    return compare_tables(models, BINARY)["verdict"].isin(["better", "worse"]).any()


@pytest.mark.parametrize(
    ("patients", "models", "seeds"), [(20, 2, 1), (100, 2, 1), (40, 4, 1), (100, 2, 3)]
)
def test_equally_good_models_are_rarely_called_different(patients, models, seeds):
    rng, spread = np.random.default_rng([patients, models, seeds]), 0.2 * (seeds > 1)
    trials = (rivals(rng, patients, [1] * models, seeds, spread) for _ in range(200))
    assert np.mean([calls_different(trial) for trial in trials]) <= 0.07


def test_each_verdict():
    rng = np.random.default_rng(0)
    found = compare_tables(rivals(rng, 100, [1, 2, 0.3, 1]), BINARY, ["auc"], margin=0.01)
    assert found["verdict"].tolist() == ["better", "worse", "inconclusive"]
    many = compare_tables(rivals(rng, 3000, [1, 1]), BINARY)
    assert many["verdict"].tolist() == ["equal", "equal"]


def test_with_a_slice_per_patient_it_is_the_paired_t_interval():
    rng = np.random.default_rng(1)
    models = {k: [t.drop_duplicates("patient")] for k, (t,) in rivals(rng, 80, [1, 1.5]).items()}
    base, own = ((t["label"] == t["predicted"]).astype(float) for (t,) in models.values())
    (row,) = compare_tables(models, BINARY, ["accuracy"]).to_dict("records")
    assert (row["low"], row["high"]) == pytest.approx(
        stats.ttest_rel(own, base).confidence_interval()
    )


def test_agreeing_on_few_patients_proves_nothing():
    table = simulated(np.random.default_rng(2), 12)

    def verdicts(part):
        return compare_tables({"a": [part], "b": [part]}, BINARY)["verdict"].tolist()

    assert verdicts(table) == ["inconclusive"] * 2
    assert verdicts(table[table["patient"] < 4]) == ["not defined: too few patients"] * 2
    assert verdicts(table[table["label"] == "ill"])[1] == "not defined: no slice of clear"
    with pytest.raises(CovnetError, match="balanced_accuracy"):
        compare_tables({"a": [table], "b": [table]}, BINARY, ["acc"])
