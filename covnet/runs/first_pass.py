"""The first pass over a large dataset: an estimate, then decoding and features side by side."""

import logging
import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

from covnet.data.assembly import unlabelled_cohort
from covnet.data.intake import effort
from covnet.data.items import Item, refuse
from covnet.data.module import SliceData
from covnet.data.needs import Needs
from covnet.data.store.slices import Decoded, SliceStore
from covnet.inference.features import FeatureCache
from covnet.inference.predictor import Predictor
from covnet.inference.runtime import Runtime
from covnet.process import ranks, workers

log = logging.getLogger(__name__)

_FIRST_EFFORT, _MAX_EFFORT = 200, 3200


def prepare(
    data: SliceData,
    needs: Needs,
    model: Predictor | None,
    runtime: Runtime,
    check_slices: Callable[[float], None] = lambda _: None,
    unused: Collection[Path] = (),
) -> None:
    """Fill the cache, so that the device computes features while the cores decode further scans.

    The scans come in random order, so the first few tell what all of them will need.

    Args:
        data: The dataset.
        needs: What the model asks of it.
        model: The model whose masks and fixed features are computed, if any.
        runtime: The device and precision.
        check_slices: Is told the expected number of slices that count, and may refuse it.
        unused: The scans that are read only to tell patients apart.
    """
    ranks.on_first(lambda: refuse(data.found.faults))
    items = random.Random(0).sample(data.found.items, len(data.found.items))
    store, total = SliceStore(items, needs, data.reading_for(needs)), effort(items)
    if model is not None:
        runtime.place(model)
    done = counted = 0
    is_estimated = False
    with closing(store.decoding(ranks.share(items))) as outcomes:
        for numbers in ranks.progress(list(_chunks(items)), "Preparing", "chunk", estimate=False):
            started, written = time.monotonic(), store.cache.written
            own_count = len(ranks.share(numbers))
            found = ranks.dealt_back(ranks.on_each(lambda: list(islice(outcomes, own_count))))  # noqa: B023
            faults = [outcome for outcome in found if isinstance(outcome, str)]
            if not done:
                ranks.on_first(lambda: refuse(faults))  # noqa: B023
            for fault in faults:
                log.info("Repair this file, or the run will stop once all are read. %s", fault)
            decoded = {
                number: known
                for number, known in zip(numbers, found, strict=True)
                if isinstance(known, Decoded) and items[number].source.path not in unused
            }
            cohort = unlabelled_cohort(store, decoded, needs)
            chunk = effort(items[numbers.start : numbers.stop])
            done, counted = done + chunk, counted + len(cohort)
            check_slices(counted * total / done)
            if model is not None and len(cohort):
                FeatureCache(model, cohort, range(len(cohort)), runtime)
            size = sum(ranks.gather(store.cache.written - written))
            if size and not is_estimated and done < total:
                is_estimated, rest = True, (total - done) / chunk
                seconds = (time.monotonic() - started) * rest
                ranks.on_each(lambda: store.cache.reserve(int(size * rest)))  # noqa: B023
                log.info(
                    "Preparing %s scans will take about %s more, and %.2g GB in %s.",
                    *(f"{len(items):,}", ranks.duration(seconds), size * rest / 1e9),
                    store.cache.root,
                )
    if model is not None:
        model.cpu()


def _chunks(items: Sequence[Item]) -> Iterator[range]:
    """Yield growing runs of items, which all ranks and all their workers can share evenly."""
    world, start, wanted = ranks.world(), 0, _FIRST_EFFORT
    least, per_item = min(ranks.gather(workers.count() or 1)), effort(items) / len(items)
    while start < len(items):
        stop = start + world * max(round(wanted / per_item / world), least)
        yield range(start, min(stop, len(items)))
        start, wanted = stop, min(2 * wanted, _MAX_EFFORT)
