"""The pages of a run and of an audit. Only `cases.html` holds anything of a patient."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from covnet.evaluation.audit import Finding
from covnet.evaluation.metrics import confusions
from covnet.evaluation.report.appendix import Appendix, Mistake
from covnet.evaluation.report.methods import methods
from covnet.evaluation.summary import (
    conclusion,
    facts,
    headline,
    levels,
    metric_text,
    metric_title,
    people,
    warnings,
)
from covnet.storage.atomic import write_text


def run_page(
    metrics: dict[str, Any],
    patients: pd.DataFrame | None,
    appendix: Appendix,
    plots: Mapping[str, str],
    titles: Mapping[str, str],
) -> str:
    """Return the page for a run's metrics, a classifier's table of patients, and SVG plots."""
    classes, confusion, level = metrics.get("classes", []), None, levels(metrics)[0]
    if patients is not None:
        counts = confusions(patients, classes).sum(0).astype(int).tolist()
        confusion = [["", *(f"called {name}" for name in classes)]]
        confusion += [[name, *row] for name, row in zip(classes, counts, strict=True)]
    folds = [
        (fold.get("group") or number, {people(metrics): fold["counts"]["patients"], **fold[level]})
        for number, fold in enumerate(metrics.get("folds", []))
    ]
    return render(
        "run",
        metrics=metrics,
        levels=levels(metrics),
        people=people(metrics),
        headline=headline(metrics),
        conclusion=conclusion(metrics),
        warnings=warnings(metrics),
        facts=facts(metrics),
        folds=folds,
        specificity=metrics.get("folds", [metrics])[0].get("decision", {}).get("specificity"),
        plots=plots,
        titles=titles,
        confusion=confusion,
        appendix=appendix,
        findings=appendix.findings,
        methods=classes and methods(metrics, appendix),
    )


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
    templates.filters |= {"result": metric_text, "metric": metric_title}
    # A file name's bytes may be no valid text.
    return (
        templates.get_template(f"{name}.html.jinja")
        .render(values)
        .encode(errors="replace")
        .decode()
    )
