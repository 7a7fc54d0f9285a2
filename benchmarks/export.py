"""How closely onnxruntime follows `covnet predict` on real slices. It needs COVNET_DATA.

Each recipe trains on COVID-CT, the end-to-end ones for three steps. The slices are SARS-CoV-2's.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import covnet
from benchmarks.measure import markdown_table
from benchmarks.stored import keep

RECIPES = ("flagship", "vgg16_hu", "resnet50_hog", "vgg16_hu_hog_lbp")
SHORT = {"trainer.max_steps": 3, "trainer.limit_val_batches": 1, "data.batch_size": 16}
QUIET = {"report.audit": False, "report.errors": 0, "wandb.mode": "disabled", "test": False}


def row(recipe: str, files: list[Path], folder: Path) -> list[object]:
    """Train, export and compare. The images are resized as the model card shows."""
    settings = QUIET | {"run_dir": folder / "run"} | ({} if recipe == "flagship" else SHORT)
    run = covnet.train(f"{recipe}.yaml", "data/covid_ct.yaml", overrides=settings)
    graph = covnet.export(run, folder / "model") / "model.onnx"
    ours = covnet.predict(run, *files, precision="32-true", accelerator="cpu").slices
    session = onnxruntime.InferenceSession(graph)
    size = session.get_inputs()[0].shape[2:]

    def as_in_the_card(path: str) -> np.ndarray:
        image = Image.open(path).convert("L").convert("F").resize(size, Image.Resampling.BILINEAR)
        return np.asarray(image)[None, None] / np.float32(255)

    def as_in_covnet(path: str) -> np.ndarray:
        return canvas(covnet.read_scan(path).slices).numpy()

    canvas, differences = covnet.load(run).canvas, []
    for read in (as_in_covnet, as_in_the_card):
        theirs = [session.run(None, {"slices": read(path)})[0][0, 1] for path in ours["path"]]
        differences.append(f"{np.abs(theirs - ours.iloc[:, -1]).max():.0e}")
    return [f"`{recipe}.yaml`", f"{graph.stat().st_size / 1e6:.0f}", len(ours), *differences]


def main() -> None:
    """Measure and store the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    files = sorted(Path(os.environ["COVNET_DATA"], "sars-cov-2").rglob("*.png"))[::25]
    rows = []
    for recipe in parser.parse_args().recipes:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row(recipe, files, Path(folder)))
    header = ["recipe", "MB", "slices", "largest difference", "with Pillow's resizing"]
    keep("export", markdown_table(header, rows))


if __name__ == "__main__":
    main()
