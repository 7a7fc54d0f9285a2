"""Measure the rows of `results.yaml` that are still missing, and write `docs/results.md`.

Figures are kept in `results.json`, and runs in `runs/results/`. Stop it at any time: the next call
continues the run that was in progress.
"""

import argparse
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml

from benchmarks.measure import CPU, hardware, markdown_table
from covnet import cli
from covnet.evaluation.summary import figure_text
from covnet.storage.atomic import write_text
from covnet.storage.cache import digest

HERE = Path(__file__).parent
FIGURES, PAGE = HERE / "results.json", HERE.parent / "docs" / "results.md"


def commands(table: dict[str, Any], row: dict[str, Any]) -> list[str]:
    """Return a row's command under its paper's split, and by patient."""
    settings = f"{table['settings']} {row.get('settings', '')}".strip()
    return [f"{table['by_slice']} {settings}", f"{table['by_patient']} {settings}"]


def run(command: str, folder: Path) -> dict[str, Any] | None:
    """Run or continue a command, and return its metrics if it succeeds."""
    if not (folder / "metrics.json").exists():
        words = [os.path.expandvars(word) for word in command.split()]
        resume = (folder / "config.yaml").exists()
        new = [*words, f"--run_dir={folder}", "--report.audit=false", "--report.errors=0"]
        arguments = [words[0], f"--resume={folder}"] if resume else new
        print(f"\ncovnet {command}", flush=True)
        if cli.main(arguments) != 0:
            return None
    return json.loads((folder / "metrics.json").read_text(encoding="utf-8"))


def measure(plan: dict[str, Any], figures: dict[str, Any], only: str) -> Iterator[None]:
    """Add the missing figures, yielding after each."""
    on_gpu = torch.cuda.is_available()
    for table in plan["tables"]:
        for row in table["rows"]:
            for command in commands(table, row):
                if command in figures or not re.search(only, command):
                    continue
                if row.get("gpu") and not on_gpu:
                    continue
                for folder, first in table.get("first", {}).items():
                    run(first, Path(folder))
                if metrics := run(command, Path("runs", "results", digest(command)[:8])):
                    figures[command] = {
                        **{name: metrics["slice"][name] for name in ("accuracy", "auc")},
                        "hardware": hardware(torch.device("cuda") if on_gpu else CPU),
                    }
                    yield


def page(plan: dict[str, Any], figures: dict[str, Any]) -> str:
    """Return the Markdown page."""
    machines = "; ".join(sorted({figure["hardware"] for figure in figures.values()}))
    parts = [plan["introduction"].strip().format(hardware=machines)]
    header = ["row", "overrides", "published, %", "ours, paper's split", "ours, by patient"]
    for table in plan["tables"]:
        rows = []
        for row in table["rows"]:
            missing = "needs a GPU" if row.get("gpu") else "not run yet"
            cells = [
                " / ".join(figure_text(figures[command][name]) for name in ("accuracy", "auc"))
                if command in figures
                else missing
                for command in commands(table, row)
            ]
            overrides = f"`{row['settings']}`" if "settings" in row else ""
            rows.append([row["name"], overrides, row.get("published", ""), *cells])
        first = [f"{c} --run_dir={folder}" for folder, c in table.get("first", {}).items()]
        shown = "\n".join(f"covnet {command}" for command in [*first, *commands(table, {})])
        parts += [f"## {table['title']}", table["note"].strip(), f"```\n{shown}\n```"]
        parts.append(markdown_table(header, rows))
    return "\n\n".join(parts) + "\n"


def main() -> None:
    """Measure, and rewrite the page after every figure."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="measure the commands that match this pattern")
    parser.add_argument("--anew", action="store_true", help="forget their stored figures first")
    args = parser.parse_args()
    os.environ.setdefault("COVNET_DATA", "data")
    plan = yaml.safe_load((HERE / "results.yaml").read_text(encoding="utf-8"))
    planned = {c for table in plan["tables"] for row in table["rows"] for c in commands(table, row)}
    figures = {
        command: figure
        for command, figure in json.loads(FIGURES.read_text(encoding="utf-8")).items()
        if command in planned and not (args.anew and re.search(args.only, command))
    }
    if args.anew and any(Path("runs", "results").glob("*")):
        parser.error("move runs/results/ away first, or its finished runs would be taken as new")
    write_text(PAGE, page(plan, figures))
    for _ in measure(plan, figures, args.only):
        lines = (f"{json.dumps(key)}: {json.dumps(figures[key])}" for key in sorted(figures))
        write_text(FIGURES, "{\n" + ",\n".join(lines) + "\n}\n")
        write_text(PAGE, page(plan, figures))


if __name__ == "__main__":
    main()
