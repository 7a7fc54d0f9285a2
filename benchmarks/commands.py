"""How long commands take from the shell on one thread, beside `python -c "import torch"`.

It needs COVNET_DATA. The flagship is cross-validated on COVID-CT, from an empty cache.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.fresh import scratch
from benchmarks.measure import markdown_table
from benchmarks.stored import keep

COVNET = [sys.executable, "-m", "covnet"]
FLAGSHIP = "--config flagship.yaml --config data/covid_ct.yaml --wandb.mode=disabled"
REPEATS = 3


def timed(words: list[str], *, fails: bool = False) -> float:
    """Return a command's wall time."""
    start = time.perf_counter()
    subprocess.run(words, check=not fails, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    """Measure and store the tables."""
    os.environ.update(OMP_NUM_THREADS="1", COVNET_WORKERS="0")
    image = next(Path(os.environ["COVNET_DATA"], "sars-cov-2").rglob("*.png"))
    with scratch() as folder:
        long = {}
        for title, command, cache in (
            ("`crossval`", "crossval", "a"),
            ("`crossval`, with every feature cached", "crossval", "a"),
            ("`ablate`, seven variants", "ablate", "b"),
        ):
            os.environ["COVNET_CACHE"] = str(folder / cache)
            long[title] = timed(
                [*COVNET, command, *FLAGSHIP.split(), f"--run_dir={folder}/{len(long)}"]
            )
        short = {
            "`segment`, one image": ["segment", "builtin", image, "--out=OUT"],
            "The flagship's `predict`, one image": [
                "predict",
                folder / "0/fold-0",
                image,
                "--out=OUT",
            ],
            "`compare`": ["compare", *sorted(folder.glob("2/*/[01]-*"))],
            "A mistyped setting": ["train", "--config=demo.yaml", "--model.fusoin=gated"],
            "`--print_config`": ["train", "--config=demo.yaml", "--print_config"],
        }
        rows = []
        for number, (title, words) in enumerate(short.items()):
            pairs = []
            for repeat in range(REPEATS):
                own = [str(w).replace("=OUT", f"={folder}/out{number}{repeat}") for w in words]
                unit = timed([sys.executable, "-c", "import torch"])
                pairs.append((timed([*COVNET, *own], fails="mistyped" in title), unit))
            seconds, unit = map(statistics.median, zip(*pairs, strict=True))
            rows.append([title, f"{seconds:.1f}", f"{seconds / unit:.1f}"])
    whole = [
        [title, f"{own:.0f}", f"{own / long['`crossval`']:.2f}"] for title, own in long.items()
    ]
    keep("commands", markdown_table(["command", "s", "imports of torch"], rows))
    keep("commands_long", markdown_table(["the flagship on COVID-CT", "s", "share"], whole))


if __name__ == "__main__":
    main()
