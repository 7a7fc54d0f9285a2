"""The tables that `results.yaml` plans: their commands, and their page.

A table's cell is a column's command with `{}` replaced by the table's settings and the row's.
"""

from statistics import mean
from typing import Any

from benchmarks.measure import markdown_table
from covnet.evaluation.summary import metric_text, metric_title

Table = Row = Measured = dict[str, Any]
METRICS = ("accuracy", "auc")


def cell(table: Table, row: Row, column: str) -> list[str]:
    """Return a cell's command, or one for each seed."""
    settings = f"{table.get('settings', '')} {row.get('settings', '')}".strip()
    seeds = [f" --seed_everything={seed}" for seed in range(table.get("seeds", 0))] or [""]
    stage = f" ; {row['stage']}" if "stage" in row else ""
    return [table["columns"][column].replace("{}", settings + seed) + stage for seed in seeds]


def comparisons(table: Table) -> dict[str, dict[str, list[str]]]:
    """Return, under each comparison's key, the commands of its rows. The first is the baseline."""
    rows = table["rows"]
    return {
        f"compare: {table['title']}: {column}": {r["name"]: cell(table, r, column) for r in rows}
        for column in table.get("compare", [])
    }


def _text(table: Table, row: Row, column: str, measured: Measured) -> str:
    commands = cell(table, row, column)
    if not all(command in measured for command in commands):
        return "needs a GPU" if row.get("gpu") else "not run"
    if len(commands) == 1:
        return " / ".join(metric_text(measured[commands[0]][name]) for name in METRICS)
    values = ([measured[command][name]["value"] for command in commands] for name in METRICS)
    return " / ".join(f"{mean(v):.3f} [{min(v):.3f}–{max(v):.3f}]" for v in values)


def _results(table: Table, measured: Measured) -> str:
    published = ["published, %"] * any("published" in row for row in table["rows"])
    rows = [
        [
            row["name"],
            *[row.get("published", "")] * len(published),
            *(_text(table, row, column, measured) for column in table["columns"]),
        ]
        for row in table["rows"]
    ]
    return markdown_table(["model", *published, *table["columns"]], rows)


def _verdicts(table: Table, measured: Measured) -> list[str]:
    rows = [
        [
            column,
            found["model"],
            metric_title(found["metric"]),
            "{difference:+.3f} ({low:+.3f} to {high:+.3f})".format(**found),
            found["verdict"],
        ]
        for column, key in zip(table.get("compare", []), comparisons(table), strict=True)
        for found in measured.get(key, {}).get("rows", [])
    ]
    lead = f"`covnet compare` gives these differences from {table['rows'][0]['name']}:"
    header = ["data", "model", "metric", "difference", "verdict"]
    return [lead, markdown_table(header, rows)] if rows else []


def _commands(table: Table) -> str:
    """Return a folded section with the command of each column, and the overrides of each row."""
    shown = [f"covnet {first}" for first in table.get("first", [])]
    for column in table["columns"]:
        shown.append(f"covnet {cell(table, {'settings': 'OVERRIDES'}, column)[0]}")
    rows = [
        (row["name"], f"`{row['settings']}`" if "settings" in row else "none")
        for row in table["rows"]
        if "stage" not in row
    ]
    parts = ["\n".join(["```", *shown, "```"]), markdown_table(["model", "OVERRIDES"], rows)]
    return "\n\n".join(["<details><summary>Commands</summary>", *parts, "</details>"])


def page(plan: dict[str, Any], measured: Measured) -> str:
    """Return the Markdown page."""
    machines = sorted({result["hardware"] for result in measured.values() if "hardware" in result})
    parts = [plan["introduction"].strip().format(hardware="; ".join(machines))]
    for table in plan["tables"]:
        parts += [f"## {table['title']}", table["note"].strip()]
        parts += [_results(table, measured), *_verdicts(table, measured), _commands(table)]
    return "\n\n".join(parts) + "\n"
