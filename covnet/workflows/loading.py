"""Trained models to and from disk."""

from pathlib import Path

from covnet.errors import CovnetError
from covnet.models import FusionNetwork
from covnet.models.branch import Extractors
from covnet.training.checkpoint import write_checkpoint
from covnet.training.run_folder import RunFolder
from covnet.training.trained import FoldMean, Masker, Predictor, as_checkpoint, read_model


def load(run: str | Path, extractors: Extractors = {}) -> Predictor | Masker:
    """Load a trained model, offline, as a torch module in eval mode: slices → logits.

    Args:
        run: A run's folder, a checkpoint, or a cross-validation, which gives its folds' mean.
        extractors: Your own extractor classes, by the name that a branch gives.
    """
    paths = [fold.path for fold in RunFolder(Path(run).expanduser()).folds] or [Path(run)]
    models = [read_model(RunFolder.checkpoint_of(path), extractors) for path in paths]
    if len(models) == 1:
        return models[0]
    predictors = [model for model in models if isinstance(model, Predictor)]
    if len(predictors) < len(models):
        raise CovnetError(f"U-Nets are not averaged. Choose one fold, such as {paths[0]}.")
    return FoldMean(predictors).eval()


def save(model: FusionNetwork | Predictor | Masker, path: str | Path) -> None:
    """Save a model that was built or changed in Python, as a checkpoint that `load` opens."""
    model = Predictor(model) if isinstance(model, FusionNetwork) else model
    write_checkpoint(as_checkpoint(model), Path(path))
