"""Checkpoint files: tensors and plain data, written atomically and read without running code."""

import io
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from covnet.compat.checkpoints import upgrade
from covnet.errors import CovnetError
from covnet.storage.atomic import atomic_path
from covnet.storage.frozen import Checkpoint, made_whole, set_aside

FORMAT = 4
PREFIX = "model."
"""What the names of a model's tensors start with."""
HEADER = "covnet"
"""The key of the plain data that describes the model."""
# Lightning imports and calls what these keys name, even under `weights_only=True`.
_IMPORTING_KEYS = ("class_path", "_class_path", "_instantiator")


def names_code(value: object) -> bool:
    """Say whether nested data has a key that would make Lightning or jsonargparse import a name."""
    if isinstance(value, dict):
        return any(
            str(key).rpartition(".")[2] in _IMPORTING_KEYS or names_code(inner)
            for key, inner in value.items()
        )
    return isinstance(value, list | tuple) and any(map(names_code, value))


def is_storable(value: object) -> bool:
    """Say whether a checkpoint that holds a value could be read again."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return not names_code(value)


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write a checkpoint, leaving the previous one whole if that fails."""
    checkpoint, shared = set_aside(checkpoint, path, _frozen_prefixes(checkpoint), _read)
    for file, tensors in shared.items():
        if not file.exists():
            _write({HEADER: {"format": FORMAT}, "state_dict": tensors}, file)
    _write(checkpoint, path)


def _frozen_prefixes(checkpoint: Checkpoint) -> list[str]:
    branches = checkpoint.get(HEADER, {}).get("branches", {})
    names = [f"branch_{key}.extractor" for key, branch in branches.items() if branch["frozen"]]
    return [f"{PREFIX}network.{name}." for name in (*names, "unet")]


def _write(checkpoint: Checkpoint, path: Path) -> None:
    buffer = io.BytesIO()  # Writing to a file, torch would hide a full disk behind a RuntimeError.
    torch.save(checkpoint, buffer)
    with atomic_path(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a covnet checkpoint, refusing one that is damaged, foreign, too new or names code."""
    checkpoint = made_whole(_read(path), path, _read)
    try:
        upgrade(checkpoint[HEADER], checkpoint, PREFIX)
    except (KeyError, TypeError, AttributeError) as error:
        raise CovnetError(f"{path} does not describe a whole covnet model: {error!r}") from error
    return checkpoint


def plain_contents(path: Path) -> dict[str, Any]:
    """Return what a torch file holds, without the values of its tensors; nothing if it is none."""
    try:
        contents = torch.load(path, map_location="meta", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError, ValueError):  # Loading it says why.
        return {}
    return contents if isinstance(contents, dict) else {}


def read_history(path: Path) -> list[dict[str, float]]:
    """Return the records of a checkpoint's epochs."""
    return list(plain_contents(path).get("history", ()))


def _read(path: Path) -> dict[str, Any]:
    names_classes = CovnetError(
        f"{path} names Python classes, which a covnet checkpoint never does. It was not loaded, "
        "since that could run their code. Use a checkpoint that covnet wrote."
    )
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not test the archive's checksums.
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise names_classes from None
    except (FileNotFoundError, PermissionError) as error:
        raise CovnetError(f"Cannot read {path}: {error.strerror}.") from error
    except (zipfile.BadZipFile, zlib.error, RuntimeError, OSError, EOFError, ValueError) as error:
        raise CovnetError(
            f"{path} is truncated, damaged or no checkpoint at all. Copy it again, or use the "
            "run's other checkpoint."
        ) from error
    if names_code(checkpoint):
        raise names_classes
    header = checkpoint.get(HEADER) if isinstance(checkpoint, dict) else None
    if not isinstance(header, dict) or not isinstance(header.get("format"), int):
        raise CovnetError(
            f"{path} is not a covnet checkpoint. Pass a run's folder or its best.ckpt; a "
            "backbone's weights go in --model.backbone.weights."
        )
    if header["format"] > FORMAT:
        raise CovnetError(
            f"{path} has format {header['format']}, and this covnet reads up to {FORMAT}. "
            "Upgrade covnet."
        )
    return dict(checkpoint)
