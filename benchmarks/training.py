"""Slices per second and peak memory of covnet's training, beside a bare torch loop.

Both train the same backbone at 224² with Adam, in the same precision and memory layout. The bare
loop reuses one batch that already lies on the device. covnet loads and augments its slices, adds Hu
moments, logs to W&B and writes its checkpoints. Neither counts its first epoch, or validation.
Further arguments are covnet's settings, such as --model.compile=true.
"""

import argparse
import statistics
import time
from pathlib import Path

import timm
import torch
from pytorch_lightning import Callback, Trainer

import covnet
from benchmarks.fresh import in_fresh_process, scratch
from benchmarks.measure import hardware, markdown_table
from covnet.inference.runtime import Runtime

BATCH, PEOPLE, STEPS_A_VIEW = 32, 50, 8


def now() -> float:
    """Return the time once the device has caught up."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch(Callback):
    """Times each epoch from its start to the next one's, less its validation."""

    def __init__(self) -> None:
        self.speeds: list[float] = []
        self.started: float | None = None

    def lap(self, trainer: Trainer, *_: object) -> None:
        """End an epoch, if one has begun, and begin the next."""
        if self.started is not None:
            self.speeds.append(trainer.num_training_batches * BATCH / (now() - self.started))
        self.started = now()

    on_train_epoch_start = on_train_end = lap

    def on_validation_start(self, *_: object) -> None:
        """Pause."""
        self.paused = now()

    def on_validation_end(self, *_: object) -> None:
        """Go on."""
        self.started += now() - self.paused


def with_covnet(
    backbone: str, views: int, epochs: int, folder: Path, overrides: list[str]
) -> tuple[float, float]:
    """Return covnet's slices per second, and its peak GPU megabytes."""
    from covnet.runs import run

    watch, make_trainer = Stopwatch(), run.make_trainer
    run.make_trainer = lambda o: make_trainer(o | {"callbacks": [*o["callbacks"], watch]})
    settings = {
        "model.backbone": {"name": backbone, "pretrained": False},
        "data": {"name": "phantoms", "people": PEOPLE, "views": views, "batch_size": BATCH},
        "trainer.max_epochs": epochs,
        "test": False,
    }
    covnet.train("vgg16_hu.yaml", settings, overrides=[f"--run_dir={folder}", *overrides])
    return statistics.median(watch.speeds[1:]), torch.cuda.max_memory_allocated() / 1e6


def bare(backbone: str, steps: int, epochs: int) -> tuple[float, float]:
    """Return the bare loop's slices per second, and its peak GPU megabytes."""
    runtime = Runtime.choose()
    half = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(runtime.precision)
    model = timm.create_model(backbone, num_classes=2)
    runtime.place(model)
    optimizer = torch.optim.Adam(model.parameters(), 4e-4, fused=True)
    slices = torch.rand(BATCH, 3, 224, 224).to(runtime.device, memory_format=torch.channels_last)
    labels = torch.randint(2, (BATCH,), device=runtime.device)
    speeds = []
    for _ in range(epochs):
        started = now()
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(runtime.device.type, half, enabled=half is not None):
                loss = torch.nn.functional.cross_entropy(model(slices), labels)
            loss.backward()
            optimizer.step()
        speeds.append(steps * BATCH / (now() - started))
    return statistics.median(speeds[1:]), torch.cuda.max_memory_allocated() / 1e6


def main() -> None:
    """Print the table."""
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--views", type=int, default=8 if on_gpu else 1, help="of 270 slices each")
    parser.add_argument("--epochs", type=int, default=4)
    args, overrides = parser.parse_known_args()
    with scratch() as folder:
        steps = args.views * STEPS_A_VIEW
        results = {
            "bare loop": in_fresh_process(bare, args.backbone, steps, args.epochs),
            "covnet, with Hu": in_fresh_process(
                with_covnet, args.backbone, args.views, args.epochs, folder / "run", overrides
            ),
        }
    reference = results["bare loop"][0][0]
    rows = [
        (name, f"{speed:.1f}", f"{speed / reference:.0%}", f"{gpu if on_gpu else host:.0f}")
        for name, ((speed, gpu), host) in results.items()
    ]
    print(f"\n{args.backbone} on {hardware(torch.device('cuda' if on_gpu else 'cpu'))}\n")
    print(markdown_table(["loop", "slices/s", "share of bare", "peak MB"], rows))


if __name__ == "__main__":
    main()
