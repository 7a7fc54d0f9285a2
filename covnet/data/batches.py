"""From a cohort's rows to batches, in the same order on any number of devices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler, TensorDataset

from covnet.data.cohort import Cohort
from covnet.data.given_masks import KINDS
from covnet.data.needs import Augment, Needs
from covnet.data.store.masks import MaskCache
from covnet.process import ranks


class Batch(NamedTuple):
    """Slices with all that is known of them.

    Attributes:
        rows: Their rows in the cohort. An array, so that it stays on the CPU.
        slices: (B, 1, S, S) in [0, 1].
        labels: (B,) class numbers.
        masks: (B, 1, S, S) in [0, 1] for each mask that the model asks for.
        columns: (B,) text for each of the dataset's other columns.
        features: (B, D) for each branch whose features are already known.
    """

    rows: np.ndarray
    slices: Tensor
    labels: Tensor
    masks: dict[str, Tensor]
    columns: dict[str, np.ndarray]
    features: dict[str, Tensor]

    @property
    def inputs(self) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor], dict[str, np.ndarray]]:
        """The slices, masks, features and columns, as a network's `classify` takes them."""
        return self.slices, self.masks, self.features, self.columns

    def on(self, device: torch.device) -> "Batch":
        """Return the batch with its tensors on a device."""
        masks, features = (
            {name: values.to(device) for name, values in group.items()}
            for group in (self.masks, self.features)
        )
        slices, labels = self.slices.to(device), self.labels.to(device)
        return Batch(self.rows, slices, labels, masks, self.columns, features)


def derived_seed(*place: int) -> int:
    """Return a seed that depends on a run's seed and a place in the run, and on nothing else."""
    return int(np.random.SeedSequence(place).generate_state(1)[0])


class Batcher:
    """Maps rows of a cohort to a batch, with the masks that a model needs.

    Args:
        cohort: The slices.
        needs: What the model asks for.
        rows: The rows whose masks are computed at once, if the cache lacks them.
    """

    def __init__(self, cohort: Cohort, needs: Needs, rows: Sequence[int] = ()) -> None:
        self.cohort, self.labels, self.augment = cohort, cohort.labels, needs.augment
        self.columns = {str(name): values.to_numpy() for name, values in cohort.columns.items()}
        self.masks = None
        if needs.masks is not None and needs.masks.names:
            self.masks = MaskCache(cohort, needs.masks, rows)

    def __call__(
        self, rows: Sequence[int], seed: int | None = None, *, pixels: bool = True
    ) -> Batch:
        """Return the rows as they are or, given a seed, as one random view."""
        places, labels = np.array(rows), self.labels[list(rows)]
        columns = {name: values[places] for name, values in self.columns.items()}
        if not pixels:
            return Batch(places, torch.empty(len(rows), 1, 0, 0), labels, {}, columns, {})
        slices, *given = self.cohort.layers(rows).split(1, 1)
        masks = self.masks.of(rows) if self.masks else dict(zip(KINDS, given, strict=False))
        if seed is not None and self.augment is not None:
            slices, masks = _augmented(self.augment, slices, masks, seed)
        return Batch(places, slices.contiguous(), labels, masks, columns, {})


@torch.no_grad()
def _augmented(
    augment: Augment, slices: Tensor, masks: dict[str, Tensor], seed: int
) -> tuple[Tensor, dict[str, Tensor]]:
    stacked = torch.cat([slices[:, :0], *masks.values()], 1)
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(seed)
        slices, stacked = augment(slices, stacked)
    moved = {name: stacked[:, [at]] for at, name in enumerate(masks)}
    return slices.clamp(0, 1), moved


class TrainingBatches(Dataset[Batch]):
    """This rank's share of each step's global batch, which the seed and the step alone decide.

    Steps count on from one epoch to the next. The rows that do not fill an epoch's last batch sit
    that epoch out: batch statistics of a few slices would be noise.
    """

    def __init__(self, batcher: Batcher, rows: Sequence[int], size: int, seed: int) -> None:
        self.batcher, self.rows, self.size, self.seed = batcher, rows, size, seed
        self.rank, self.world = ranks.rank(), ranks.world()
        self._order: tuple[int, list[int]] = (-1, [])

    def __len__(self) -> int:
        """Return the number of slices, beyond which Lightning's `BatchSizeFinder` does not try."""
        return len(self.rows)

    @property
    def steps(self) -> int:
        """The number of batches in an epoch."""
        return len(self.rows) // self.size

    def rows_of(self, step: int) -> list[int]:
        """Return this rank's rows in a step."""
        epoch, number = divmod(step, self.steps)
        if self._order[0] != epoch:
            rng = np.random.default_rng([self.seed, epoch])
            self._order = epoch, rng.permutation(self.rows).tolist()
        return self._order[1][number * self.size : (number + 1) * self.size][
            self.rank :: self.world
        ]

    def __getitem__(self, step: int) -> Batch:
        return self.batcher(self.rows_of(step), derived_seed(self.seed, step, self.rank))


class OrderedBatches(Dataset[Batch]):
    """This rank's share of the batches of some rows. Each is the same on any number of ranks.

    Args:
        batcher: Makes the batches.
        rows: The cohort's rows.
        size: The batch size.
        even: Repeat the first batch until all ranks have as many, as DDP's forward pass needs.
            The caller must then collect results by row.
    """

    def __init__(
        self, batcher: Batcher, rows: Sequence[int], size: int, *, even: bool = False
    ) -> None:
        batches = [list(rows[start : start + size]) for start in range(0, len(rows), size)]
        if even:
            batches += batches[:1] * (-len(batches) % ranks.world())
        self.batcher, self.batches = batcher, list(ranks.share(batches))

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> Batch:
        return self.batcher(self.batches[number])

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batcher, self.batches)


class Steps(DistributedSampler[int]):
    """The numbers of one epoch's batches. Being of this class, Lightning leaves it in place."""

    def __init__(self, batches: TrainingBatches | OrderedBatches, epoch: int = 0) -> None:
        self.counts_on = isinstance(batches, TrainingBatches)
        count = batches.steps if isinstance(batches, TrainingBatches) else len(batches)
        super().__init__(TensorDataset(torch.empty(count)), num_replicas=1, rank=0, shuffle=False)
        self.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        first = self.epoch * len(self) * self.counts_on
        return iter(range(first, first + len(self)))
