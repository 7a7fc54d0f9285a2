"""What a report costs beyond inference, for ResNet18 on all 2,481 slices of SARS-CoV-2.

The model is fitted to phantoms, so every real slice is a test slice and there are errors to draw.
"""

from collections import Counter

import covnet
from benchmarks.fresh import clock, scratch
from benchmarks.measure import markdown_table
from benchmarks.stored import keep
from covnet.evaluation.report import gathering
from covnet.evaluation.results import Results

PHANTOMS = {"data": {"name": "phantoms", "people": 20, "depth": 2}, "test": False}


def main() -> None:
    """Measure and store the table."""
    spent = Counter[str]()
    clock(spent, "audit", gathering, "audit_cohort")
    clock(spent, "saliency", gathering.Reporting, "_mistakes")
    clock(spent, "metrics, tables and page", Results, "write")
    with scratch() as folder:
        settings = {"model.backbone.name": "resnet18", "run_dir": folder / "run"}
        run = covnet.train("vgg16_hog_svm.yaml", PHANTOMS, overrides=settings)
        covnet.evaluate(run, "data/sars_cov_2.yaml", out=folder / "out")
        megabytes = (folder / "out" / "report.html").stat().st_size / 1e6
    rows = [(stage, f"{seconds:.1f}") for stage, seconds in spent.items()]
    keep("report", markdown_table([f"stage, for a report of {megabytes:.2f} MB", "seconds"], rows))


if __name__ == "__main__":
    main()
