"""The tables that `results.yaml` plans: their commands, and their page.

A table's cell is a column's command with `{}` replaced by the table's settings and the row's.
"""

from itertools import product
from typing import Any

from benchmarks.measure import markdown_table
from covnet.evaluation.summary import metric_text

Table = Row = Measured = dict[str, Any]
METRICS = ("accuracy", "auc")


def cell(table: Table, row: Row, column: str) -> str:
    """Return a cell's command."""
    settings = f"{table.get('settings', '')} {row.get('settings', '')}".strip()
    stage = f" ; {row['stage']}" if "stage" in row else ""
    return table["columns"][column].replace("{}", settings) + stage


def commands(table: Table) -> dict[str, bool]:
    """Return a table's commands, each with whether it would take a CPU too long."""
    if "ablate" in table:
        return {table["ablate"]: False}
    cells = product(table["rows"], table["columns"])
    return {cell(table, row, column): row.get("gpu", False) for row, column in cells}


def _text(table: Table, row: Row, column: str, measured: Measured) -> str:
    if (found := measured.get(cell(table, row, column))) is None:
        return "not run"
    return " / ".join(metric_text(found[name]) for name in METRICS)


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


def _ablation(command: str, measured: Measured) -> list[str]:
    tables = (
        markdown_table(rows[0], rows[1:]) for rows in measured.get(command, {}).get("tables", [])
    )
    return [f"```\ncovnet {command}\n```", *tables]


def _commands(table: Table) -> str:
    """Return a folded section with the command of each column, and the overrides of each row."""
    shown = [f"covnet {first}" for first in table.get("first", [])]
    for column in table["columns"]:
        shown.append(f"covnet {cell(table, {'settings': 'OVERRIDES'}, column)}")
    rows = [
        (row["name"], f"`{row['settings']}`" if "settings" in row else "none")
        for row in table["rows"]
        if "stage" not in row
    ]
    parts = ["\n".join(["```", *shown, "```"]), markdown_table(["model", "OVERRIDES"], rows)]
    return "\n\n".join(["<details><summary>Commands</summary>", *parts, "</details>"])


def _sources(table: Table, measured: Measured) -> str:
    """Return a line with the commits and the hardware of a table's results."""
    results = (measured[command] for command in commands(table) if command in measured)
    sources = sorted({"at commit {commit}, on {hardware}".format(**result) for result in results})
    return f"<small>Measured {'; and '.join(sources)}</small>" if sources else ""


def page(plan: dict[str, Any], measured: Measured) -> str:
    """Return the Markdown page."""
    parts = [plan["introduction"].strip()]
    for table in plan["tables"]:
        parts += [f"## {table['title']}", table["note"].strip()]
        if "ablate" in table:
            parts += [*_ablation(table["ablate"], measured), _sources(table, measured)]
        else:
            parts += [_results(table, measured), _sources(table, measured), _commands(table)]
    return "\n\n".join(filter(None, parts)) + "\n"
