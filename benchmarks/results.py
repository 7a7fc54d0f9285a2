"""Measure the rows of `results.yaml` that are still missing, and write their page.

Results are kept in `results.json`, and runs in `runs/results/`. Stop it at any time: the next call
continues the run that was in progress.
"""

import argparse
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
import yaml

from benchmarks.measure import CPU, hardware
from benchmarks.results_page import METRICS, Measured, Table, commands, page
from benchmarks.stored import current_commit
from covnet import cli
from covnet.evaluation.ablation import Ablation
from covnet.evaluation.results import Results
from covnet.process import memory
from covnet.storage.atomic import write_text
from covnet.storage.cache import digest
from covnet.storage.run_folder import RunFolder

HERE = Path(__file__).parent
MEASURED, PAGE = HERE / "results.json", HERE.parent / "docs" / "results" / "papers.md"
RUNS = Path("runs", "results")


def run(command: str) -> Path:
    """Run or continue a command unless it has finished, and return its folder.

    After ` ; ` a second command can follow, in which `RUN` is the first one's folder. Or a stage
    of the first can follow, such as `stage-cnn`.
    """
    earlier, _, last = command.rpartition(" ; ")
    words = [os.path.expandvars(word) for word in last.split()]
    named = [Path(word.partition("=")[2]) for word in words if word.startswith("--run_dir=")]
    folder = named[0] if named else RUNS / digest(command)[:8]
    if RunFolder(folder).results.metrics.exists():
        return folder
    if last.startswith("stage-"):
        stages = [Results.read(path) for path in sorted(run(earlier).rglob(last))]
        (Results.joined(stages) if stages[1:] else stages[0]).write(folder)
        return folder
    words += ["--report.audit=false", "--report.errors=0"]
    if earlier:
        words = [str(run(earlier)) if word == "RUN" else word for word in words]
        words.append(f"--out={folder}")
    elif (folder / "config.yaml").exists():
        words = [words[0], f"--resume={folder}"]
    else:
        words.append(f"--run_dir={folder}")
    print(f"\ncovnet {command}", flush=True)
    memory.keep_freed(memory.ALL)  # as the program does
    if status := cli.main(words):
        raise SystemExit(status)
    return folder


def measure(table: Table, measured: Measured, only: str) -> Iterator[None]:
    """Add a table's missing results, yielding after each."""
    device = torch.device("cuda") if torch.cuda.is_available() else CPU
    for command, needs_gpu in commands(table).items():
        if command in measured or not re.search(only, command) or (needs_gpu and device == CPU):
            continue
        for first in table.get("first", []):
            run(first)
        source = {"hardware": hardware(device), "commit": current_commit()}
        measured[command] = results_in(folder := run(command)) | source
        for checkpoint in folder.rglob("*.ckpt"):  # those of all rows would take some 100 GB
            checkpoint.unlink()
        yield


def results_in(folder: Path) -> Measured:
    """Return what the page shows of a finished run or ablation."""
    if (table := folder / "ablation.csv").exists():
        ablation = Ablation(pd.read_csv(table), legend="", accounting=[], notes=[])
        return {"tables": [ablation.cells(name) for name in METRICS]}
    metrics = json.loads(RunFolder(folder).results.metrics.read_text(encoding="utf-8"))
    return {name: metrics["slice"][name] for name in METRICS}


def main() -> None:
    """Measure, and rewrite the page after every result."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="measure the commands that match this pattern")
    parser.add_argument("--anew", action="store_true", help="forget their stored results first")
    args = parser.parse_args()
    if args.anew and any(RUNS.glob("*")):
        parser.error(f"move {RUNS} away first, or its finished runs would be taken as new")
    os.environ.setdefault("COVNET_DATA", "data")
    plan = yaml.safe_load((HERE / "results.yaml").read_text(encoding="utf-8"))
    needed = {command for table in plan["tables"] for command in commands(table)}
    stored = json.loads(MEASURED.read_text(encoding="utf-8"))
    current = {key for key in stored if not (args.anew and re.search(args.only, key))}
    measured = {key: stored[key] for key in needed & current}
    write_text(PAGE, page(plan, measured))
    for table in plan["tables"]:
        for _ in measure(table, measured, args.only):
            lines = (f"{json.dumps(key)}: {json.dumps(measured[key])}" for key in sorted(measured))
            write_text(MEASURED, "{\n" + ",\n".join(lines) + "\n}\n")
            write_text(PAGE, page(plan, measured))


if __name__ == "__main__":
    main()
