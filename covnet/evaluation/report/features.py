"""What a model uses, as sentences and tables."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from covnet.evaluation.model_use import ModelUse
from covnet.evaluation.report.study import Rows

_LISTED = 5  # features for each class
_NAMED_IN_WORDS = 3
_MIN_AGREEMENT = 0.8


def one_row_per_feature(weights: pd.DataFrame) -> pd.DataFrame:
    """Return `features.csv`: each feature under the class for which its weight is largest.

    With three or more classes, further columns give its weight for each class.
    """
    table = weights.drop_duplicates("feature")
    if weights["class"].nunique() == 1:
        return table
    by_class = weights.pivot_table("weight", "feature", "class", sort=False)
    return table.join(by_class.sort_index(axis=1).add_prefix("weight_"), on="feature")


def in_words(weights: pd.DataFrame) -> list[str]:
    """Say for each class which features speak for it most, among those on which the folds agree."""
    steady = weights[
        weights["sign_agreement"].fillna(1).ge(_MIN_AGREEMENT) & weights["weight"].ne(0)
    ]
    sentences = []
    for name, rows in steady.groupby("class"):
        # Features with one meaning, such as those of several scales, are named once.
        first = rows.drop_duplicates("meaning")[:_NAMED_IN_WORDS]
        signs = [
            f"{'more' if weight > 0 else 'less'} of “{meaning}”"
            for meaning, weight in zip(first["meaning"], first["weight"], strict=True)
        ]
        sentences.append(f"The model leans to {name} with {'; '.join(signs)}.")
    return sentences


def largest_weights(weights: pd.DataFrame) -> Rows:
    """Return the table of each class's largest weights, or nothing if no feature has a name."""
    if weights.empty:
        return []
    rows = [["class", "feature", "weight", "SD over folds", "folds with this sign"]]
    largest = weights.groupby("class").head(_LISTED).sort_values("class", kind="stable")
    for row in largest.to_dict("records"):
        spread = [f"{row['sd']:.3f}", f"{row['sign_agreement']:.0%}"]
        rows.append([row["class"], row["feature"], f"{row['weight']:+.3f}", *spread])
    return [row[:3] for row in rows] if weights["sd"].isna().all() else rows


def branches(uses: Sequence[ModelUse]) -> Rows:
    """Return the table of the branches' shares and weights, or nothing if there is one branch."""
    if not uses or len(uses[0]["shares"]) < 2:
        return []
    rows = [["branch", "share", "weight in the recipe", "factor chosen by the head"]]
    for key, weight in uses[0]["branch_weights"].items():
        shares = [use["shares"][key] for use in uses]
        spread = f" ({min(shares):.0%} to {max(shares):.0%})" * (len(uses) > 1)
        factors = [use["branch_factors"][key] for use in uses if use["branch_factors"]]
        rows.append([key, f"{np.mean(shares):.0%}{spread}", f"{weight:g}", _by_fold(factors)])
    return rows if rows[1][-1] else [row[:-1] for row in rows]


def penalty(uses: Sequence[ModelUse]) -> str:
    """Return the head's L2 penalty in each fold, or nothing if it has none."""
    return _by_fold([use["penalty"] for use in uses if use["penalty"] is not None])


def _by_fold(values: Sequence[float]) -> str:
    texts = [f"{value:.2g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else ", ".join(texts)
