"""Plain data that describes a network. Recipes set it, and checkpoints store it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from covnet import registry
from covnet.errors import CovnetError
from covnet.imaging import Canvas
from covnet.segmentation import UNetSpec

Pooling = Literal["auto", "avg", "flatten", "stages", "lungs", "lesions", "logits"]
Region = Literal["auto", "slice", "lungs", "lung_box", "lesions", "outside_lungs"]
OF_STAGES = ("stages", "lungs", "lesions")
"""The poolings that take several stages."""
FROM_EARLIER_STAGE = "<earlier stage>"
"""The `weights` of a backbone that an earlier stage of its run is going to train."""


@dataclass(frozen=True)
class BranchSpec:
    """A region, a size, an extractor and a scaling.

    Args:
        name: The extractor: a descriptor (texture, glcm, first_order, hu, hog, lbp, daisy, sfta,
            surf, nhr), lesion_map, small_cnn, norm_vgg16, googlenet, shufflenet, any timm model,
            or one that you have registered. By default the branch's own name.
        columns: Make this a branch over these columns of the label table, such as age and sex. A
            `*` stands for any text.
        options: Keyword arguments of the extractor, or of `timm.create_model`.
        pretrained: Start a timm model from its pretrained weights.
        weights: A local file or a covnet run to take the weights from, in place of the download.
        frozen: Keep the extractor's weights as they are, and cache its features.
        trained_stages: Train only this many of a timm model's last stages, or blocks.
        pooling: How a CNN's last feature map becomes a vector. `auto` flattens for VGG and
            small_cnn, and takes the architecture's own pooling for the rest. `stages` takes the
            mean and the maximum of several stages of a timm model, and `lungs` their mean and
            deviation inside the lungs. `lesions` takes their mean, or weights a descriptor's
            votes, by the lesion map. `logits` takes a pretrained model's class scores.
        stages: Which stages, or blocks of a transformer, counted from 0 or back from -1.
        lung_pooling: Pool those stages inside the lungs as well. `as_seen` looks for the lungs in
            the branch's own view, as models of format 1 did.
        region: What the extractor sees. Around lungs and lesions the slice is black, unless the
            extractor takes their mask. `lung_box` is the slice cropped to the lungs.
            `outside_lungs` blanks the lungs and all between them, as a control. `auto` is the
            extractor's own choice, or else the slice.
        mask: How the lungs are found; `auto` as above, or else by threshold. Lesions come from
            the U-Net, unless this is `given`, which takes the masks that come with the scans.
        size: The side in pixels that the extractor sees. By default the canvas's.
        scaling: `standard` standardises each feature. `block` centres each and divides all by one
            number, which keeps rarely active features small. `auto` is `block` for a CNN's last
            map, and otherwise `standard`.
        keep: Keep only this many features, those of highest entropy over the training set.
        weight: A factor on the variance of the scaled features.
    """

    name: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    pretrained: bool = True
    weights: str | None = None
    frozen: bool = False
    pooling: Pooling = "auto"
    stages: list[int] = field(default_factory=lambda: [-3, -2, -1])
    lung_pooling: bool | Literal["as_seen"] = False
    region: Region = "auto"
    mask: Literal["auto", "threshold", "fuzzy", "unet", "given"] = "auto"
    size: int | None = None
    scaling: Literal["auto", "standard", "block", "none"] = "auto"
    keep: int | None = None
    weight: float = 1.0
    columns: list[str] = field(default_factory=list)
    trained_stages: int | None = None

    def __post_init__(self) -> None:
        if self.weight <= 0 or not self.stages:
            raise CovnetError("A branch needs a weight above 0, and at least one of its stages.")
        if self.lung_pooling and self.pooling != "stages":
            raise CovnetError(
                "lung_pooling needs `pooling: stages`. Change that, or set the branch's "
                "lung_pooling to false."
            )

    @property
    def is_pretrained(self) -> bool:
        """Whether the extractor's weights are loaded, if it has any."""
        return self.pretrained or self.weights is not None

    @property
    def masks(self) -> dict[str, str]:
        """The name of each mask that the branch uses, by its role.

        Call `under` before this, as it fills in the name, the region and the source of the masks.
        """
        lesions = "given" if self.mask == "given" else "unet"
        if self.columns:
            return {}
        if self.region == "outside_lungs":
            return {"region": f"{self.mask}/field"}
        masks = {}
        if self.region != "slice":
            of_lesions = self.region == "lesions"
            masks["region"] = f"{lesions}/lesions" if of_lesions else f"{self.mask}/lungs"
        if self.lung_pooling is True or self.pooling == "lungs":
            masks["lungs"] = f"{self.mask}/lungs"
        if self.pooling == "lesions":
            masks["lesion_score"] = f"{lesions}/lesion_score"
        extractor = registry.parts("extractor").get(str(self.name))
        return masks | {role: f"{lesions}/{role}" for role in getattr(extractor, "input_masks", ())}

    @property
    def needs_unet(self) -> bool:
        """Whether any of its masks comes from a U-Net."""
        return any(name.startswith("unet/") for name in self.masks.values())

    def under(self, key: str) -> "BranchSpec":
        """Return the settings of the branch of a key, with its name, region and mask settled."""
        name = self.name or key
        if name == "clinical" and not self.columns and name not in registry.parts("extractor"):
            raise CovnetError(
                f"Name the branch's inputs, as in --model.branches.{key}.columns=[age,sex]."
            )
        usual: dict[str, Any] = {"region": "slice", "mask": "threshold"}
        usual |= getattr(registry.parts("extractor").get(name), "branch_defaults", {})
        return replace(
            self, name=name, **{k: v for k, v in usual.items() if vars(self)[k] == "auto"}
        )


@dataclass(frozen=True)
class HeadSpec:
    """The classifier over the branches' features.

    Args:
        kind: fc, which is trained with the branches; logistic, svm, linear_svm, knn, adaboost,
            bagging or rusboost, which are fitted once over fixed features; attention, which is
            fitted to whole scans; or one that you have registered.
        hidden: fc: the width of each hidden layer.
        dropout: fc: the dropout after each hidden layer.
        l2: fc, logistic and attention: the weight of a penalty on the squared weights. At 0,
            logistic chooses it and the branches' weights by folds of whole patients, and
            attention takes 1e-3.
        c: SVMs: the cost of a margin violation.
        gamma: svm: the kernel's gamma, as a multiple of scikit-learn's default. Less is smoother.
        neighbours: knn: the number of neighbours that vote.
        trees: Tree ensembles: the number of trees.
        splits: Tree ensembles: the most splits in a tree. By default 877 for bagging, else 20.
        rate: Boosting: the learning rate.
        tolerance: logistic: keep a stronger penalty, and the branches' own weights, unless others
            gain more than this many standard errors. 1 suits a model for other hospitals.
        options: Keyword arguments of your own head.
    """

    kind: str = "fc"
    hidden: list[int] = field(default_factory=lambda: [100])
    dropout: float = 0.5
    l2: float = 0.0
    c: float = 1.0
    gamma: float = 1.0
    neighbours: int = 1
    trees: int = 30
    splits: int | None = None
    rate: float = 0.1
    options: dict[str, Any] = field(default_factory=dict)
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        if (
            not 0 <= self.dropout < 1
            or min(self.l2, self.tolerance) < 0
            or min(self.hidden, default=1) < 1
        ):
            raise CovnetError(
                "model.head needs widths above 0, dropout in [0, 1), and l2 and tolerance from 0."
            )
        if min(self.c, self.gamma, self.neighbours, self.trees, self.splits or 1, self.rate) <= 0:
            raise CovnetError(
                "model.head needs c, gamma, neighbours, trees, splits and rate above 0."
            )


@dataclass(frozen=True)
class WindowSpec:
    """Where a learnable intensity window starts, on the slices' scale of 0 to 1.

    Args:
        center: The grey level that maps to 0.5.
        width: The range of grey levels that the slope at the centre would spread from 0 to 1.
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
        branches: The branches by name, in the order in which their features are fused.
        canvas: The size and fit of the slices.
        head: The classifier.
        window: A learnable window ahead of all branches.
        unet: The U-Net behind any region that needs one.
        unet_canvas: That U-Net's own canvas.
        unet_scout: The size in pixels of that U-Net's first pass, which finds the lungs.
        shared: For each branch that uses another's backbone, that branch. By default, frozen
            timm models with the same weights and view are shared.
        fusion: The name of what joins the branches' features.
        is_corrected: Whether a linear correction follows the head, as `covnet.adapt` fits it.
    """

    classes: list[str]
    branches: dict[str, BranchSpec]
    canvas: Canvas = field(default_factory=Canvas)
    head: HeadSpec = field(default_factory=HeadSpec)
    window: WindowSpec | None = None
    unet: UNetSpec | None = None
    unet_canvas: Canvas | None = None
    unet_scout: int | None = None
    shared: dict[str, str] | None = None
    fusion: str = "concat"
    is_corrected: bool = False
