"""Each statistical method against another implementation, or against a published example.

The numbers from R and statsmodels were computed on the seeded tables of these tests.
"""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.polynomial import Polynomial
from scipy import stats

from covnet.evaluation.comparison import compare_tables, holm
from covnet.evaluation.intervals import Estimate, effective_size, t_limits, weighted_sum
from covnet.evaluation.metrics import METRICS
from covnet.evaluation.predictions import Predictions
from covnet.evaluation.proportions import clopper_pearson, tango
from covnet.evaluation.ranking import newcombe
from covnet.evaluation.training_spread import with_folds, with_repeats
from tests.evaluation.simulation import BINARY, delong_width, rivals, scored, simulated


def test_delongs_variance_and_paired_test_equal_those_of_proc():
    models = rivals(np.random.default_rng(0), 60, [0.5, 0.8], depth=1)
    auc = Predictions(models["model 0"][0], BINARY).auc(1)
    assert (auc.value, np.square(auc.influence).sum()) == pytest.approx((0.8766667, 0.002251086))
    assert compare_tables(models, BINARY)["p"][0] == pytest.approx(0.6151036)


def test_obuchowskis_variance_equals_the_one_from_all_pairs():
    table = simulated(np.random.default_rng(0), 40)
    variance = np.square(Predictions(table, BINARY).auc(1).influence).sum()
    assert 2 * stats.norm.ppf(0.975) * np.sqrt(variance) == pytest.approx(delong_width(table))


@pytest.mark.parametrize(("area", "m", "n"), [(0.8, 10, 30), (0.5, 5, 5), (0.97, 50, 50)])
def test_newcombes_limits_are_the_roots_of_his_quartic(area, m, n):
    theta, rest = Polynomial([0, 1]), (m + n) / 2 - 1
    denominator = (2 - theta) * (1 + theta)
    shape = denominator + rest * (1 - theta) * (1 + theta) + rest * theta * (2 - theta)
    variance = stats.norm.ppf(0.975) ** 2 * theta * (1 - theta) * shape / (m * n)
    roots = ((theta - area) ** 2 * denominator - variance).roots().real
    assert newcombe(area, m, n, 0.05) == pytest.approx(tuple(roots[(roots > 0) & (roots < 1)]))


def test_tangos_interval_equals_the_example_of_contingencytables():
    """`Tango_asymptotic_score_CI_paired_2x2(cavo_2012)`: of 161 pairs, 6 and 16 are discordant."""
    assert tango(6 / 161, 16 / 161, 161, 0.05) == pytest.approx((-0.1240, -0.0054), abs=5e-5)
    rows = simulated(np.random.default_rng(0), 161, depth=1)[["patient", "label"]]
    sign, place = np.where(rows["label"] == "ill", 1, -1), np.arange(161)
    errors = {"first": place < 6, "second": (place >= 6) & (place < 22)}
    models = {name: [scored(rows, np.where(wrong, -sign, sign))] for name, wrong in errors.items()}
    row = compare_tables(models, BINARY, ["accuracy"]).iloc[0]
    assert (row.low, row.high) == pytest.approx((-0.1240, -0.0054), abs=5e-5)
    assert row.p == pytest.approx(stats.chi2.sf((16 - 6) ** 2 / 22, 1))  # McNemar's test


def test_the_predictive_values_have_scipys_wilson_interval():
    table = simulated(np.random.default_rng(0), 60, depth=1)
    for name, answer in (("ppv", "ill"), ("npv", "clear")):
        labels = table["label"][table["predicted"] == answer]
        expected = stats.binomtest(sum(labels == answer), len(labels)).proportion_ci(
            method="wilson"
        )
        estimate = METRICS[name].estimate(Predictions(table, BINARY))
        assert estimate.limits(0.05) == pytest.approx(tuple(expected))


def normal_estimate(value, error):
    return Estimate(value, partial(t_limits, value, error, np.inf), np.array([error]))


def test_cochran_and_coxs_limits_are_scipys_where_one_t_distribution_is_exact():
    first, second = np.random.default_rng(0).normal(size=(2, 4)) * [[1], [3]]
    paired = with_repeats(normal_estimate(first.mean(), 0), [first])
    assert paired(0.05) == pytest.approx(tuple(stats.ttest_1samp(first, 0).confidence_interval()))
    # For samples of one size, the method gives Welch's statistic n - 1 degrees of freedom.
    p = 2 * stats.t.sf(abs(stats.ttest_ind(first, second, equal_var=False).statistic), 3)
    unpaired = with_repeats(normal_estimate(first.mean() - second.mean(), 0), [first, second])
    assert np.abs(unpaired(p)).min() == pytest.approx(0, abs=1e-6)
    # Two equal variances of 1 give the plain mean of the critical values 1.960 and 12.706.
    both = with_repeats(normal_estimate(0, 1), [np.array([-1.0, 1.0])])
    assert both(0.05)[1] == pytest.approx(7.333 * 2**0.5, abs=1e-3)


def test_folds_get_scipys_t_interval_only_if_they_vary_more_than_patients_explain():
    by_fold = pd.DataFrame({"difference": [0.02, 0.09, 0.04, -0.01, 0.06], "share": 0.2})
    test, error = stats.ttest_1samp(by_fold["difference"], 0), stats.sem(by_fold["difference"])
    varied, explained = (normal_estimate(0.04, factor * error) for factor in (0.99, 1.01))
    assert with_folds(varied, [by_fold])(0.05) == pytest.approx(tuple(test.confidence_interval()))
    assert with_folds(explained, [by_fold])(0.05) == explained.limits(0.05)
    twice = stats.t.interval(0.95, 8, 0.04, error)
    assert with_folds(varied, [by_fold, by_fold])(0.05) == pytest.approx(twice)


def test_korn_and_graubards_interval_equals_that_of_svyciprop():
    predictions = Predictions(simulated(np.random.default_rng(0), 40), BINARY)
    is_right = (predictions.truth & predictions.called).any(1)
    counts = predictions.proportion(is_right, np.ones_like(is_right))
    share, influence = counts.estimate().value, counts.estimate().influence
    size = effective_size(influence, counts.rows, share * (1 - share), degrees=39)
    assert clopper_pearson(share, size, 0.05) == pytest.approx((0.7691427, 0.909491))


def test_mover_gives_newcombes_interval_for_two_independent_proportions():
    """Newcombe's (1998) example of 56 / 70 against 48 / 80, which squares and adds Wilson's."""

    def wilson(hits, size, influence):
        limits = stats.binomtest(hits, size).proportion_ci(method="wilson")
        return Estimate(hits / size, lambda _: limits, np.array(influence))

    difference = weighted_sum([wilson(56, 70, [1.0, 0]), wilson(48, 80, [0, 1.0])], [1, -1])
    assert difference.limits(0.05) == pytest.approx((0.0524, 0.3339), abs=5e-5)


def test_the_calibration_slope_and_intercept_equal_those_of_statsmodels():
    """`GEE(..., family=Binomial()).fit(cov_type="bias_reduced")`, with patients as groups."""
    predictions = Predictions(simulated(np.random.default_rng(0), 40), BINARY)
    expected = {"slope": (2.378556, 0.284692), "intercept": (-0.190825, 0.334333)}
    for name, value_and_error in expected.items():
        estimate = METRICS[f"calibration_{name}"].estimate(predictions)
        error = np.linalg.norm(estimate.influence)
        assert (estimate.value, error) == pytest.approx(value_and_error, abs=1e-4)


def test_holms_correction_equals_that_of_p_adjust():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
