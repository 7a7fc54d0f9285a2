"""Trained models to and from disk: tensors, and the plain data that rebuilds them."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from covnet import registry
from covnet.data.intake import Intake
from covnet.errors import CovnetError
from covnet.imaging import Canvas
from covnet.inference.adaptations import Adaptation
from covnet.inference.decision import Decision
from covnet.inference.familiarity import Familiar
from covnet.inference.predictor import FoldMean, Model, Predictor, needs_of
from covnet.models import BranchSpec, FusionNetwork, HeadSpec, NetworkSpec, WindowSpec
from covnet.models.probes import changed_parts
from covnet.segmentation import Masker, UNet, UNetSpec, builtin_masker
from covnet.storage.checkpoint import FORMAT, HEADER, PREFIX, read_checkpoint, write_checkpoint
from covnet.storage.frozen import Checkpoint, tensors_under
from covnet.storage.run_folder import RunFolder

BUILTIN = "builtin"
# A checkpoint has all its weights, so rebuilding neither downloads nor reads any.
_NO_FETCHING: dict[str, Any] = {"pretrained": False, "weights": None}


def load(run: str | Path) -> Model:
    """Load a trained model, offline, as a torch module in eval mode: slices → logits.

    Args:
        run: A run's folder, a checkpoint, a cross-validation, which gives its folds' mean, or
            `builtin`, the segmenter that ships with covnet.
    """
    if run == BUILTIN:
        return builtin_masker()
    paths = [fold.path for fold in RunFolder(Path(run).expanduser()).folds] or [Path(run)]
    models = [read_model(RunFolder.checkpoint_of(path)) for path in paths]
    if len(models) == 1:
        return models[0]
    predictors = [model for model in models if isinstance(model, Predictor)]
    if len(predictors) < len(models):
        raise CovnetError(f"U-Nets are not averaged. Choose one fold, such as {paths[0]}.")
    return FoldMean(predictors).eval()


def save(model: FusionNetwork | Model, path: str | Path) -> None:
    """Save a model that was built or changed in Python, as a checkpoint that `load` opens."""
    model = Predictor(model) if isinstance(model, FusionNetwork) else model
    write_checkpoint(checkpoint_of(model), Path(path))


def checkpoint_of(model: Model) -> Checkpoint:
    """Return a model's tensors, with the plain data that rebuilds it."""
    # The folds share their equal modules, whose tensors torch then stores once.
    holder = nn.ModuleList(model.folds) if isinstance(model, FoldMean) else model
    return {HEADER: header_of(model), "state_dict": holder.state_dict(prefix=PREFIX)}


def header_of(model: Model) -> dict[str, Any]:
    """Return the plain data that, with the tensors, rebuilds a model."""
    if isinstance(model, FoldMean):
        folds = list(map(header_of, model.folds))
        return {"format": FORMAT, "task": "mean", "folds": folds, **_adaptable_rules(model)}
    common = {"format": FORMAT, "hu_window": tuple(needs_of(model).hu_window)}
    if isinstance(model, Masker):
        unet, canvas = asdict(model.unet.spec) | _NO_FETCHING, asdict(model.canvas)
        return common | {
            "task": "segmentation",
            "unet": unet,
            "canvas": canvas,
            "unet_scout": model.scout,
        }
    spec = asdict(model.network.spec)
    for part in filter(None, (*spec["branches"].values(), spec["unet"])):
        part.update(_NO_FETCHING)
    rules = {
        "open_lungs": model.intake.open_lungs,
        "ordered": model.ordered,
        "slice_step": model.intake.slice_step,
        "usual_field": model.intake.usual_field,
        "segmenter_version": model.intake.segmenter_version,
        "own_parts": model.network.own_parts(),
        "probes": model.network.probes,
        "encodings": {key: encoder.encodings for key, encoder in model.network.clinical.items()},
    }
    return {**common, "task": "classification", **spec, **rules, **_adaptable_rules(model)}


def _adaptable_rules(model: Predictor) -> dict[str, Any]:
    """Return what an adaptation changes. A mean of folds then differs from its folds in these."""
    return {
        "decision": model.decision.stored(),
        "familiar": model.familiar and asdict(model.familiar),
        "adaptations": list(map(asdict, model.adaptations)),
    }


def _restore_adaptable_rules(model: Predictor, header: dict[str, Any]) -> None:
    model.decision = Decision.from_stored(header["decision"])
    model.familiar = header["familiar"] and Familiar(**header["familiar"])
    model.adaptations = tuple(Adaptation(**record) for record in header.get("adaptations", ()))


def read_model(path: Path) -> Model:
    """Rebuild the model in a checkpoint file, in eval mode on the CPU."""
    return model_in(read_checkpoint(path), path)


def model_in(checkpoint: Checkpoint, path: Path) -> Model:
    """Rebuild the model in a checkpoint that was read from a path."""
    try:
        # Building a model draws random numbers, which must not change the caller's.
        with torch.random.fork_rng(devices=[]):
            model = _filled(checkpoint[HEADER], checkpoint["state_dict"], PREFIX)
    except CovnetError as error:
        raise CovnetError(f"Cannot load {path}. {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = " ".join(repr(error).split())[:200]
        raise CovnetError(f"{path} does not describe a whole covnet model: {cause}") from error
    return model.eval()


def _filled(header: dict[str, Any], tensors: dict[str, Tensor], prefix: str) -> Model:
    if header["task"] == "mean":
        folds = enumerate(header["folds"])
        models = [_filled(fold, tensors, f"{prefix}{n}.") for n, fold in folds]
        mean = FoldMean(cast("list[Predictor]", models))
        if header.get("adaptations"):
            _restore_adaptable_rules(mean, header)
        return mean
    model = _build(header)
    model.load_state_dict(tensors_under(prefix, tensors))
    return model


def _build(header: dict[str, Any]) -> Model:
    canvas, hu_window = Canvas(**header["canvas"]), tuple(header["hu_window"])
    unet = header["unet"] and replace(UNetSpec(**header["unet"]), **_NO_FETCHING)
    if header["task"] == "segmentation":
        return Masker(UNet(unet), canvas, header["unet_scout"], hu_window)
    spec = NetworkSpec(
        classes=header["classes"],
        branches={k: BranchSpec(**b | _NO_FETCHING) for k, b in header["branches"].items()},
        canvas=canvas,
        head=HeadSpec(**header["head"]),
        window=header["window"] and WindowSpec(**header["window"]),
        unet=unet,
        unet_canvas=header["unet_canvas"] and Canvas(**header["unet_canvas"]),
        unet_scout=header["unet_scout"],
        shared=header["shared"],
        fusion=header["fusion"],
        is_corrected=header.get("is_corrected", False),
    )
    intake = Intake(
        canvas,
        hu_window,
        header["open_lungs"],
        header["slice_step"],
        usual_field=header["usual_field"],
        segmenter_version=header["segmenter_version"],
    )
    model = Predictor(_with_registered_parts(spec, header), intake=intake)
    restore_rules(model, header)
    return model


def restore_rules(model: Predictor, header: dict[str, Any]) -> None:
    """Give a model what training has fitted and a checkpoint holds as plain data."""
    _restore_adaptable_rules(model, header)
    model.ordered = header["ordered"]
    for key, encoder in model.network.clinical.items():
        encoder.encodings = header["encodings"][key]


def _with_registered_parts(spec: NetworkSpec, header: dict[str, Any]) -> FusionNetwork:
    """Build a network, if the parts that are registered now are those that it was trained with."""
    needed = [tuple(part) for part in header["own_parts"] or ()]
    missing = [f"the {kind} {name!r}" for kind, name in needed if not registry.is_own(kind, name)]
    if missing:
        raise CovnetError(f"It needs {' and '.join(missing)}. {registry.HOW_TO_IMPORT}")
    network = FusionNetwork(spec)
    if header["own_parts"] is not None and (hiding := set(network.own_parts()) - set(needed)):
        raise CovnetError("It uses covnet's {} {!r}. Give yours another name.".format(*min(hiding)))
    if changed := changed_parts(header["probes"], network.probes):
        raise CovnetError(
            f"The code of {changed[0]} now gives other values than when the model was trained. "
            "Restore that code, or train the model again."
        )
    return network
