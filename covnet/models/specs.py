"""Plain data that describes a network. Recipes set it, and checkpoints store it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from covnet.errors import CovnetError
from covnet.imaging import Canvas
from covnet.segmentation import UNetSpec


@dataclass(frozen=True)
class BranchSpec:
    """A region, a size, an extractor and a scaling.

    Args:
        name: The extractor: a descriptor (hu, hog, lbp, daisy, sfta, surf, nhr), small_cnn,
            norm_vgg16 or any timm model. By default the branch's own name.
        options: Keyword arguments of a descriptor, or of your own extractor.
        pretrained: Start a timm model from its pretrained weights.
        weights: A local file with those weights, in place of the download.
        frozen: Keep the extractor's weights as they are, and cache its features.
        pooling: How a CNN's last feature map becomes a vector. `auto` flattens for VGG and
            small_cnn, and takes the architecture's own pooling for the rest.
        region: What the extractor sees; the rest of the slice is black.
        mask: How the lungs are found. Lesions always come from the U-Net.
        size: The side in pixels that the extractor sees. By default the canvas's.
        scaling: `standard` standardises each feature. `block` centres each and divides all by one
            number, which keeps rarely active features small. `auto` is `block` for a CNN.
    """

    name: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    pretrained: bool = True
    weights: str | None = None
    frozen: bool = False
    pooling: Literal["auto", "avg", "flatten"] = "auto"
    region: Literal["slice", "lungs", "lesions"] = "slice"
    mask: Literal["threshold", "fuzzy", "unet"] = "threshold"
    size: int | None = None
    scaling: Literal["auto", "standard", "block", "none"] = "auto"

    @property
    def needs_unet(self) -> bool:
        """Whether the region comes from a U-Net."""
        return self.region == "lesions" or (self.region == "lungs" and self.mask == "unet")


@dataclass(frozen=True)
class HeadSpec:
    """The fully connected head.

    Args:
        hidden: The width of each hidden layer.
        dropout: The dropout after each hidden layer.
        l2: The weight of a penalty on the head's squared weights.
    """

    hidden: list[int] = field(default_factory=lambda: [100])
    dropout: float = 0.5
    l2: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.dropout < 1 or self.l2 < 0 or min(self.hidden, default=1) < 1:
            raise CovnetError("model.head needs widths above 0, dropout in [0, 1) and l2 from 0.")


@dataclass(frozen=True)
class WindowSpec:
    """Where a learnable intensity window starts, on the slices' scale of 0 to 1.

    Args:
        center: The grey that maps to 0.5.
        width: The range of greys that the slope at the centre would spread from 0 to 1.
    """

    center: float = 0.5
    width: float = 1.0

    def __post_init__(self) -> None:
        if self.width <= 0:
            raise CovnetError("model.window.width must be above 0.")


@dataclass(frozen=True)
class NetworkSpec:
    """A whole fusion network.

    Attributes:
        classes: The class names, in the order of the logits. A binary task's positive is last.
        branches: The branches by name, in the order in which their features are concatenated.
        canvas: The size and fit of the slices.
        head: The classifier.
        window: A learnable window ahead of all branches.
        unet: The U-Net behind any region that needs one.
        unet_canvas: That U-Net's own canvas.
    """

    classes: list[str]
    branches: dict[str, BranchSpec]
    canvas: Canvas = field(default_factory=Canvas)
    head: HeadSpec = field(default_factory=HeadSpec)
    window: WindowSpec | None = None
    unet: UNetSpec | None = None
    unet_canvas: Canvas | None = None
