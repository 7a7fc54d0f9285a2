"""What holds for any cohort: imbalanced, of two to four classes, with sites and repeat visits."""

import re
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import covnet
from tests.cohorts import crossval, write_cohort
from tests.runs import metrics_of

NAMES = ["normal", "covid", "tumour", "fibrosis"]


def drawn(rng, classes):
    rows, sizes = [], [rng.integers(18, 30), *rng.integers(9, 14, len(classes) - 1)]
    for number, own in enumerate(np.repeat(classes, sizes)):
        for visit in range(rng.choice([1, 1, 2, 3])):
            moved = visit > 0 and rng.random() < 0.15
            about = {"patient": f"MRN{7000 + number}", "visit": f"visit{visit}"}
            about["site"] = "ABC"[(number + moved) % 3]
            for _ in range(rng.integers(1, 4)):
                label = str(own if rng.random() < 0.85 else rng.choice(classes))
                rows.append(about | {"label": label, "marker": classes.index(label) + rng.normal()})
    return rows


def stated_label(votes, classes, *, highest):
    """The manual's rule, for pairs of a label and a number of slices."""
    if highest:
        return max((label for label, _ in votes), key=classes.index)
    slices = Counter()
    for label, count in votes:
        slices[label] += count
    times = Counter(label for label, _ in votes)
    return max(times, key=lambda label: (times[label], slices[label], -classes.index(label)))


@pytest.mark.parametrize("seed", range(12))
def test_everyone_is_tested_once_labelled_by_the_rule_and_counted_alike(seed, tmp_path):
    names, by_site, ordered = NAMES[: 2 + seed % 3], seed % 2, seed >= 8
    rows = drawn(np.random.default_rng(seed), names)
    given = pd.DataFrame(rows)
    settings = {"group": "site"} if by_site else {"folds": 3}
    settings["order"] = names if ordered else None
    run = crossval(write_cohort(tmp_path / "scans", rows), tmp_path / "run", **settings)
    metrics = metrics_of(run)
    classes, rule = metrics["classes"], {"highest": ordered or len(names) == 2}
    visits = {
        key: (stated_label([(label, 1) for label in own["label"]], classes, **rule), len(own))
        for key, own in given.groupby(["patient", "visit"])
    }
    expected = {
        name: stated_label([v for (p, _), v in visits.items() if p == name], classes, **rule)
        for name in given["patient"].unique()
    }
    sizes = Counter(expected.values())

    slices, scans, patients = (
        pd.read_csv(run / f"{name}.csv") for name in ("predictions", "scans", "patients")
    )
    assert sorted(slices["path"]) == sorted(pd.read_csv(tmp_path / "scans/labels.csv")["path"])
    assert sorted(scans[["scan", "label"]].itertuples(False, None)) == sorted(
        ("/".join(key), label) for key, (label, _) in visits.items()
    )
    assert sorted(patients[["patient", "label"]].itertuples(False, None)) == sorted(
        expected.items()
    )
    for fold in range(3):
        split = pd.read_csv(run / f"fold-{fold}/split.csv")
        used = split[split["part"] != "held_out"]
        assert used.groupby("patient")["part"].nunique().max() == 1

    counts = {"slices": len(given), "scans": len(visits), "patients": len(expected)}
    assert metrics["counts"] == covnet.evaluate(run)["counts"] == counts
    assert metrics["patients_by_class"] == sizes
    accuracy = (patients["label"] == patients["predicted"]).mean()
    assert metrics["patient"]["accuracy"]["value"] == pytest.approx(accuracy)
    table = pd.read_csv(run / "paper/characteristics.csv", index_col=0, dtype=str)
    assert table.loc["Patients"].astype(int).to_dict() == {"all": len(expected), **sizes}
    flow = pd.read_csv(run / "paper/flow.csv", index_col=0).loc["Included"]
    assert (flow["slices"], flow["patients"]) == (len(given), len(expected))
    card = covnet.export(run, tmp_path / "export", skip_onnx=True) / "README.md"
    for path in (run / "report.html", run / "paper/methods.txt", card):
        assert f"On {len(expected)} test patients" in path.read_text(encoding="utf-8")
    page = (run / "report.html").read_text(encoding="utf-8").split("Confusion matrix")[1]
    for name in classes:
        assert f"| {name} | {sizes[name]} |" in card.read_text(encoding="utf-8")
        cells = re.search(f"<tr><th>{name}</th>(.*?)</tr>", page)[1]
        assert sum(map(int, re.findall(r"\d+", cells))) == sizes[name]
