"""Test recipes at hospitals that they were not trained on.

Runs are kept in `runs/results/`, so a second call continues the first.
"""

import argparse
import json
import re

import numpy as np
import pandas as pd

from benchmarks import development
from benchmarks.measure import markdown_table
from benchmarks.results import run
from benchmarks.stored import keep
from covnet.evaluation.classification import classification_metrics
from covnet.evaluation.intervals import Metric
from covnet.evaluation.summary import levels, metric_title

FLAGSHIP = "--config flagship.yaml"
RECIPES = {
    "flagship": FLAGSHIP,
    "its texture alone": f"{FLAGSHIP} --model.backbone=null --model.branches.lesion_map=null",
    "`one_hospital.yaml`": "--config one_hospital.yaml",
    "VGG16 + HOG": "--config vgg16_hog_svm.yaml",
    "flagship, lungs blanked": f"{FLAGSHIP} --model.blank_lungs=true",
}
SARS, COVID_CT = "crossval {}", "train {} --config data/covid_ct.yaml"
LEFT_OUT = "crossval {} --config data/three_sources.yaml --data.group=source"
# Each row's command and metric.
TESTS = {
    "COVID-CT → SARS-CoV-2": (f"{COVID_CT} ; evaluate RUN --config data/sars_cov_2.yaml", "auc"),
    "SARS-CoV-2 → COVID-CT": (f"{SARS} ; evaluate RUN --config data/covid_ct.yaml", "auc"),
    "Each source left out": (LEFT_OUT, "auc"),
    "The same, balanced accuracy": (LEFT_OUT, "balanced_accuracy"),
    "Within SARS-CoV-2": (SARS, "auc"),
    "Within COVID-CT": (COVID_CT, "auc"),
}
ABLATIONS = {
    "flagship": "",
    "without texture": " --model.branches.texture=null",
    "without the lesion map": " --model.branches.lesion_map=null",
    "the lesion map alone": " --model.backbone=null --model.branches.texture=null"
    " --model.branches.lesion_map.weight=1",
    "a weak penalty": " --model.head.l2=1e-4",
}
DEVELOPMENT = {
    "each source left out": "three_sources.yaml --data.group=source",
    "CC-CCII, COVID-19 or other pneumonia": "pneumonia.yaml",
}


def mean_of(metrics: list[Metric]) -> str:
    """Return the mean of independent results, with an interval made of theirs."""
    value, low, high = (np.array([m[k] for m in metrics], float) for k in ("value", "low", "high"))
    below, above = (np.linalg.norm(value - end) / len(value) for end in (low, high))
    return f"{value.mean():.3f} ({value.mean() - below:.2f}–{value.mean() + above:.2f})"


def scored(command: str, metric: str, *, set_aside: bool = False) -> dict[str, Metric]:
    """Return a command's result by slice, for each source that it leaves out."""
    folder = run(command)
    classes = json.loads((folder / "metrics.json").read_text(encoding="utf-8"))["classes"]
    table = pd.read_csv(folder / "predictions.csv", dtype={"patient": str})
    if set_aside:
        table = table[development.is_set_aside(table["path"])]
    groups = table.groupby("source") if "--data.group=source" in command else [("all", table)]
    return {str(name): classification_metrics(own, classes)[metric] for name, own in groups}


def by_recipe(recipes: dict[str, str], *, set_aside: bool) -> str:
    """Return a table with a row for each test, and for each left-out source."""
    rows = []
    for title, (command, metric) in TESTS.items():
        cells = [scored(command.format(r), metric, set_aside=set_aside) for r in recipes.values()]
        rows.append([title, *(mean_of(list(cell.values())) for cell in cells)])
        if len(cells[0]) > 1:
            rows += [[f"… `{name}`", *(mean_of([c[name]]) for c in cells)] for name in cells[0]]
    return markdown_table(["AUC by slice", *recipes], rows)


def as_reported() -> str:
    """Return the flagship's results at each left-out source, as its report has them."""
    folder, rows = run(LEFT_OUT.format(FLAGSHIP)), []
    names = ("auc", "balanced_accuracy", "sensitivity", "specificity")
    for fold in sorted(folder.glob("fold-*")):
        metrics = json.loads((fold / "metrics.json").read_text(encoding="utf-8"))
        level = levels(metrics)[0]
        rows.append([f"`{pd.read_csv(fold / 'predictions.csv')['source'][0]}`, by {level}"])
        rows[-1] += [metrics[level][name] for name in names]
    cells = [[title, *(mean_of([one]) for one in own)] for title, *own in rows]
    cells.append(["The mean", *map(mean_of, list(zip(*rows, strict=True))[1:])])
    return markdown_table(["left out", *map(metric_title, names)], cells)


def ablation() -> str:
    """Return the table of the flagship's variants, on the development patients."""
    rows = []
    for name, changes in ABLATIONS.items():
        start = f"crossval {FLAGSHIP}{changes} --config {development.FOLDER}/"
        cells = (scored(start + data, "auc") for data in DEVELOPMENT.values())
        rows.append([name, *(mean_of(list(cell.values())) for cell in cells)])
    return markdown_table(["AUC by slice", *DEVELOPMENT], rows)


def main() -> None:
    """Measure and store the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the recipes whose settings match this pattern")
    parser.add_argument("--ablation", action="store_true", help="measure that table instead")
    arguments = parser.parse_args()
    development.main()
    if arguments.ablation:
        keep("hospitals_ablation", ablation())
        return
    recipes = {name: own for name, own in RECIPES.items() if re.search(arguments.only, own)}
    keep("hospitals", by_recipe(recipes, set_aside=False))
    keep("hospitals_set_aside", by_recipe(recipes, set_aside=True))
    keep("hospitals_reported", as_reported())


if __name__ == "__main__":
    main()
