import numpy as np
import pandas as pd
import pytest

from covnet.inference.calibration import Calibration
from covnet.inference.decision import Decision, common_decision
from covnet.inference.loop import by_row
from covnet.inference.table import slice_table
from covnet.training.deciding import choose_cuts, choose_rule

CLASSES = ["normal", "covid"]


def table(risks, labels=None, calibration=Calibration()):
    """`risks` has each scan's probabilities of disease, on the network's own scale."""
    scans = np.repeat(np.arange(len(risks)), list(map(len, risks)))
    rows = pd.DataFrame({"scan": scans.astype(str)})
    if labels is not None:
        rows["label"] = np.array(CLASSES)[np.array(labels)[scans]]
    flat = np.concatenate(risks)
    return slice_table(rows, np.column_stack([1 - flat, flat]), CLASSES, calibration)


@pytest.mark.parametrize(("rule", "expected"), [("mean", 0.3), ("top_quarter", 0.7), ("max", 0.9)])
def test_a_scan_pools_its_slices(rule, expected):
    scans = Decision(rule).scan_table(table([[0.1, 0.9, 0.1, 0.5, 0.2, 0.2, 0.2, 0.2]]), CLASSES)
    assert scans["p_covid"].item() == pytest.approx(expected)


def test_a_rare_disease_is_called_far_below_a_risk_of_one_half():
    rare = Calibration.for_prevalence(np.array([90, 10]), np.array([50, 50]))
    rule = Decision(slices=rare, scans=rare).above(0.5)
    scans = rule.scan_table(table([[0.6], [0.4]], calibration=rare), CLASSES)
    assert scans["p_covid"].tolist() == pytest.approx([0.06 / 0.42, 0.04 / 0.58], abs=1e-5)
    assert scans["predicted"].tolist() == ["covid", "normal"]
    assert Decision.from_stored(rule.stored()) == rule


@pytest.mark.parametrize(("focal", "expected"), [(1, "mean"), (6, "top_quarter")])
def test_another_rule_must_gain_more_than_one_scan(focal, expected):
    ill = [[0.95, 0.01, 0.01, 0.01]] * focal + [[0.9] * 4] * (8 - focal)
    validation = table([*ill, *[[0.3] * 4] * 8], [1] * 8 + [0] * 8)
    assert choose_rule(validation, CLASSES).aggregation == expected


def test_cuts_reach_the_specificity_or_are_absent():
    validation = table([[n / 20] for n in range(20)], [0] * 20)
    assert choose_cuts(validation, CLASSES, 0.9) == (0.85,)
    assert choose_cuts(validation[:5], CLASSES, 0.9) is None


def test_folds_agree_on_their_usual_rule():
    rule = common_decision([Decision("max", 0.6), Decision("mean", 0.1), Decision("max", 0.8)])
    assert (rule.aggregation, rule.threshold) == ("max", 0.7)


def test_rows_that_two_ranks_scored_count_once():
    first, second = (np.array([4, 0]), np.array([0.4, 0.0])), (np.array([2]), np.array([0.2]))
    rows, values = by_row([[first], [second, first]])
    assert (rows.tolist(), values.tolist()) == ([0, 2, 4], [0.0, 0.2, 0.4])
