import io

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC, LinearSVC

from covnet.models import HeadSpec
from covnet.models.fitted import FeatureFile, logistic
from covnet.models.selection import EntropySelection
from tests.runs import FITTED_HEADS


def fitted(kind, classes, **settings):
    """A head that has been fitted, stored and loaded; its estimator; training and new data."""
    x, y = make_classification(
        600, 12, n_informative=6, n_classes=classes, flip_y=0.1, random_state=0
    )
    x = (x / x.std(0) / 12**0.5).astype(np.float32)
    features = FeatureFile(io.BytesIO(), 12)
    for batch in torch.from_numpy(x[:300]).split(128):
        features.append(batch)
    head, loaded = (FITTED_HEADS[kind](12, classes, HeadSpec(kind, **settings)) for _ in range(2))
    estimator = head.fit(features, y[:300], np.ones(classes), seed=0)
    loaded.load_state_dict(head.state_dict())
    return loaded, estimator, (x[:300], y[:300]), (x[300:], y[300:])


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in FITTED_HEADS if kind != "attention"),
        ("knn", {"neighbours": 4}),
        ("svm", {"gamma": 0.25}),
    ],
)
def test_a_stored_head_decides_as_scikit_learn_does(kind, settings, classes):
    head, estimator, training, (x, y) = fitted(kind, classes, **settings)
    if kind == "svm":
        gamma = settings["gamma"] / (12 * training[0].var()) if settings else "scale"
        estimator = SVC(gamma=gamma, break_ties=True).fit(*training)
    elif kind == "knn":
        estimator = KNeighborsClassifier(settings.get("neighbours", 1)).fit(*training)
    elif kind == "logistic":  # with two classes, both rows of weights are penalised
        cost = (2 if classes == 2 else 1) / (2 * head.penalty.item() * 300)
        estimator = LogisticRegression(C=cost, tol=1e-9).fit(*training)
        expected = estimator.predict_proba(x)
        np.testing.assert_allclose(head(torch.from_numpy(x)).softmax(1), expected, atol=2e-3)
    before = head(torch.from_numpy(x))
    head.fit_temperature(before, torch.from_numpy(y), torch.ones(classes))
    with torch.autocast("cpu", torch.bfloat16):
        after = head(torch.from_numpy(x))
    np.testing.assert_array_equal(after.argmax(1), estimator.predict(x))
    assert log_loss(y, after.double().softmax(1)) <= log_loss(y, before.double().softmax(1)) + 1e-3


def test_the_batchwise_svm_comes_close_to_an_exact_one():
    head, _, training, (x, _) = fitted("linear_svm", 2)
    exact = LinearSVC(loss="hinge", max_iter=10**5, random_state=0).fit(*training).predict(x)
    assert (head(torch.from_numpy(x)).argmax(1).numpy() == exact).mean() > 0.95


def test_selection_keeps_the_highest_entropies():
    rng = np.random.default_rng(0)
    x = (rng.random((200, 30)) ** rng.uniform(1, 20, 30) * rng.uniform(0.1, 100, 30)).astype(
        np.float32
    )
    x[:, 3] = 7
    entropy = [stats.entropy(np.histogram(column, 256)[0]) for column in x.T]
    selection = EntropySelection(30, 10)
    selection.fit(lambda: torch.from_numpy(x).split(64))
    np.testing.assert_array_equal(
        selection(torch.from_numpy(x)), x[:, np.sort(np.argsort(entropy)[-10:])]
    )


def test_logistic_regression_in_batches_equals_that_in_memory(monkeypatch):
    whole = fitted("logistic", 3, l2=1e-3)[0]
    monkeypatch.setattr(logistic, "_MAX_BATCH_VALUES", 500)
    torch.testing.assert_close(
        fitted("logistic", 3, l2=1e-3)[0].state_dict(), whole.state_dict(), atol=1e-2, rtol=0
    )


def test_the_penalty_is_chosen_on_other_patients():
    """Features that only tell who is who look useful in folds of slices, but not of patients."""
    rng, patients, chosen = np.random.default_rng(0), np.arange(300) // 10, {}
    x = torch.tensor(rng.normal(size=(30, 40))[patients] + 0.1 * rng.normal(size=(300, 40))) / 6
    for name, groups in (("patients", patients), ("slices", None)):
        features = FeatureFile(io.BytesIO(), 40, groups)
        features.append(x)
        head = FITTED_HEADS["logistic"](1, 2, HeadSpec("logistic", tolerance=1))
        head.fit(features, patients % 2, np.ones(2), seed=0)
        chosen[name] = head.penalty.item()
    assert chosen["patients"] == pytest.approx(logistic._PENALTIES.max())
    assert chosen["slices"] < chosen["patients"] / 10


def test_a_branch_of_noise_does_not_spoil_a_good_one():
    y = np.arange(1120) % 2

    def area(seed, columns, blocks):
        rng = np.random.default_rng(seed)
        good = (rng.normal(size=(1120, 40)) + 0.25 * y[:, None]) / 40**0.5
        x = torch.tensor(np.hstack([good, 3 * rng.normal(size=(1120, 60)) / 60**0.5])).float()
        features = FeatureFile(io.BytesIO(), columns, blocks=blocks)
        features.append(x[:120, :columns])
        head = FITTED_HEADS["logistic"](columns, 2, HeadSpec("logistic"))
        head.fit(features, y[:120], np.ones(2), seed=0)
        return roc_auc_score(y[120:], head(x[120:, :columns]).diff()[:, 0])

    alone, fused, plain = (
        np.mean([area(seed, *model) for seed in range(5)])
        for model in ((40, []), (100, [40, 60]), (100, []))
    )
    assert fused > alone - 0.02
    assert plain < alone - 0.1
