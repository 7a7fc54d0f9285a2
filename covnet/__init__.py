"""Chest CT classification by a CNN fused with handcrafted descriptors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from covnet.errors import CovnetError

if TYPE_CHECKING:
    from covnet.imaging import read_scan
    from covnet.inference.checkpoints import load, save
    from covnet.workflows.auditing import audit
    from covnet.workflows.comparison import compare
    from covnet.workflows.crossvalidation import crossval
    from covnet.workflows.evaluation import evaluate
    from covnet.workflows.exporting import export
    from covnet.workflows.features import features
    from covnet.workflows.prediction import predict
    from covnet.workflows.resumption import resume
    from covnet.workflows.segmentation import segment
    from covnet.workflows.training import train

__all__ = [
    "CovnetError",
    "audit",
    "compare",
    "crossval",
    "evaluate",
    "export",
    "features",
    "load",
    "predict",
    "read_scan",
    "resume",
    "save",
    "segment",
    "train",
]

# Imported on first use, so that `covnet.descriptors` never loads Lightning or timm.
_HOMES = {
    "audit": "workflows.auditing",
    "compare": "workflows.comparison",
    "crossval": "workflows.crossvalidation",
    "evaluate": "workflows.evaluation",
    "export": "workflows.exporting",
    "features": "workflows.features",
    "load": "inference.checkpoints",
    "predict": "workflows.prediction",
    "read_scan": "imaging",
    "resume": "workflows.resumption",
    "save": "inference.checkpoints",
    "segment": "workflows.segmentation",
    "train": "workflows.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'covnet' has no attribute {name!r}")
    return getattr(import_module(f"covnet.{_HOMES[name]}"), name)
