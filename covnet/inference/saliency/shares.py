"""Each branch's part in a decision."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import permutations

import numpy as np
import torch
from torch import Tensor

_MAX_EXACT = 5
_ORDERS = 120


@torch.no_grad()
def shapley_values(blocks: Sequence[Tensor], score: Callable[[list[Tensor]], Tensor]) -> np.ndarray:
    """Divide scores among (B, D) blocks of scaled features, of which zero is the training mean.

    A block's value is what it adds to the score, averaged over the orders in which the blocks
    could replace their means. Beyond five blocks, 120 random orders stand for all. The result has
    the shape of the scores, after a first axis for the blocks.
    """

    @cache
    def with_only(present: frozenset[int]) -> np.ndarray:
        scores = score([block * (at in present) for at, block in enumerate(blocks)])
        return scores.double().numpy(force=True)

    count, rng = len(blocks), np.random.default_rng(0)
    orders = (
        list(permutations(range(count)))
        if count <= _MAX_EXACT
        else [tuple(rng.permutation(count).tolist()) for _ in range(_ORDERS)]
    )
    values = np.zeros((count, *with_only(frozenset()).shape))
    for order in orders:
        steps = [with_only(frozenset(order[:n])) for n in range(count + 1)]
        values[list(order)] += np.diff(steps, axis=0)
    return values / len(orders)
