"""Batch norm over several GPUs, as a plugin for a Trainer."""

from pytorch_lightning.plugins import LayerSync
from torch import nn

from covnet.errors import CovnetError


class SyncBatchNorm(LayerSync):
    """Synchronises batch norm over all GPUs, in place of the Trainer's `sync_batchnorm=True`.

    That setting uses torch's converter, which drops the activation that timm keeps inside the
    batch norm layers of DenseNet, Inception, EfficientNet and MobileNet.
    """

    def apply(self, model: nn.Module) -> nn.Module:
        """Convert the layers."""
        from timm.layers.norm_act import convert_sync_batchnorm

        converted: nn.Module = convert_sync_batchnorm(model)
        return converted

    def revert(self, model: nn.Module) -> nn.Module:
        """Leave the layers: in eval mode they are plain batch norm."""
        return model


def check_activations(model: nn.Module) -> None:
    """Refuse a model that torch's converter has damaged."""
    if any(type(layer) is nn.SyncBatchNorm and hasattr(layer, "act") for layer in model.modules()):
        raise CovnetError(
            "sync_batchnorm=True has removed this backbone's activations. Build the model again, "
            "and give the Trainer plugins=[covnet.training.SyncBatchNorm()] in its place."
        )
