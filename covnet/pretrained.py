"""Creating timm models, with errors that name the remedy."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from covnet.errors import CovnetError, suggestion
from covnet.registry import HOW_TO_IMPORT


def create_timm(
    name: str, *, pretrained: bool, weights: str | None = None, **timm_options: Any
) -> nn.Module:
    """Create a timm model. Weights that cannot be had are an error, never a random start.

    Args:
        name: An architecture such as ``resnet18``, which takes timm's default weights, or one
            with a tag such as ``resnet18.a1_in1k``.
        pretrained: Whether to load weights. If false, no file is read and nothing is downloaded.
        weights: A local file that holds the weights, read in place of the download.
        **timm_options: Passed to ``timm.create_model``.

    Raises:
        CovnetError: If timm does not know the name, or the weights cannot be loaded.
    """
    import timm  # Takes seconds, which commands that build no network should not wait for.

    check_timm_name(name)
    if not pretrained:
        return timm.create_model(name, pretrained=False, **timm_options)

    if weights is not None:
        file = Path(weights).expanduser()
        if not file.is_file():
            raise CovnetError(f"The weights file for {name} does not exist: {file}")
        # custom_load would expect the format of the original release, not a state dict.
        overlay = {"file": str(file), "custom_load": file.suffix == ".npz"}
        timm_options["pretrained_cfg_overlay"] = overlay
        problem = f"Could not load {file} as weights for {name}"
        remedy = "Give a state dict of that timm model, as .safetensors or .pth."
    else:
        config = timm.models.get_pretrained_cfg(name)
        remedy = "Set `weights` to a local file, or `pretrained` to false to train from scratch."
        if config is None or not config.has_weights:
            raise CovnetError(f"timm has no pretrained weights for {name}. {remedy}")
        problem = f"Could not download the pretrained weights of {name}"
        remedy = f"Check the connection to huggingface.co. {remedy}"

    try:
        with _unloaded() as missing:
            model = timm.create_model(name, pretrained=True, **timm_options)
        # timm loads leniently when it drops the classifier, so any state dict would seem to fit.
        classifier = getattr(timm.get_pretrained_cfg(name), "classifier", None) or ()
        heads = [classifier] if isinstance(classifier, str) else list(classifier)
        if timm_options.get("features_only") or timm_options.get("num_classes") == 0:
            missing = {key for key in missing if not key.startswith((*heads, "head."))}
        if missing and weights is not None:
            raise ValueError(f"{len(missing)} tensors are missing, such as {min(missing)}")
        return model
    except Exception as error:  # The hub, urllib, torch and safetensors share no base class.
        # Options that the architecture rejects fail here again, as themselves.
        timm.create_model(name, pretrained=False, **timm_options)
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CovnetError(f"{problem} ({cause}). {remedy}") from error


def timm_layout(name: str, **timm_options: Any) -> Any:
    """Create a timm model without memory for its weights, to look at its layers."""
    check_timm_name(name)  # This imports timm, which would fail on the meta device.
    with torch.device("meta"):
        return create_timm(name, pretrained=False, **timm_options)


@contextmanager
def _unloaded() -> Iterator[set[str]]:
    """Collect the tensors that a state dict lacks, for all modules that are made meanwhile."""
    missing: set[str] = set()
    handles = []

    def note(_: nn.Module, keys: Any) -> None:
        missing.update(key for key in keys.missing_keys if not key.endswith("num_batches_tracked"))

    def watch(parent: nn.Module, *_: Any) -> None:
        handles.append(parent.register_load_state_dict_post_hook(note))

    try:
        with register_module_module_registration_hook(watch):
            yield missing
    finally:
        for handle in handles:
            handle.remove()


def check_timm_name(name: str, others: Collection[str] = ()) -> None:
    """Refuse a name that timm lacks, saying which `others` would do as well."""
    import timm

    # Names also come from checkpoints, which must not choose what is downloaded or read.
    if any(character in name for character in ":/\\"):
        raise CovnetError(
            f"Model names with a source or a path are not accepted: {name!r}. "
            "Name a timm architecture, and set `weights` to use a local file."
        )
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        hint = suggestion(architecture.lower(), [*others, *timm.list_models()])
        choices = ", ".join(["a model of timm.list_models()", *others])
        advice = f" {HOW_TO_IMPORT}" * bool(others)
        raise CovnetError(f"There is no model named {name!r}.{hint} Choose {choices}.{advice}")
    tagged = timm.models.get_arch_pretrained_cfgs(architecture)
    if tag and name not in tagged:
        known = ", ".join(tagged) or architecture
        raise CovnetError(f"timm has no weights named {name!r}. Choose from: {known}.")
