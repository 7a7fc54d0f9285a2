"""A run's settings, checked by jsonargparse and turned into objects."""

import inspect
import os
import re
from argparse import ArgumentError
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import yaml
from jsonargparse import ArgumentParser, Namespace
from pytorch_lightning import Trainer

from covnet import registry
from covnet.config.effects import refuse_idle_settings
from covnet.config.merging import Config, Overrides, Source, layers, leaves, parse_value, stack
from covnet.config.recipes import bundled_names
from covnet.data import sets  # noqa: F401  (it registers the built-in datasets)
from covnet.data.module import SliceData
from covnet.errors import CovnetError, suggestion
from covnet.evaluation.report.gathering import Reporting
from covnet.models import BranchSpec, HeadSpec
from covnet.training import Classifier, Segmenter
from covnet.training.launch import Options, listed
from covnet.training.tracking import Tracking

_TASKS: dict[str, Any] = {"classification": Classifier, "segmentation": Segmenter}
FROM_ELSEWHERE = {"classes", "intake", "masker", "start"}
"""The arguments of a task that are no settings."""
_TRAINER = {
    "max_epochs": 100,
    "deterministic": True,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
    "enable_model_summary": False,
}
# To these, 1 is one batch and 1.0 is all. Whether the parser keeps an int depends on the order in
# which `typing` first saw `int | float`, and so on the user's imports.
_COUNTS = re.compile(r"limit_\w+_batches|overfit_batches|val_check_interval")
_LIGHTNINGS = {
    "ckpt_path": "--resume RUN to continue a run, or --model.backbone.weights=RUN for a new one",
    "lr_scheduler": "--model.optimizer.schedule: constant, cosine, step or plateau",
    "optimizer": "--model.optimizer.name and --model.optimizer.lr",
}


@dataclass(frozen=True)
class Run:
    """The settings that belong to no section.

    Args:
        seed_everything: The seed of weights and batches. Each fold derives its own from it.
        task: classification or segmentation.
        recipe: The folder under runs/. By default the name of the first config file.
        run_dir: By default a new folder under `runs/<recipe>/`.
        test: With false, the test set is not scored.
    """

    seed_everything: int | bool = 0
    task: str = "classification"
    recipe: str = "custom"
    run_dir: str | None = None
    test: bool = True


@cache
def make_parser(task: type, dataset: type) -> ArgumentParser:
    """Return the parser of every setting."""
    parser = ArgumentParser(prog="covnet", exit_on_error=False)
    add = parser.add_argument
    parser.add_class_arguments(Run, instantiate=False)
    parser.add_class_arguments(task, "model", instantiate=False, skip=set(FROM_ELSEWHERE))
    if task is Classifier:
        text = "Train the backbone first, alone under this head, and then freeze it."
        add("--model.pretrain", type=HeadSpec | None, help=text)
    parser.add_class_arguments(dataset, "data")
    add("--data.name", type=str, help="The dataset; the overlays in data/ set it.")
    parser.add_class_arguments(Reporting, "report")
    parser.add_class_arguments(Tracking, "wandb")
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, fail_untyped=False)
    parser.set_defaults({f"trainer.{key}": value for key, value in _TRAINER.items()})
    return parser


class Settings:
    """Stacked configs with overrides on top. Making it changes nothing in the process.

    Args:
        configs: Recipes and overlays, as names, paths or dicts. Later ones win.
        overrides: Settings by dotted key, which win over all configs.
        is_stored: Whether they come from a run, and so were accepted before. If not, a setting
            that would have no effect is refused.

    Attributes:
        config: Every setting, such that training from them repeats the run from any folder.
        run_dir: The folder that the user chose, which `config` leaves out.
        task: The class of the LightningModule.
        model: Its keyword arguments, and `pretrain`.
        data: The dataset.
        trainer: The Trainer's keyword arguments.
    """

    def __init__(
        self, configs: Sequence[Source], overrides: Overrides = (), *, is_stored: bool = False
    ) -> None:
        recipe = next((Path(c).stem for c in configs if not isinstance(c, dict)), "custom")
        stacked = stack([{"recipe": recipe}, *layers(configs, overrides)])
        if (task := str(stacked.get("task", "classification"))) not in _TASKS:
            raise CovnetError(f"There is no task {task!r}. Choose {' or '.join(_TASKS)}.")
        self.task = _TASKS[task]
        self._dataset: Any = registry.find("dataset", stacked["data"]["name"])
        self.parser = make_parser(self.task, self._dataset)
        parsed = self._parse(stacked)
        if isinstance(parsed.seed_everything, bool):
            parsed.seed_everything = 0
        given = {
            k: parse_value(str(v)) for k, v in stacked["trainer"].items() if _COUNTS.fullmatch(k)
        }
        counts = {key: value for key, value in given.items() if isinstance(value, int)}
        self.config = self._as_config(parsed)
        # The parser cannot write every argument of a callback, so they are kept as they were given.
        given_callbacks = listed(stacked["trainer"].get("callbacks"))
        for stored, entry in zip(
            listed(self.config["trainer"]["callbacks"]), given_callbacks, strict=True
        ):
            stored |= (entry if isinstance(entry, dict) else {}) | stored
        self.config["trainer"] |= counts
        self.run_dir: str | None = self.config["run_dir"]
        self.config["run_dir"] = None
        _make_absolute(self.config)
        del parsed["data.name"]
        try:
            built = self.parser.instantiate(parsed)
        except (ImportError, TypeError, ValueError) as error:
            raise CovnetError(f"A callback, logger or plugin cannot be made: {error}") from error
        if not is_stored:
            self._check_effects(layers(configs), layers([], overrides))
        self.model: dict[str, Any] = vars(built.model)
        self.data: SliceData = built.data
        self.trainer: Options = vars(built.trainer) | counts
        self.reporting: Reporting = built.report
        self.tracking: Tracking = replace(built.wandb, name=built.wandb.name or self._name())

    def _as_config(self, parsed: Namespace) -> Config:
        parsed = parsed.clone()
        names = [
            getattr(entry, "class_path", f"{type(entry).__module__}.{type(entry).__qualname__}")
            for entry in listed(parsed.trainer.callbacks)
        ]
        parsed.trainer.callbacks = None
        # The settings were validated when they were parsed.
        text = self.parser.dump(parsed, skip_unset=False, skip_validation=True)
        config = dict(yaml.safe_load(text))
        config["trainer"]["callbacks"] = [{"class_path": name} for name in names] or None
        return config

    def _check_effects(self, files: list[Config], overrides: list[Config]) -> None:
        """Refuse a setting without effect. The overrides count as one layer, in any order."""

        def config_after(count: int) -> Config | None:
            try:
                return self._as_config(self.parser.parse_object(stack(files[:count])))
            except (ArgumentError, CovnetError):
                return None

        last = dict(leaf for layer in overrides for leaf in leaves(layer))
        refuse_idle_settings(self.config, [*files, last], config_after)

    def _name(self) -> str:
        """The name of a user's own file stays out of W&B."""
        recipe, parts = self.config["recipe"], [s.name or key for key, s in self.branches.items()]
        usual = recipe if f"{recipe}.yaml" in bundled_names() else "+".join(parts)
        return os.environ.get("WANDB_NAME") or usual or "run"

    @property
    def branches(self) -> dict[str, BranchSpec]:
        """The settings of the backbone and of all further branches, by their key."""
        named = {"backbone": self.model.get("backbone"), **(self.model.get("branches") or {})}
        return {key: spec for key, spec in named.items() if spec is not None}

    def _parse(self, stacked: Config) -> Namespace:
        try:  # The parser changes what it is given, so it gets a copy.
            parsed: Namespace = self.parser.parse_object(stack([stacked]))
        except ArgumentError as error:
            raise CovnetError(self._blame(stacked) or " ".join(str(error).split())) from error
        return parsed

    def _blame(self, stacked: Config) -> str | None:
        """Find the one setting that the parser refuses, by trying each alone."""
        sections = {"trainer": Trainer, "model": self.task, "report": Reporting, "wandb": Tracking}
        sections["data"] = self._dataset
        top = {key: sections.get(key, Any) for key in self.parser.get_defaults().as_dict()}
        for key, value in leaves(stacked):
            if ".init_args." in key or key in sections or key == "data.name":
                continue
            try:
                self.parser.parse_object(stack([{key: value}]) | {"recipe": "custom"})
            except ArgumentError:
                return _explain(key, value, top)
        return None


def _explain(key: str, value: object, choices: Mapping[str, Any]) -> str:
    """Say that a dotted key does not exist, or what it takes."""
    hint, words = Any, key.split(".")
    for at, word in enumerate(words):
        if word not in choices and "*" not in choices:
            above = "".join(f"{name}." for name in words[:at])
            if instead := _LIGHTNINGS.get(above + word):
                return f"covnet has no --{above}{word}. Use {instead}."
            close = suggestion(above + word, [above + name for name in choices])
            return f"There is no setting {key!r}.{close} `covnet train --help=all` lists them all."
        hint = choices.get(word, choices.get("*"))
        choices = _inside(hint)
    kinds = re.sub(r"<class '|'>|\b(\w+\.)+|Literal|Optional|Union", "", str(hint))
    return (
        f"{key} cannot be {value}: it takes {kinds}."
        if hint is not Any
        else f"{key} cannot be {value}."
    )


def _inside(hint: Any) -> dict[str, Any]:
    """Return the type of each setting inside one of this type. `*` stands for any name."""
    for kind in (hint, *get_args(hint)):
        if get_origin(kind) is dict:
            return {"*": get_args(kind)[1]}
        if is_dataclass(kind) and isinstance(kind, type):
            hints = get_type_hints(kind)
            return {name: hints[name] for name in inspect.signature(kind).parameters}
    if hint in (Trainer, *_TASKS.values()):
        parameters = inspect.signature(hint).parameters.items()
        hints = {name: p.annotation for name, p in parameters if name not in FROM_ELSEWHERE}
        return hints | ({"pretrain": HeadSpec | None} if hint is Classifier else {})
    return {"*": Any}


def _make_absolute(config: Config) -> None:
    model, data = config["model"], config["data"]
    parts = [model.get("backbone"), model.get("unet"), *(model.get("branches") or {}).values()]
    paths = [(model, "segmenter"), *((part, "weights") for part in parts if part)]
    paths += [
        (s, k) for s in (data, *data.get("sets", {}).values()) for k in ("root", "labels", "table")
    ]
    for section, key in paths:
        if isinstance(name := section.get(key), str) and (key, name) != ("segmenter", "builtin"):
            path = Path(name).expanduser()
            section[key] = str(path.absolute()) if path.exists() else name
