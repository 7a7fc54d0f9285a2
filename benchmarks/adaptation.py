"""Adapt the flagship to sources that it was not trained on.

`patients` draws local patients from two thirds of a source, and scores its other third.
`random_labels` counts the reports that claim a gain where there can be none. `time` sets `adapt`
against `evaluate`. `texture` compares weights of the texture branch, on the two thirds alone.
Runs are kept in `runs/results/`, so a second call continues the first.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import get_args

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import recall_score, roc_auc_score

import covnet
from benchmarks import development
from benchmarks.commands import COVNET, timed
from benchmarks.fresh import scratch
from benchmarks.hospitals import FLAGSHIP, LEFT_OUT
from benchmarks.measure import markdown_table
from benchmarks.pictures import draw_adaptation
from benchmarks.results import run
from benchmarks.stored import keep
from covnet.adaptation.adjusting import adjust, fitted_corrections
from covnet.adaptation.answers import Answers
from covnet.adaptation.folds import before_and_after
from covnet.adaptation.targets import Target
from covnet.commands.other_data import OtherData
from covnet.config.merging import read_config, write_config
from covnet.config.recipes import find_config
from covnet.data.cohort import Cohort
from covnet.data.splits import Splitter
from covnet.evaluation.results import read_metrics
from covnet.inference.adaptations import Change
from covnet.inference.runtime import Runtime
from covnet.runs.variants import Plan
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import write_csv

SIZES, DRAWS, RANDOM_TRIALS, USUAL_SIZE = (5, 10, 15, 20), 20, 50, 10
ADAPT = "`covnet adapt`"
Method = Callable[[Answers, Answers], torch.Tensor]
"""Maps the local patients and the tested ones to the logits of the tested."""


def _new_head(local: Answers, tested: Answers) -> torch.Tensor:
    local, tested = (replace(part, logits=0 * part.logits) for part in (local, tested))
    return tested.corrected(fitted_corrections(local, "correction"))


METHODS: dict[str, Method] = {
    "the model as it is": lambda _, tested: tested.logits,
    "a new threshold": lambda local, tested: tested.corrected(
        fitted_corrections(local, "threshold")
    ),
    "a new head on the local patients": _new_head,
    ADAPT: lambda local, tested: tested.corrected(adjust(local, Target(), 0).corrections),
}


def one_source(name: str, sources: str | Path) -> dict[str, object]:
    """Return the overlay for one of the sets of a merged overlay."""
    sets = read_config(find_config(sources))["data"]["sets"]
    return {"data": {"name": "merged", "sets": {name: sets[name]}}}


def answers_of(folder: Path, overlay: dict[str, object]) -> tuple[Answers, Cohort]:
    """Pass a source through a model."""
    data = OtherData.read(model := covnet.load(folder), None, [overlay])
    return Answers.of(model, data.cohort, 64, data.runtime), data.cohort.with_parts(None)


def left_out() -> Iterator[tuple[str, Answers, Cohort, np.ndarray]]:
    """Yield each source's answers from the other two, and whether each slice is set aside."""
    for fold in RunFolder(run(LEFT_OUT.format(FLAGSHIP))).folds:
        name = read_metrics(fold.path)["group"]
        answers, cohort = answers_of(fold.path, one_source(name, "data/three_sources.yaml"))
        aside = development.is_set_aside(answers.rows["path"])
        yield name, answers, cohort, aside.groupby(answers.rows["patient"]).transform("any").values


def drawn(rows: pd.DataFrame, size: int, seed: int, most: float = 1) -> np.ndarray:
    """Say which rows are of some random patients: `size` of each class, or the share `most`."""
    labels = rows.groupby("patient")["label"].first().sample(frac=1, random_state=seed)
    by_label = labels.groupby(labels)
    chosen = by_label.cumcount() < (by_label.transform("size") * most // 1).clip(upper=size)
    return rows["patient"].map(chosen).to_numpy()


def scores(tested: Answers, logits: torch.Tensor) -> dict[str, float]:
    """Return the results by slice, as scikit-learn computes them."""
    table, (negative, positive) = tested.table(logits), tested.model.classes
    recalls = recall_score(
        table["label"], table["predicted"], labels=[negative, positive], average=None
    )
    return {
        "balanced accuracy": recalls.mean(),
        "AUC": roc_auc_score(table["label"] == positive, table[f"p_{positive}"]),
        "sensitivity": recalls[1],
        "specificity": recalls[0],
    }


def patients_tables() -> dict[str, str]:
    """Return the mean over the sources for each number of patients, and each source with ten."""
    records = []
    for name, answers, _, is_aside in left_out():
        pool, tested = answers.select(~is_aside), answers.select(is_aside)
        for size in SIZES:
            for draw in range(DRAWS):
                local = pool.select(drawn(pool.rows, size, draw))
                records += [
                    {"source": name, "size": size, "method": title}
                    | scores(tested, method(local, tested))
                    for title, method in METHODS.items()
                ]
    results = pd.DataFrame(records)
    means = results.drop(columns="source").groupby(["method", "size"]).mean()
    rows = [
        [metric, title, *(f"{means[metric][title, size]:.3f}" for size in SIZES)]
        for metric in ("balanced accuracy", "AUC")
        for title in METHODS
    ]
    usual = results[results["size"] == USUAL_SIZE].drop(columns="size")
    by_source = usual.groupby(["source", "method"], sort=False).mean()
    cells = [
        [f"`{name}`", title, *map("{:.3f}".format, values)]
        for (name, title), values in by_source.iterrows()
    ]
    return {
        "adaptation": markdown_table(["by slice", "patients of each class", *SIZES], rows),
        "adaptation_sources": markdown_table(["source", "method", *by_source.columns], cells),
    }


def random_labels_table() -> dict[str, str]:
    """Return how often a report claims a gain if the local patients' labels are shuffled."""
    rows = []
    for name, answers, cohort, is_aside in left_out():
        verdicts, changes, pool = [], [], answers.select(~is_aside)
        for trial in range(RANDOM_TRIALS):
            local = pool.select(drawn(pool.rows, USUAL_SIZE, trial))
            labels = local.rows.groupby("patient")["label"].first()
            labels[:] = np.random.default_rng(trial).permutation(labels)
            table = cohort.table.loc[local.rows.index].reset_index(drop=True)
            table["label"] = table["patient"].map(labels)
            local = replace(local, rows=table[local.rows.columns])
            relabelled = replace(cohort, _table=table)
            try:
                _, after = before_and_after(
                    local, relabelled, Target(), Splitter(), Runtime.choose(), audit=False
                )
            except covnet.CovnetError:  # The labels look swapped.
                changes.append("refused")
                continue
            verdicts.append(after.about["gain"][0]["verdict"])
            changes.append(adjust(local, Target(), 0).change)
        counts = (changes.count(change) for change in ("refused", *get_args(Change)))
        rows.append([f"`{name}`", RANDOM_TRIALS, verdicts.count("better"), *counts])
    header = ["source", "trials", "a gain is claimed", "refused"]
    header += ["unchanged", "new threshold", "corrected"]
    return {"adaptation_random": markdown_table(header, rows)}


def time_table() -> dict[str, str]:
    """Return the time of both commands from the shell, with an empty and a full cache."""
    os.environ.update(OMP_NUM_THREADS="1", COVNET_WORKERS="0")
    folds = RunFolder(run(LEFT_OUT.format(FLAGSHIP))).folds
    models, rows = {read_metrics(fold.path)["group"]: fold.path for fold in folds}, []
    for name in ("covid_ct", "sars_cov_2"):
        root = one_source(name, development.FOLDER / "three_sources.yaml")["data"]["sets"][name]
        table = pd.read_csv(root["table"], dtype=str)
        times = {}
        for command in ("evaluate", "adapt"):
            with scratch() as folder:
                write_csv(folder / "local.csv", local := table[drawn(table, USUAL_SIZE, 0)])
                words = [*COVNET, command, models[name], "--config=data/folder.yaml"]
                words += [f"--data.root={root['root']}", f"--data.labels={folder}/local.csv"]
                words += ["--data.patient_folders=false"]
                cold, *warm = (timed([*words, f"--out={folder}/{n}"]) for n in range(4))
                times[command] = {"empty": cold, "full": median(warm)}
        for cache, adapting in times["adapt"].items():
            evaluating = times["evaluate"][cache]
            cells = f"{evaluating:.1f}", f"{adapting:.1f}", f"{adapting / evaluating:.2f}"
            rows.append([f"`{name}`", len(local), cache, *cells])
    header = ["source", "slices", "cache", "`evaluate`, s", "`adapt`, s", "ratio"]
    return {"adaptation_time": markdown_table(header, rows)}


def texture_table() -> dict[str, str]:
    """Return the AUC of each weight of texture at other sources, before and after adapting."""
    sources = development.FOLDER / "three_sources.yaml"
    ablate = f"ablate {FLAGSHIP} --variants=benchmarks/variants/texture_weight.yaml --config"
    tests = {"each source left out": (f"{ablate} {sources} --data.group=source", None)}
    for home, away in (("covid_ct", "sars_cov_2"), ("sars_cov_2", "covid_ct")):
        write_config(overlay := development.FOLDER / f"{home}.yaml", one_source(home, sources))
        tests[f"`{home}` → `{away}`"] = f"{ablate} {overlay} --data.folds=3", away
    rows = []
    for title, (command, away) in tests.items():
        folder, cells = RunFolder(run(command)), []
        for (variant,) in (runs := Plan.read(folder).runs_in(folder)).values():
            models = {read_metrics(fold.path)["group"]: fold for fold in variant.folds}
            areas = [
                _with_and_without_adapting(answers_of(model.path, one_source(name, sources))[0])
                for name, model in ({away: variant} if away else models).items()
            ]
            cells.append(np.mean(areas, 0))
        for when, values in zip(("before", "after"), np.transpose(cells), strict=True):
            rows.append([title, when, *map("{:.3f}".format, values)])
    return {"adaptation_texture": markdown_table(["AUC by slice", "adapting", *runs], rows)}


def _with_and_without_adapting(answers: Answers) -> np.ndarray:
    areas = []
    for draw in range(DRAWS):
        is_local = drawn(answers.rows, USUAL_SIZE, draw, most=0.5)
        local, tested = answers.select(is_local), answers.select(~is_local)
        both = tested.logits, METHODS[ADAPT](local, tested)
        areas.append([scores(tested, logits)["AUC"] for logits in both])
    return np.mean(areas, 0)


def main() -> None:
    """Measure and store the tables."""
    tables = {"patients": patients_tables, "random_labels": random_labels_table}
    tables |= {"time": time_table, "texture": texture_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    chosen = parser.parse_args().tables
    development.main()
    for name in chosen:
        for key, table in tables[name]().items():
            keep(key, table)
    draw_adaptation()


if __name__ == "__main__":
    main()
