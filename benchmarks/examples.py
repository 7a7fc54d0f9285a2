"""The manual's examples on real data: a clinical study, the audit and a U-Net of your own.

It needs COVNET_DATA. Runs are kept in `runs/results/`, so a second call continues the first.
"""

import argparse
import json
from typing import Any

import covnet
from benchmarks.fresh import scratch
from benchmarks.measure import markdown_table
from benchmarks.results import run
from benchmarks.stored import keep
from covnet.evaluation.summary import metric_text

RESNET = (
    "crossval --config frozen.yaml --model.backbone.name=resnet18 --model.backbone.pooling=stages"
)
MD = (
    f"{RESNET} --config data/folder.yaml --data.root=$COVNET_DATA/covid-ct-md "
    "--data.labels=Clinical-data.csv --data.skip_missing=true"
)
CC_CCII = f"{RESNET} --config data/cc_ccii.yaml"
SLICES, SCANS = "--model.head.kind=logistic", "--model.head.kind=attention"
CLINICAL = "--model.branches.clinical.columns=[age,sex]"
STUDIES = {
    "COVID-CT-MD: images": f"{MD} {SLICES}",
    "… with age and sex": f"{MD} {SLICES} {CLINICAL}",
    "… age and sex alone": f"{MD} {SLICES} {CLINICAL} --model.backbone=null",
    "… images, trained on whole scans": f"{MD} {SCANS}",
    "CC-CCII: images": f"{CC_CCII} {SLICES}",
    "… trained on whole scans": f"{CC_CCII} {SCANS}",
}
AUDITED = {"COVID-CT": "data/covid_ct.yaml", "SARS-CoV-2": "data/sars_cov_2.yaml"}


def metrics(command: str) -> dict[str, Any]:
    """Return the metrics of a command's run."""
    return json.loads((run(command) / "metrics.json").read_text(encoding="utf-8"))


def studies() -> str:
    """Return the table of a frozen ResNet18 with other inputs and heads."""
    rows = [[name, metric_text(metrics(own)["patient"]["auc"])] for name, own in STUDIES.items()]
    return markdown_table(["data and inputs", "AUC by patient"], rows)


def audit() -> str:
    """Return the AUC that each shortcut reaches, and the number of copies."""
    with scratch() as folder:
        found = [covnet.audit(data, out=folder / name) for name, data in AUDITED.items()]
    rows = [[n, *(metric_text(own.shortcuts[n]) for own in found)] for n in found[0].shortcuts]
    rows.append(["pairs of copies", *(len(own.duplicates) for own in found)])
    return markdown_table(["AUC of the label from", *AUDITED], rows)


def unet() -> str:
    """Return the results of `unet_resnet18.yaml` on `lesions/test`."""
    found = metrics("train --config unet_resnet18.yaml --run_dir=runs/results/unet")
    rows = [[f"`{name}`", f"{own['value']:.3f}"] for name, own in found["slice"].items()]
    return markdown_table(["metric", "result"], rows)


def main() -> None:
    """Measure and store the tables."""
    tables = {table.__name__: table for table in (studies, audit, unet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    for name in parser.parse_args().tables:
        keep(f"example_{name}", tables[name]())


if __name__ == "__main__":
    main()
