import pytest

from covnet import CovnetError
from covnet.data.tables.classes import match_classes, order_classes


@pytest.mark.parametrize(
    ("negative", "positive"),
    [("non-COVID", "COVID"), ("normal", "flu"), ("0", "1"), ("no_tumour", "tumour")],
)
def test_names_settle_the_positive_class(negative, positive):
    assert order_classes([positive, negative], None) == [negative, positive]


def test_names_that_do_not_settle_it():
    with pytest.raises(CovnetError, match=r"--data\.positive"):
        order_classes(["mild", "severe"], None)
    assert order_classes(["mild", "severe"], "MILD") == ["severe", "mild"]


def test_classes_are_matched_by_name():
    assert match_classes(["NonCOVID"], ["non-covid", "covid"]) == {"NonCOVID": "non-covid"}
    with pytest.raises(CovnetError, match="no class named flu"):
        match_classes(["flu"], ["non-covid", "covid"])


@pytest.mark.parametrize("labels", [["normal", "covid"], ["COVID-19", "Healthy"]])
def test_the_hint_for_an_unknown_class_guesses_no_mapping(labels):
    with pytest.raises(CovnetError, match=f"{{{labels[0]}: CLASS}}"):
        match_classes(labels, ["non-covid", "covid"])
