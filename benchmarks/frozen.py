"""The frozen recipe on SARS-CoV-2, with a cold cache and a warm one, beside a bare VGG16 pass.

The bare pass is timed on 160 slices that already lie in memory, and scaled to the whole dataset.
"""

import time
from pathlib import Path

import pandas as pd
import timm
import torch

import covnet
from benchmarks.fresh import in_fresh_process, scratch
from benchmarks.measure import hardware, markdown_table
from covnet.inference.runtime import Runtime


def bare() -> float:
    """Return the seconds that VGG16's convolutions take per slice."""
    runtime, model = Runtime.choose(), timm.create_model("vgg16").features.eval()
    runtime.place(model)
    slices = torch.rand(8, 3, 224, 224).to(runtime.device, memory_format=torch.channels_last)
    with runtime.inference():
        model(slices).cpu()
        started = time.perf_counter()
        for _ in range(20):
            model(slices).cpu()
    return (time.perf_counter() - started) / 160


def train(folder: Path) -> None:
    """Train, test and report."""
    settings = {"data.protocol": "published", "run_dir": folder}
    covnet.train("vgg16_hu.yaml", "frozen.yaml", overrides=settings)


def main() -> None:
    """Print the table."""
    rows = []
    with scratch() as folder:
        per_slice, _ = in_fresh_process(bare)
        for name in ("cold cache", "warm cache"):
            started = time.perf_counter()
            _, peak = in_fresh_process(train, folder / name)
            rows.append((name, f"{time.perf_counter() - started:.0f}", f"{peak / 1e3:.2f}"))
        slices = len(pd.read_csv(folder / name / "split.csv"))
    rows.insert(0, ("bare pass", f"{per_slice * slices:.0f}", ""))
    print(f"\n{hardware()}\n\n{markdown_table(['work', 'seconds', 'peak GB'], rows)}")


if __name__ == "__main__":
    main()
