"""Backbones, branches, heads and the fusion network, in plain torch."""

from covnet.models.network import FusionNetwork
from covnet.models.specs import BranchSpec, HeadSpec, NetworkSpec, WindowSpec

__all__ = ["BranchSpec", "FusionNetwork", "HeadSpec", "NetworkSpec", "WindowSpec"]
