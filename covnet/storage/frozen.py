"""Frozen backbones, which a run, a cross-validation or an ablation stores only once.

A run keeps them in `best.ckpt`, and the other two in `frozen/`. Any other checkpoint names
them by their hash, under the prefix of their keys.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from covnet.errors import CovnetError
from covnet.storage.run_folder import RunFolder

Checkpoint = dict[str, Any]
Reader = Callable[[Path], Checkpoint]
"""Opens a file as it is stored."""
_KEY = "frozen"


def tensors_hash(tensors: Mapping[str, Tensor]) -> str:
    """Return a key for some named tensors."""
    sha = hashlib.sha256()
    for name, tensor in tensors.items():
        sha.update(name.encode())
        sha.update(tensor.cpu().contiguous().numpy().ravel().data)
    return sha.hexdigest()


def tensors_under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose keys have a prefix, without it and in sorted order."""
    return {
        key.removeprefix(prefix): tensors[key] for key in sorted(tensors) if key.startswith(prefix)
    }


def _under(prefix: str, checkpoint: Checkpoint) -> dict[str, Tensor]:
    return tensors_under(prefix, checkpoint["state_dict"])


def set_aside(
    checkpoint: Checkpoint, path: Path, prefixes: Iterable[str], read: Reader
) -> tuple[Checkpoint, dict[Path, dict[str, Tensor]]]:
    """Return a checkpoint as it is stored at a path, and the shared files that it relies on."""
    run = RunFolder(path.parent)
    if not (run.config.exists() and (path == run.last or (path == run.best and run.is_fold))):
        return checkpoint, {}
    parts = {prefix: tensors for prefix in prefixes if (tensors := _under(prefix, checkpoint))}
    hashes = {prefix: tensors_hash(tensors) for prefix, tensors in parts.items()}
    if hashes and not run.is_fold:  # A callback can change even frozen weights.
        best = read(run.best) if run.best.exists() else {"state_dict": {}}
        hashes = {p: key for p, key in hashes.items() if tensors_hash(_under(p, best)) == key}
    rest = {k: v for k, v in checkpoint["state_dict"].items() if not k.startswith(tuple(hashes))}
    files = {run.frozen(hashes[p])[0]: tensors for p, tensors in parts.items() if run.is_fold}
    return checkpoint | {"state_dict": rest, _KEY: hashes}, files


def made_whole(checkpoint: Checkpoint, path: Path, read: Reader) -> Checkpoint:
    """Put back the weights that `set_aside` has taken out."""
    run = RunFolder(path.resolve().parent)
    for prefix, wanted in checkpoint.pop(_KEY, {}).items():
        tensors, is_hash = {}, re.fullmatch("[0-9a-f]{64}", str(wanted))
        if is_hash and (files := [file for file in run.frozen(wanted) if file.exists()]):
            tensors = _under("", read(files[0]))
        elif run.best.exists():
            tensors = _under(prefix, read(run.best))
        if tensors_hash(tensors) != wanted:
            raise CovnetError(
                f"{path} needs frozen weights that lie in its run's best.ckpt, or in the folder "
                "frozen/ of its cross-validation or ablation. Copy the whole folder, or make one "
                "complete file from the original with `covnet export`."
            )
        checkpoint["state_dict"] |= {prefix + name: tensor for name, tensor in tensors.items()}
    return checkpoint
