"""`covnet features`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from covnet.config.merging import Overrides, Source
from covnet.config.settings import Settings
from covnet.data.intake import Reading
from covnet.data.items import Item
from covnet.descriptors import DESCRIPTORS
from covnet.errors import CovnetError
from covnet.inference.checkpoints import load
from covnet.inference.inputs import for_each_scan, read_chest
from covnet.inference.loop import scan_batches
from covnet.inference.predictor import Predictor, needs_of
from covnet.inference.runtime import Runtime
from covnet.models.backbones import PretrainedCNN
from covnet.models.branch import Branch
from covnet.storage.tables import write_csv
from covnet.training import Classifier

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Features:
    """The result of `features`.

    Attributes:
        slices: A row per slice, with `path`, `slice` and a column for each feature. A branch's
            features are NaN in a slice that lacks its region.
        failures: A message for each input that gave no rows.
    """

    slices: pd.DataFrame
    failures: list[str]


def features(
    run: str | Path | None,
    *inputs: str | Path,
    configs: Sequence[Source] = (),
    overrides: Overrides = (),
    out: str | Path | None = None,
    orientation: str | None = None,
    accelerator: str = "auto",
    precision: str | None = "32-true",
) -> Features:
    """Compute every branch's features of each slice, before any selection or scaling.

    The values are those that a model sees, from the windowed and resized slice. `radiomics`
    measures in Hounsfield units.

    Args:
        run: A run or a checkpoint; or None, to take the branches of a recipe.
        *inputs: Files and folders.
        configs: That recipe, and any overlays.
        overrides: Its settings by dotted key.
        out: A new CSV file for the table.
        orientation: The directions of the axes, for volumes whose header states none.
        accelerator: `auto`, `cpu` or `gpu`.
        precision: By default full precision, as statistics should not depend on the hardware.
    """
    if (run is None) == (not configs) or (run is not None and overrides):
        raise CovnetError("Give either a run, or a recipe with --config and its settings.")
    target = None if out is None else Path(out).expanduser()
    if target is not None and target.exists():
        raise CovnetError(f"{out} already exists. Choose another --out.")
    model = _untrained(configs, overrides) if run is None else load(run)
    if not isinstance(model, Predictor):
        raise CovnetError(f"{run} is a U-Net. `covnet segment` gives its measurements.")
    branches = {k: b for k, b in model.network.branches.items() if not b.spec.columns}
    if not branches:
        raise CovnetError("The model has only branches over columns, so it extracts no features.")
    if len(model.networks) > 1 and (per_fold := branches.keys() - model.common_branches):
        raise CovnetError(
            f"Each fold has its own {min(per_fold)!r}. Choose one, such as {run}/fold-0."
        )
    names = [name for key, branch in branches.items() for name in _names(key, branch)]
    runtime = Runtime.choose(accelerator, precision or "32-true")
    runtime.place(model.eval())

    def extract(slices: Tensor, masks: dict[str, Tensor], *_: object) -> dict[str, Tensor]:
        by_branch = model.network.extract(slices, list(branches), masks)
        return {key: _only_with_region(by_branch[key], branches[key], masks) for key in branches}

    def describe(item: Item, read: Reading) -> pd.DataFrame:
        scan, blocks = read.scan, []
        for batch in scan_batches(model, scan.slices, read.masks, {}, runtime):
            by_branch = runtime.apply(extract, batch)
            blocks.append(torch.cat([values.cpu() for values in by_branch.values()], 1))
        rows = pd.DataFrame({"path": str(item.source.path), "slice": range(len(scan.slices))})
        return rows.join(pd.DataFrame(torch.cat(blocks).numpy(), columns=names))

    needs = replace(needs_of(model), open_lungs="all", any_window=True)
    read = partial(read_chest, needs=needs, orientation=orientation, choose=False)
    outcome = for_each_scan(inputs, read, describe)
    table = pd.concat(
        outcome.results or [pd.DataFrame(columns=["path", "slice", *names])], ignore_index=True
    )
    if target is not None and outcome.results:
        write_csv(target, table)
    outcome.raise_if_stopped(outcome.results and target)
    return Features(table, outcome.failures)


def _only_with_region(values: Tensor, branch: Branch, masks: dict[str, Tensor]) -> Tensor:
    """Replace the (B, D) features of each slice that lacks the branch's region with NaN."""
    spec = branch.spec
    # A branch that pools inside the lungs, or describes the lesion map, needs lungs too.
    roles = ["lungs"] if spec.region == "outside_lungs" else ["region", "lungs"]
    present = [masks[spec.masks[role]].flatten(1).any(1) for role in roles if role in spec.masks]
    if branch.takes_mask and branch.name in DESCRIPTORS:
        # These give only zeros for a region that is too small, such as one without a pixel pair.
        present.append(values.abs().amax(1) > _ROUNDING)
    for has_region in present:
        values = values.where(has_region[:, None], torch.nan)
    return values


def _names(key: str, branch: Branch) -> list[str]:
    names = getattr(branch.extractor, "names", range(1, branch.features + 1))
    return [f"{key}_{name}" for name in getattr(branch.extractor, "canvas_names", names)]


def _untrained(configs: Sequence[Source], overrides: Overrides) -> Predictor:
    settings = Settings(configs, overrides)
    if settings.task is not Classifier:
        raise CovnetError("That recipe trains a U-Net, which has no features to list.")
    options = {k: v for k, v in settings.model.items() if k not in ("head", "pretrain", "window")}
    with torch.random.fork_rng(devices=[]):
        model = Classifier(["a", "b"], **options, intake=settings.data.intake).model
    for key, branch in model.network.branches.items():
        has_download = branch.is_own or isinstance(branch.extractor, PretrainedCNN)
        from_scratch = not (has_download and branch.spec.pretrained)
        if branch.has_weights and from_scratch and not branch.spec.weights:
            raise CovnetError(
                f"The branch {key!r} has random weights until it is trained. Give a run, or drop "
                "that branch."
            )
    return model
