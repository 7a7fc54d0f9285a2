"""The one step that makes slices of any size batchable."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.nn import functional

from covnet.errors import CovnetError
from covnet.imaging.resizing import resize


@dataclass(frozen=True)
class Canvas:
    """The square that every slice is put on before a model sees it.

    Args:
        size: The side of the square, in pixels.
        fit: `stretch` fills the square; `pad` keeps a slice's proportions and centres it on black.
    """

    size: int = 224
    fit: Literal["stretch", "pad"] = "stretch"

    def __post_init__(self) -> None:
        if self.size < 1:
            raise CovnetError(f"The canvas size is {self.size}. Choose a positive one, like 224.")
        if self.fit not in ("stretch", "pad"):
            raise CovnetError(f"The canvas fit is {self.fit!r}. Choose 'stretch' or 'pad'.")

    def __call__(self, slices: Tensor) -> Tensor:
        """Put (N, 1, H, W) slices in [0, 1] on the canvas, as (N, 1, size, size) float32.

        The result lies on whole grey levels k / 255, so that a slice gives the same answer live
        as from a cache of bytes. Gradients pass straight through the rounding.

        Example:
            >>> import torch
            >>> Canvas(4, "pad")(torch.ones(1, 1, 10, 20))[0, 0, :, 0]
            tensor([0., 1., 1., 0.])
        """
        if slices.ndim != 4 or slices.shape[1] != 1 or not slices.is_floating_point():
            raise CovnetError(
                f"Got {slices.dtype} slices of shape {tuple(slices.shape)}. Pass floats in [0, 1] "
                "of shape (N, 1, H, W), as `read_scan(path).slices` are."
            )
        top, left, height, width = self._box(*slices.shape[-2:])
        x = resize(slices.float(), (height, width))
        if (height, width) != (self.size, self.size):
            x = functional.pad(x, (left, self.size - width - left, top, self.size - height - top))
        levels = x.detach().clamp(0, 1).mul_(255).round_().div_(255)
        return levels + (x - x.detach()) if x.requires_grad else levels

    def restore(self, maps: Tensor, shape: tuple[int, int]) -> Tensor:
        """Take (N, C, size, size) float maps back onto the grid of slices of `shape` (H, W)."""
        top, left, height, width = self._box(*shape)
        return resize(maps[..., top : top + height, left : left + width], shape)

    def _box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Where a slice lies on the canvas: top, left, height and width."""
        if self.fit == "stretch":
            return 0, 0, self.size, self.size
        scale = self.size / max(height, width)
        height, width = max(1, round(height * scale)), max(1, round(width * scale))
        return (self.size - height) // 2, (self.size - width) // 2, height, width
