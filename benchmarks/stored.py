"""The tables that benchmarks have measured, and their places in the manual.

A page under `docs/results/` shows a table between `<!-- stored NAME -->` and `<!-- end -->`.
`python -m benchmarks.stored` fills these places again.
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.measure import CPU, hardware
from covnet.storage.atomic import write_text

FOLDER = Path(__file__).with_name("tables")
PAGES = FOLDER.parents[1] / "docs" / "results"
PLACE = re.compile(r"<!-- stored (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def current_commit() -> str:
    """Return the commit that is checked out. Commit a change before you measure it."""
    command = ["git", "-C", str(FOLDER), "rev-parse", "--short", "HEAD"]
    return subprocess.check_output(command, text=True).strip()


def keep(name: str, table: str, device: torch.device = CPU) -> None:
    """Print a Markdown table, store it with its command, commit and hardware, and show it.

    A GPU's table is stored beside the CPU's, as `NAME_gpu`.
    """
    command = shlex.join(["python", "-m", f"benchmarks.{Path(sys.argv[0]).stem}", *sys.argv[1:]])
    source = {"command": command, "commit": current_commit(), "hardware": hardware(device)}
    stored = {**source, "table": table.splitlines()}
    print(f"\n{stored['hardware']}\n\n{table}", flush=True)
    file = FOLDER / f"{name}{'_gpu' * (device.type == 'cuda')}.json"
    write_text(file, json.dumps(stored, indent=1, ensure_ascii=False) + "\n")
    refresh()


def filled(page: str) -> str:
    """Return a page's text with the stored tables in their places."""

    def shown(place: re.Match[str]) -> str:
        stored = json.loads((FOLDER / f"{place[1]}.json").read_text(encoding="utf-8"))
        source = "<small>`{command}` at commit {commit}, on {hardware}</small>".format(**stored)
        lines = [
            f"<!-- stored {place[1]} -->",
            "",
            *stored["table"],
            "",
            source,
            "",
            "<!-- end -->",
        ]
        return "\n".join(lines)

    return PLACE.sub(shown, page)


def refresh() -> None:
    """Rewrite the pages that are out of date."""
    for page in PAGES.glob("*.md"):
        if (text := filled(before := page.read_text(encoding="utf-8"))) != before:
            write_text(page, text)


if __name__ == "__main__":
    refresh()
