"""What a model uses: each branch's share in its answers, and the weights of a linear head."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypedDict

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from covnet.inference.predictor import Predictor
from covnet.inference.saliency.shares import shapley_values
from covnet.inference.table import ranked_classes
from covnet.models import FusionNetwork
from covnet.models.branch import Branch
from covnet.models.clinical import Clinical
from covnet.models.scaling import Scaler
from covnet.process import ranks

_EXPLAINED_SLICES = 500
Blocks = dict[str, Tensor]
"""Each branch's scaled (B, D) features, as the fusion gets them."""


class Feature(TypedDict):
    """A named feature of a linear head.

    Attributes:
        branch: The branch that gives it.
        meaning: What it measures, in plain words.
        weights: For the positive class, or for each of three or more, how much the class's
            calibrated log-odds rise when the feature rises by one standard deviation of the
            training set.
    """

    branch: str
    meaning: str
    weights: list[float]


class ModelUse(TypedDict):
    """What one trained network uses. A cross-validation has one for each fold.

    Attributes:
        shares: Each branch's mean absolute Shapley value over the test slices, as a share of all.
        branch_weights: Each branch's `weight` setting.
        branch_factors: The factor on each branch that the head's own search chose, if it has one.
        penalty: The L2 penalty of a logistic head.
        features: The named features, if the head is linear.
    """

    shares: dict[str, float]
    branch_weights: dict[str, float]
    branch_factors: dict[str, float]
    penalty: float | None
    features: dict[str, Feature]


@contextmanager
def watching(model: Predictor, slices: int) -> Iterator[list[ModelUse]]:
    """Watch a model predict that many slices, and fill the list with what each network uses.

    Features of trained backbones are not cached, so a second pass would double the cost of testing.
    Of a large test set, every n-th slice is explained.
    """
    stride, uses = -(-slices // _EXPLAINED_SLICES), list[ModelUse]()
    seen: list[list[Blocks]] = [[] for _ in model.networks]
    counts = [0] * len(seen)

    def keep(number: int, _: nn.Module, arguments: tuple[Blocks]) -> None:
        (blocks,), first = arguments, -counts[number] % stride
        seen[number].append({key: b[first::stride].float().cpu() for key, b in blocks.items()})
        counts[number] += len(next(iter(blocks.values())))

    hooks = [
        network.fusion.register_forward_pre_hook(partial(keep, number))
        for number, network in enumerate(model.networks)
    ]
    try:
        yield uses
    finally:
        for hook in hooks:
            hook.remove()
    by_rank = ranks.gather(seen)
    for number, network in enumerate(model.networks):
        batches = [batch for share in by_rank for batch in share[number]]
        blocks = {key: torch.cat([b[key] for b in batches]).to(model.device) for key in batches[0]}
        uses.append(_use_of(network, blocks, model.calibrations[number].slope))


@torch.no_grad()
def _use_of(network: FusionNetwork, blocks: Blocks, calibration_slope: float) -> ModelUse:
    factors = getattr(network.head, "branch_factors", torch.empty(0)).tolist()
    penalty = getattr(network.head, "penalty", None)
    return ModelUse(
        shares=_shares(network, blocks),
        branch_weights={key: branch.spec.weight for key, branch in network.branches.items()},
        branch_factors=dict(zip(network.branches, factors, strict=False)),
        penalty=float(penalty) if isinstance(penalty, Tensor) else None,
        features=_linear_features(network, blocks, calibration_slope),
    )


def _shares(network: FusionNetwork, blocks: Blocks) -> dict[str, float]:
    if len(blocks) == 1:
        return dict.fromkeys(blocks, 1.0)

    def centred_logits(present: list[Tensor]) -> Tensor:
        logits = network.decide(network.fusion(dict(zip(blocks, present, strict=True)))).logits
        return logits - logits.mean(1, keepdim=True)

    sizes = np.abs(shapley_values(list(blocks.values()), centred_logits)).mean((1, 2))
    return dict(zip(blocks, (sizes / max(sizes.sum(), 1e-30)).round(4).tolist(), strict=True))


def feature_names(key: str, branch: Branch) -> list[tuple[str, str] | None]:
    """Return the name and the meaning of each feature that a branch passes on, or else None.

    A CNN's features have no names. Neither have the places that a column leaves empty.
    """
    extractor, named = branch.extractor, list[tuple[str, str] | None]([None] * branch.features)
    if isinstance(extractor, Clinical):
        width = extractor.features // len(extractor.columns)
        for at, (column, encoding) in enumerate(extractor.encodings.items()):
            values = encoding["categories"]
            names = [column] if values is None else [f"{column} = {value}" for value in values]
            named[at * width : at * width + len(names)] = zip(names, names, strict=True)
    elif short_names := getattr(extractor, "canvas_names", getattr(extractor, "names", None)):
        full_names = [f"{key}_{name}" for name in short_names]
        meanings = getattr(extractor, "meanings", full_names)
        if branch.spec.region in ("lungs", "lesions"):
            meanings = [
                text.replace("the region", f"the {branch.spec.region}") for text in meanings
            ]
        named = list(zip(full_names, meanings, strict=True))
    return [named[at] for at in _kept(branch).tolist()]


def _kept(branch: Branch) -> Tensor:
    return torch.as_tensor(getattr(branch.selection, "kept", torch.arange(branch.features)))


def feature_counts(network: FusionNetwork) -> dict[str, int]:
    """Return the number of features of each branch, without the places that columns leave empty."""
    return {
        key: sum(map(bool, feature_names(key, branch))) if key in network.clinical else branch.kept
        for key, branch in network.branches.items()
    }


def _coefficients(network: FusionNetwork) -> Tensor | None:
    """Return a linear head's (ranked classes, features) coefficients, or None for another head."""
    head = network.head
    coefficients = getattr(head, "coefficients", None)
    if isinstance(head, nn.Sequential) and len(head) == 1 and isinstance(head[0], nn.Linear):
        coefficients = head[0].weight
    if not (isinstance(coefficients, Tensor) and network.is_concatenated):
        return None
    weights = float(getattr(head, "inverse_temperature", 1)) * _against_rest(coefficients)
    if (correction := network.correction) is None:
        return weights
    return correction.slope * weights + _against_rest(correction.weights)


def _against_rest(coefficients: Tensor) -> Tensor:
    if len(coefficients) == 2:
        return coefficients[1:] - coefficients[:1]
    return coefficients if len(coefficients) == 1 else coefficients - coefficients.mean(0)


def _linear_features(
    network: FusionNetwork, blocks: Blocks, calibration_slope: float
) -> dict[str, Feature]:
    if (coefficients := _coefficients(network)) is None:
        return {}
    # Folds choose penalties that differ a hundredfold. Only calibration puts them on one scale.
    deviations = torch.cat(_deviations(network, blocks))
    weights = (calibration_slope * coefficients * deviations).T.tolist()
    names = [(key, name) for key, b in network.branches.items() for name in feature_names(key, b)]
    return {
        name[0]: Feature(branch=key, meaning=name[1], weights=[round(w, 6) for w in by_class])
        for (key, name), by_class in zip(names, weights, strict=True)
        if name is not None
    }


def _deviations(network: FusionNetwork, blocks: Blocks) -> list[Tensor]:
    """Return the standard deviation of the head's inputs in the training set, for each branch.

    A branch without scaling has not recorded it, so the test slices stand in.
    """
    raised = {}
    for key, branch in network.branches.items():
        raised[key] = blocks[key].new_zeros(1, branch.features)
        if isinstance(branch.scaler, Scaler):
            raised[key][0, _kept(branch)] = branch.scaler.mean + branch.scaler.variance.sqrt()
    scaled = network.blocks(raised)
    return [
        scaled[key][0] if isinstance(branch.scaler, Scaler) else blocks[key].std(0, correction=0)
        for key, branch in network.branches.items()
    ]


def feature_weights(uses: Sequence[ModelUse], classes: Sequence[str]) -> pd.DataFrame:
    """Return a row for each named feature and ranked class, with the largest weights first.

    `weight` is the mean over the folds, in which a fold that lacks the feature counts as 0. `sd` is
    the standard deviation over the folds, and `sign_agreement` the share with the mean's sign.
    """
    features: Mapping[str, Feature] = {n: f for use in uses for n, f in use["features"].items()}
    ranked = list(ranked_classes(classes))
    weights = np.zeros((len(uses), len(features), len(ranked)))
    places = {name: at for at, name in enumerate(features)}
    for fold, use in zip(weights, uses, strict=True):
        for name, feature in use["features"].items():
            fold[places[name]] = feature["weights"]
    mean, unknown = weights.sum(0).ravel() / max(len(uses), 1), len(uses) < 2
    by_fold = weights.reshape(len(uses), len(mean))
    table = pd.DataFrame(
        [(name, f["branch"], f["meaning"], c) for name, f in features.items() for c in ranked],
        columns=["feature", "branch", "meaning", "class"],
    ).assign(
        weight=mean,
        sd=np.nan if unknown else by_fold.std(0, ddof=1),
        sign_agreement=np.nan if unknown else (by_fold * mean > 0).mean(0),
    )
    return table.sort_values("weight", key=abs, ascending=False, kind="stable", ignore_index=True)
