import numpy as np
import pandas as pd
import pytest
from scipy import stats

from covnet import CovnetError
from covnet.evaluation.comparison import compare_tables
from tests.evaluation.simulation import BINARY, ablated, delong_p, fitted_rivals, rivals, simulated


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
    assert many["verdict"].tolist() == ["equal", "secondary"]


@pytest.mark.parametrize(
    ("repeats", "spread", "by_fold"), [(1, 0.0, True), (2, 0.1, False), (3, 0.3, True)]
)
def test_equal_models_rarely_differ_in_an_ablation(repeats, spread, by_fold):
    rng, verdicts = np.random.default_rng(repeats), []
    for _ in range(100):
        models = ablated(rng, 200, [0.9, 0.9], repeats, spread, by_fold=by_fold)
        verdicts += list(compare_tables(models, BINARY, ["auc"], same_folds=True)["verdict"])
    assert np.isin(verdicts, ["better", "worse"]).mean() <= 0.07


def test_folds_that_differ_widen_a_single_repeat():
    models = ablated(np.random.default_rng(0), 600, [0.9, 0.9], 1, 0.4, by_fold=True)
    paired, unpaired = (
        compare_tables(models, BINARY, ["auc"], same_folds=same).iloc[0] for same in (True, False)
    )
    assert paired.high - paired.low > 1.5 * (unpaired.high - unpaired.low)


def test_a_second_repeat_of_fitted_heads_keeps_the_power_of_the_first():
    rng, found = np.random.default_rng(0), []
    for _ in range(15):
        two = fitted_rivals(rng, 60, [0.25, 0.7], 2)
        one = {name: tables[:1] for name, tables in two.items()}
        rows = (
            compare_tables(models, BINARY, ["auc"], same_folds=True, only_folds_vary=is_told)
            for models, is_told in ((one, True), (two, True), (two, False))
        )
        found.append([row["verdict"][0] == "better" for row in rows])
    with_one, with_two, if_luck_may_be_shared = np.sum(found, 0)
    assert with_two >= 0.9 * with_one > if_luck_may_be_shared


def test_secondary_metrics_get_no_verdict_and_do_not_dilute_the_primary_one():
    models = rivals(np.random.default_rng(5), 80, [1, 1.3, 1.1], depth=1)
    alone = compare_tables(models, BINARY, ["auc"])
    together = compare_tables(models, BINARY, ["auc", "accuracy", "sensitivity"])
    pd.testing.assert_frame_equal(together.query("metric == 'auc'").reset_index(drop=True), alone)
    assert set(together.query("metric != 'auc'")["verdict"]) == {"secondary"}
    (baseline,), *others = models.values()
    smaller, larger = sorted(delong_p(baseline, table) for (table,) in others)
    assert sorted(alone["p"]) == pytest.approx([2 * smaller, max(2 * smaller, larger)])


def test_agreeing_on_few_patients_proves_nothing():
    table = simulated(np.random.default_rng(2), 12)

    def verdicts(part):
        models = {"a": [part], "b": [part]}
        return [compare_tables(models, BINARY, [m])["verdict"][0] for m in ("accuracy", "auc")]

    assert verdicts(table) == ["inconclusive"] * 2
    assert verdicts(table[table["patient"] < 4]) == ["not defined: too few patients"] * 2
    assert verdicts(table[table["label"] == "ill"])[1] == "not defined: no slice of clear"
    with pytest.raises(CovnetError, match="balanced_accuracy"):
        compare_tables({"a": [table], "b": [table]}, BINARY, ["acc"])


def test_patients_pair_up_in_any_order():
    models = rivals(np.random.default_rng(3), 60, [1, 1.3])
    shuffled = {
        k: [t.sample(frac=1, random_state=len(t) + n)] for n, (k, (t,)) in enumerate(models.items())
    }
    pd.testing.assert_frame_equal(compare_tables(shuffled, BINARY), compare_tables(models, BINARY))


@pytest.mark.parametrize("metric", ["auc", "balanced_accuracy", "sensitivity"])
def test_the_difference_is_covered_with_five_ill_patients(metric):
    rng, scale = np.random.default_rng(4), 2**0.5 if metric == "auc" else 1
    truth = stats.norm.cdf(1.6 * scale) - stats.norm.cdf(scale)
    trials = (rivals(rng, 105, [1, 1.6], depth=1, ratio=20) for _ in range(150))
    found = pd.concat([compare_tables(models, BINARY, [metric]) for models in trials])
    assert ((found["low"] <= truth) & (truth <= found["high"])).mean() >= 0.93
    assert "equal" not in set(found["verdict"])
