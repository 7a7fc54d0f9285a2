"""`covnet export`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from covnet.config.stored import stored_config
from covnet.data.splits import PARTS
from covnet.errors import CovnetError
from covnet.evaluation.report.appendix import Appendix
from covnet.evaluation.report.card import model_card
from covnet.evaluation.results import read_appendix, read_metrics
from covnet.inference.checkpoints import load, save
from covnet.inference.onnx_graph import obstacles, refusal, to_onnx
from covnet.inference.predictor import Predictor
from covnet.models.backbones import PretrainedCNN
from covnet.models.weights import is_builtin
from covnet.storage.atomic import atomic_path, write_text
from covnet.storage.ownership import run_of
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv


def export(run: str | Path, out: str | Path, *, skip_onnx: bool = False) -> Path:
    """Write a classifier for others to use, with nothing about any patient.

    Args:
        run: A run, a checkpoint, or a cross-validation, whose folds are averaged.
        out: A new folder for `model.onnx`, `model.ckpt` and the model card `README.md`.
        skip_onnx: Leave out `model.onnx`.

    Returns:
        The folder.
    """
    target = RunFolder(Path(out).expanduser())
    target.require_empty()
    if not isinstance(model := load(run), Predictor):
        raise CovnetError(
            f"{run} is a U-Net, and export takes classifiers. A U-Net's best.ckpt holds nothing "
            "about any patient, so you can send that file."
        )
    if getattr(model.network.head, "keeps_examples", False):
        head = model.network.spec.head.kind
        raise CovnetError(
            f"The {head} head stores the features of training slices, which are patient data, so "
            "it is not exported. Train again with --model.head.kind=logistic or linear_svm. The "
            f"features are cached, so that is quick.{'' if skip_onnx else _onnx_refusal(model)}"
        )
    card = _card(model, Path(run).expanduser(), onnx=not skip_onnx)
    graph = None if skip_onnx else to_onnx(model)
    save(model, target.exported)
    if graph is not None:
        with atomic_path(target.path / "model.onnx") as scratch:
            scratch.write_bytes(graph)
    write_text(target.path / "README.md", card)
    return target.path


def _onnx_refusal(model: Predictor) -> str:
    """Say why ONNX would refuse this model too, so that nobody trains again in vain."""
    reasons = obstacles(model)
    return f" {refusal(reasons)}" if reasons else ""


def _card(model: Predictor, path: Path, *, onnx: bool) -> str:
    metrics, appendix, split, settings = None, Appendix(), None, {}
    if (run := run_of(path)) is not None:
        settings = stored_config(run.config, only=("model",))["model"]
        tables = pd.concat([read_csv(fold.split) for fold in run.folds or [run]])
        split = tables[tables["part"].isin(PARTS)].drop_duplicates(["path", "slice"])
        # The results are those of the best epoch, and not of any other checkpoint of the run.
        if run.results.metrics.exists() and (path.is_dir() or path == run.best):
            metrics = read_metrics(run.results.path)
            appendix = read_appendix(run.results.path)
    licences = list(_licences(model, settings))
    is_unfinished = run is not None and not run.results.metrics.exists()
    return model_card(
        model, metrics, appendix, split, licences, onnx=onnx, is_unfinished=is_unfinished
    )


def _licences(model: Predictor, settings: dict[str, Any]) -> Iterator[str]:
    """Say where each set of weights came from. A checkpoint alone does not record that."""
    named = {"backbone": settings.get("backbone"), **(settings.get("branches") or {})}
    for key, branch in model.network.branches.items():
        spec = named.get(key) or {}
        if spec.get("weights"):
            yield f"{branch.name} started from a file of the authors' own. Ask them for its terms."
        elif isinstance(branch.extractor, PretrainedCNN) and spec.get("pretrained", True):
            config = getattr(branch.extractor.model, "pretrained_cfg", {})
            verb = "started" if spec else "may have started"
            name = config.get("hf_hub_id") or "of torchvision"
            licence = config.get("license") or "stated by their publisher"
            yield f"{branch.name} {verb} from the weights {name}, whose licence is {licence}."
    if (unet := model.network.unet) is not None:
        if is_builtin(unet):
            yield (
                "The model contains covnet's built-in segmenter, which was trained on MedSeg's "
                "COVID-19 CT segmentation sets. So the model is for non-commercial use only."
            )
        else:
            yield "The model contains a U-Net of the authors' own. Ask them for its terms."
