"""The precision in which descriptors work.

Autocast and TF32 change only matrix products and convolutions, and leave float64 alone. So
descriptors use no convolution and take every matrix product in float64, which makes them
independent of both without touching a global setting.
"""

import torch
from torch import Tensor


def grey_planes(x: Tensor) -> Tensor:
    """Turn ``(B, 1, H, W)`` into contiguous ``(B, H, W)`` of at least float32."""
    return x.squeeze(1).to(torch.promote_types(x.dtype, torch.float32)).contiguous()
