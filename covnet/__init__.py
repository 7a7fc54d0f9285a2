"""Chest CT classification by a CNN fused with handcrafted descriptors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from covnet.errors import CovnetError
from covnet.registry import register

if TYPE_CHECKING:
    from covnet.commands.adapt import adapt
    from covnet.commands.audit import audit
    from covnet.commands.compare import compare
    from covnet.commands.evaluate import evaluate
    from covnet.commands.export import export
    from covnet.commands.features import features
    from covnet.commands.predict import predict
    from covnet.commands.radiomics import radiomics
    from covnet.commands.segment import segment
    from covnet.imaging import read_scan
    from covnet.inference.checkpoints import load, save
    from covnet.runs.ablation import ablate
    from covnet.runs.crossvalidation import crossval
    from covnet.runs.resumption import resume
    from covnet.runs.training import train

__all__ = [
    "CovnetError",
    "ablate",
    "adapt",
    "audit",
    "compare",
    "crossval",
    "evaluate",
    "export",
    "features",
    "load",
    "predict",
    "radiomics",
    "read_scan",
    "register",
    "resume",
    "save",
    "segment",
    "train",
]

# Imported on first use, so that `covnet.descriptors` never loads Lightning or timm.
_MODULES = {
    "ablate": "runs.ablation",
    "adapt": "commands.adapt",
    "audit": "commands.audit",
    "compare": "commands.compare",
    "crossval": "runs.crossvalidation",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "features": "commands.features",
    "load": "inference.checkpoints",
    "predict": "commands.predict",
    "radiomics": "commands.radiomics",
    "read_scan": "imaging",
    "resume": "runs.resumption",
    "save": "inference.checkpoints",
    "segment": "commands.segment",
    "train": "runs.training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'covnet' has no attribute {name!r}")
    return getattr(import_module(f"covnet.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
