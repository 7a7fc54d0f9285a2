"""Weights from a user's file or from an earlier run. They are all loaded, or refused."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from covnet.errors import CovnetError
from covnet.segmentation import builtin_masker
from covnet.segmentation.inference.weights_file import BUILTIN_VERSION, builtin_weights
from covnet.storage.checkpoint import HEADER, PREFIX, plain_contents, read_checkpoint
from covnet.storage.frozen import tensors_hash, tensors_under
from covnet.storage.run_folder import RunFolder


def weights_hash(module: nn.Module) -> str:
    """Return a hash of a module's tensors."""
    return tensors_hash(module.state_dict())


def is_builtin(unet: nn.Module) -> bool:
    """Say whether a U-Net has any version of the weights that ship with covnet."""
    versions = (builtin_masker(builtin_weights(n)).unet for n in range(1, BUILTIN_VERSION + 1))
    return weights_hash(unet) in map(weights_hash, versions)


def is_covnets(weights: str) -> bool:
    """Say whether `weights` names a covnet run or checkpoint, and not a plain state dict."""
    path = Path(weights).expanduser()
    return path.is_dir() or HEADER in plain_contents(path)


def read_state(weights: str) -> dict[str, Tensor]:
    """Read a state dict from a .safetensors or .pth file, without running any code in it."""
    from timm.models import load_state_dict

    if not (path := Path(weights).expanduser()).is_file():
        raise CovnetError(f"The weights file does not exist: {path}")
    try:
        return dict(load_state_dict(str(path)))
    except Exception as error:  # torch, pickle and safetensors share no base class
        cause = str(error).strip().partition("\n")[0][:160]
        raise CovnetError(f"Could not load {path} as a state dict ({cause}).") from error


def _part_of(weights: str, prefix: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    checkpoint = read_checkpoint(RunFolder.checkpoint_of(weights))
    return checkpoint[HEADER], tensors_under(PREFIX + prefix, checkpoint["state_dict"])


def branch_state(weights: str, key: str, name: str) -> dict[str, Tensor]:
    """Return the weights of an extractor in a covnet run: in the branch `key`, if it is there."""
    header, tensors = _part_of(weights, "network.branch_")
    names = {k: (b["name"] or k).partition(".")[0] for k, b in header.get("branches", {}).items()}
    holders = [k for k in names if names[k] == name.partition(".")[0]]
    if not holders:
        other = "the mean of several folds" if "folds" in header else "a U-Net alone"
        held = ", ".join(names.values()) or other
        raise CovnetError(f"Could not load {weights} as weights for {name}: it holds {held}.")
    return tensors_under(f"{key if key in holders else holders[0]}.extractor.", tensors)


def unet_state(weights: str) -> dict[str, Tensor]:
    """Return the weights of the U-Net in a covnet run."""
    return _part_of(weights, "unet.")[1]


def load_all(module: nn.Module, state: Mapping[str, Tensor], weights: str, name: str) -> None:
    """Fill every tensor of a module, or refuse. Tensors of layers that it lacks are passed over."""

    def spelt(key: str) -> str:  # timm renames layers when it drops a model's last stages.
        return key.replace("_", ".").replace("model.model.", "model.")

    offered = {spelt(key): tensor for key, tensor in state.items()}
    wanted = module.state_dict()
    taken = {
        key: match
        for key, tensor in wanted.items()
        if (match := offered.get(spelt(key))) is not None and match.shape == tensor.shape
    }
    if missing := [k for k in wanted if k not in taken and not k.endswith("num_batches_tracked")]:
        raise CovnetError(
            f"Could not load {weights} as weights for {name}: {len(missing)} of {len(wanted)} "
            f"tensors are missing or have another shape, such as {missing[0]}. Give weights of the "
            "same architecture and size."
        )
    module.load_state_dict(wanted | taken)
