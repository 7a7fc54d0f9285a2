"""The pages of a run and of an audit. Only `cases.html` holds anything of a patient."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from covnet.evaluation import summary
from covnet.evaluation.audit import Finding
from covnet.evaluation.flow import flow_table
from covnet.evaluation.metrics import confusions
from covnet.evaluation.model_use import ModelUse, feature_weights
from covnet.evaluation.report import features
from covnet.evaluation.report.appendix import Appendix, Mistake
from covnet.evaluation.report.curves import charts, learning_chart
from covnet.evaluation.report.methods import methods
from covnet.evaluation.report.paper import write_paper
from covnet.evaluation.report.plots import as_svg
from covnet.storage.atomic import write_text


def write_report(
    folder: Path,
    metrics: dict[str, Any],
    patients: pd.DataFrame | None,
    appendix: Appendix,
    uses: Sequence[ModelUse],
) -> None:
    """Write `report.html` and, for a classifier, `paper/`.

    Args:
        folder: Where to.
        metrics: What `public` has let through.
        patients: A classifier's predictions by patient, for the curves.
        appendix: What else the report shows.
        uses: What each fold's network uses.
    """
    classes, level = metrics.get("classes", []), summary.levels(metrics)[0]
    curves, confusion = {}, None
    if patients is not None and not metrics.get("withheld"):
        curves = charts(patients, classes)
        counts = confusions(patients, classes).sum(0).astype(int).tolist()
        confusion = [["", *(f"called {name}" for name in classes)]]
        confusion += [[name, *row] for name, row in zip(classes, counts, strict=True)]
    if appendix.histories:
        curves["learning"] = learning_chart(appendix.histories)
    plots = {key: as_svg(key, chart) for key, chart in curves.items()}
    weights, people = feature_weights(uses, classes), summary.people(metrics)
    if classes:
        write_paper(folder / "paper", metrics, appendix, plots, weights)
    groups = metrics.get("by_group", {})
    page = render(
        "run",
        metrics=metrics,
        levels=summary.levels(metrics),
        people=people,
        headline=summary.headline(metrics),
        conclusion=summary.conclusion(metrics),
        warnings=summary.warnings(metrics),
        facts=summary.facts(metrics),
        gains=summary.gain_table(metrics),
        groups=[(name, {people: g["patients"], **g[level]}) for name, g in groups.items()],
        folds=[
            (number, {people: fold["counts"]["patients"], **fold[level]})
            for number, fold in enumerate(metrics.get("folds", []))
            if level in fold
        ],
        specificity=(metrics.get("folds", [metrics])[0].get("decision") or {}).get("specificity"),
        plots=plots,
        titles={key: chart.title for key, chart in curves.items()},
        confusion=confusion,
        characteristics=appendix.characteristics,
        flow=flow_table(metrics),
        leanings=features.in_words(weights),
        weights=features.largest_weights(weights),
        branches=features.branches(uses),
        penalty=features.penalty(uses),
        findings=appendix.findings,
        methods=classes and methods(metrics, appendix),
    )
    write_text(folder / "report.html", page)


def audit_page(title: str, about: dict[str, str], findings: Sequence[Finding]) -> str:
    """Return the page for a dataset's audit."""
    return render("audit", dataset=title, facts=about, findings=findings)


def write_cases(
    folder: Path,
    title: str,
    findings: Sequence[Finding],
    images: Mapping[str, str],
    mistakes: Sequence[Mistake],
) -> None:
    """Write `cases.html`, if there is any error, copy or shared patient to show."""
    path, examples = folder / "cases.html", [finding for finding in findings if finding["examples"]]
    if not (examples or mistakes):
        path.unlink(missing_ok=True)
        return
    shown = {"examples": examples, "images": images, "mistakes": mistakes}
    write_text(path, render("cases", dataset=title, facts={}, findings=[], **shown))


def render(name: str, **values: Any) -> str:
    """Fill a page's template."""
    templates = Environment(
        loader=PackageLoader("covnet.evaluation.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
    )
    templates.filters |= {"result": summary.metric_text, "metric": summary.metric_title}
    page = templates.get_template(f"{name}.html.jinja").render(values)
    # The bytes of a file's name need not be valid text.
    return page.encode(errors="replace").decode()
