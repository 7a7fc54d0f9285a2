"""Telling which results come from one recipe, so that `compare` can pool their seeds."""

from typing import TypedDict

import pandas as pd

from covnet.config.merging import read_config
from covnet.runs.sources import Sources
from covnet.storage.cache import digest
from covnet.storage.run_folder import RunFolder

# None of these changes what a recipe learns, beyond chance.
_INCIDENTAL = (
    *("seed_everything", "recipe", "run_dir", "wandb", "report", "data.root", "data.seed"),
    "data.num_workers",
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy"),
    *("trainer.default_root_dir", "trainer.enable_progress_bar", "trainer.log_every_n_steps"),
)


class Origin(TypedDict):
    """How a model was trained.

    Attributes:
        recipe: A hash of its settings, without the seeds and the incidental ones, and of the data,
            the weights and the registered parts that it was made from.
        seeds: `seed_everything` and `data.seed`.
    """

    recipe: str
    seeds: list[int | None]


def origin_of(run: RunFolder) -> Origin:
    """Return the origin of a run's model."""
    config = read_config(run.config)
    settings = pd.json_normalize(config).iloc[0].items()
    recipe = sorted((key, repr(v)) for key, v in settings if not str(key).startswith(_INCIDENTAL))
    seeds = [config.get("seed_everything"), config.get("data", {}).get("seed")]
    sources = Sources.read((run.folds or [run])[0]) or Sources()
    made_from = sorted(sources.learnt_from.items()), sorted(sources.probes.items())
    return Origin(recipe=digest(recipe, made_from), seeds=seeds)
