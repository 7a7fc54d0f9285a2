"""What an adaptation has gained on the local patients."""

import json
from typing import Any

from covnet.evaluation.comparison import compare_tables
from covnet.evaluation.results import Results
from covnet.evaluation.summary import levels

# A new threshold leaves the AUC as it is, so balanced accuracy is the primary metric here.
_METRICS = ("balanced_accuracy", "auc", "sensitivity", "specificity")
_KEPT = ["metric", "baseline_value", "value", "difference", "low", "high", "p", "verdict"]


def gain_of(after: Results, before: Results) -> list[dict[str, Any]]:
    """Return a row for each metric, with its paired difference at the report's leading level."""
    level = levels(before.metrics)[0]
    tables = {"before": before, "after": after}
    models = {name: [getattr(results, f"{level}s")] for name, results in tables.items()}
    table = compare_tables(models, after.about["classes"], _METRICS)
    return list(json.loads(table[_KEPT].to_json(orient="records")))
