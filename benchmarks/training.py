"""Training through `train.py`, beside the stock loop of `stock.py`, on SARS-CoV-2.

`speed` gives the slices a second and the peak memory of a whole epoch, with its checkpoints and
without its validation. A GPU takes three epochs, and the first does not count. `time` gives the
time until an epoch has the paper's accuracy on the validation set of the paper's split. `loader`
gives what one core can augment. `checkpoints` gives the time for which an epoch's two checkpoints
hold up the training. Further arguments are covnet's settings.
"""

import argparse
import random
import sys
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import stock
from benchmarks.fresh import in_fresh_process, scratch
from benchmarks.measure import markdown_table, seconds
from benchmarks.stored import keep

CARD = ["--config=vgg16_hu.yaml", "--data.protocol=published", "--test=false"]
TARGET, NEVER = 0.93, 2
HALF = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def now() -> float:
    """Return the time once the device has caught up."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def with_covnet(words: list[str], target: float) -> dict[str, float]:
    """Run `train.py` until it ends or has reached a validation accuracy."""
    started, found, speeds = now(), {}, []
    from pytorch_lightning import Callback, Trainer

    from covnet import cli
    from covnet.runs import learning

    class Stopwatch(Callback):
        """Times each epoch from its start to the next one's, less its validation."""

        began: float | None = None

        def lap(self, trainer: Trainer, *_: object) -> None:
            if self.began is not None:
                speeds.append(trainer.num_training_batches * stock.BATCH / (now() - self.began))
            self.began = now()

        on_train_epoch_start = on_train_end = lap

        def on_validation_start(self, *_: object) -> None:
            self.paused = now()

        def on_validation_end(self, trainer: Trainer, *_: object) -> None:
            self.began += now() - self.paused
            accuracy = trainer.callback_metrics["val/accuracy"].item()
            found.update(seconds=now() - started, epochs=len(speeds) + 1, accuracy=accuracy)
            trainer.should_stop |= accuracy >= target

    make_trainer = learning.make_trainer
    learning.make_trainer = lambda o: make_trainer(
        o | {"callbacks": [*o["callbacks"], Stopwatch()]}
    )
    sys.argv[1:] = [*CARD, "--report.errors=0", *words]
    with suppress(SystemExit):
        cli.program("train")
    return found | {"speed": median(speeds[1:] or speeds), "gpu": _gpu_megabytes()}


def with_stock(limit: int, target: float, *arguments: Any) -> dict[str, float]:
    """Run the stock loop for some epochs, or until it has reached a validation accuracy."""
    started, speeds = now(), []
    for speed, accuracy in islice(stock.epochs(*arguments), limit):
        speeds.append(speed)
        print(f"The stock loop: {speed:.1f} slices/s, val/accuracy {accuracy:.3f}", flush=True)
        if accuracy >= target:
            break
    found = {"seconds": now() - started, "epochs": len(speeds), "accuracy": accuracy}
    return found | {"speed": median(speeds[1:] or speeds), "gpu": _gpu_megabytes()}


def _gpu_megabytes() -> float:
    return torch.cuda.max_memory_allocated() / 1e6


def inputs() -> tuple[stock.Examples, stock.Examples, torch.device, torch.dtype | None]:
    """Return the recipe's training and validation sets in random order, its device and type."""
    from covnet.config.settings import Settings
    from covnet.inference.runtime import Runtime

    data, runtime = Settings([CARD[0].partition("=")[2]], CARD[1:]).data, Runtime.choose()
    files, labels = data.cohort.table["path"], data.cohort.labels.tolist()
    sets = (
        [
            (data.location / files[row], labels[row])
            for row in random.Random(0).sample(rows, len(rows))
        ]
        for rows in map(data.cohort.rows, ("train", "val"))
    )
    return *sets, runtime.device, HALF.get(runtime.precision)


def speed_table(folder: Path, overrides: list[str]) -> str:
    """Return the table of speed and memory."""
    (train, val, *arithmetic), _ = in_fresh_process(inputs)
    on_cpu = not torch.cuda.is_available()
    epochs, rows = 1 if on_cpu else 3, []
    limits = [f"--trainer.max_epochs={epochs}", "--trainer.limit_val_batches=1"]
    variants = {"": overrides}
    if not on_cpu:
        variants[", compiled"] = [*overrides, "--model.compile=true"]
    for name in ("resnet50", "vgg16"):
        stock_run = in_fresh_process(
            with_stock, epochs, NEVER, name, train, val[: stock.BATCH], *arithmetic
        )
        for title, extra in variants.items():
            words = [f"--model.backbone.name={name}", f"--run_dir={folder / name / str(len(rows))}"]
            pair = stock_run, in_fresh_process(with_covnet, [*words, *limits, *extra], NEVER)
            speeds = [result["speed"] for result, _ in pair]
            peaks = [host if on_cpu else result["gpu"] for result, host in pair]
            cells = [
                (*(f"{v:{form}}" for v in (a, b)), f"{b / a:.2f}×")
                for (a, b), form in ((speeds, ".1f"), (peaks, ",.0f"))
            ]
            rows.append([f"`{name}` + Hu{title}", *cells[0], *cells[1]])
    header = ["stock, slices/s", "covnet", "ratio", "stock, peak MB", "covnet", "ratio"]
    return markdown_table(["model", *header], rows)


def time_table(folder: Path, overrides: list[str]) -> str:
    """Return the table of the time until the paper's accuracy."""
    words = ["--config=last_stage.yaml", f"--run_dir={folder / 'time'}", *overrides]
    with scratch():  # covnet starts with an empty cache
        ours, _ = in_fresh_process(with_covnet, words, TARGET)
    theirs, _ = in_fresh_process(with_stock, 100, TARGET, "vgg16", *in_fresh_process(inputs)[0])
    rows = [
        [name, run["epochs"], f"{run['accuracy']:.3f}", f"{run['seconds'] / 60:.1f}", share]
        for name, run in (("The stock loop", theirs), ("covnet, with `last_stage.yaml`", ours))
        for share in [f"{run['seconds'] / theirs['seconds']:.2f}"]
    ]
    return markdown_table(["VGG16 + Hu", "epochs", "validation accuracy", "minutes", "share"], rows)


def loader_table(*_: object) -> str:
    """Return the table of what one loader process delivers."""
    from covnet.config.settings import Settings
    from covnet.data.batches import Batcher
    from covnet.runs.stages import make_task

    rows = []
    for recipe in ("vgg16_hu.yaml", "resnext101.yaml", "unet_resnet18.yaml"):
        part = "unet" if "unet" in recipe else "backbone"
        settings = Settings([recipe], {f"model.{part}.pretrained": False})
        needs = make_task(settings).needs
        batcher, count = Batcher(settings.data.read(needs), needs), settings.data.batch_size
        each = seconds(lambda: [batcher(range(count), seed) for seed in range(10)])  # noqa: B023
        rows.append([f"`{recipe}`", f"{10 * count / each:,.0f}"])
    return markdown_table(["recipe", "slices/s from one loader process"], rows)


def _blocked_seconds(backbone: str, folder: Path) -> list[float]:
    """Return how long both checkpoints block: written at once, and written in the background."""
    from pytorch_lightning import Callback, Trainer

    from covnet.config.settings import Settings
    from covnet.process import memory
    from covnet.runs.stages import make_task
    from covnet.training.checkpointing import InBackground, SafeCheckpointIO

    memory.keep_freed(memory.ALL)  # `train.py` does this too.
    small = {"data": {"people": 15, "depth": 1, "batch_size": 2}, "model.backbone.name": backbone}
    settings = Settings(["vgg16_hu.yaml", "data/phantoms.yaml", small])
    files, rounds = SafeCheckpointIO(), []

    class Saving(Callback):
        def on_train_end(self, trainer: Trainer, *_: object) -> None:
            for _ in range(5):
                started = now()
                trainer.save_checkpoint(folder / "best.ckpt", weights_only=True)
                trainer.save_checkpoint(folder / "last.ckpt", weights_only=False)
                between = now()
                for name, contents in zip(("best.ckpt", "last.ckpt"), InBackground, strict=True):
                    trainer.save_checkpoint(folder / name, False, contents)
                rounds.append((between - started, now() - between))
                files.wait()

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = Trainer(max_steps=1, callbacks=[Saving()], plugins=[files], **quiet)
    trainer.fit(make_task(settings), settings.data)
    return [median(times) for times in zip(*rounds, strict=True)]


def checkpoints_table(folder: Path, _: object) -> str:
    """Return the table of the time for which checkpoints block training."""
    rows = []
    for name in ("resnet50", "vgg16"):
        (at_once, background), _ = in_fresh_process(_blocked_seconds, name, folder)
        cells = (f"{value:.2f}" for value in (at_once, background, background / at_once))
        rows.append([f"`{name}` + Hu", *cells])
    return markdown_table(["model", "written at once, s", "in the background, s", "share"], rows)


def main() -> None:
    """Measure and store the tables."""
    tables = {"speed": speed_table, "time": time_table, "loader": loader_table}
    tables["checkpoints"] = checkpoints_table
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    args, overrides = parser.parse_known_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with scratch() as folder:
        for name in args.tables:
            keep(f"training_{name}", tables[name](folder, overrides), device)


if __name__ == "__main__":
    main()
