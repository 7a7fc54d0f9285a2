"""A run's settings, checked and turned into objects by LightningCLI."""

import json
import re
from argparse import ArgumentError
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from pytorch_lightning.cli import ArgsType, LightningArgumentParser, LightningCLI

from covnet.data.module import SliceData
from covnet.data.sets import dataset_class
from covnet.errors import CovnetError, suggestion
from covnet.models import BranchSpec
from covnet.training.classifier import Classifier
from covnet.training.hardware import quiet_lightning
from covnet.training.segmenter import Segmenter
from covnet.training.task import Task
from covnet.training.tracking import Tracking
from covnet.workflows.configs import Config, parse_value, read_config, stack
from covnet.workflows.recipes import find_config
from covnet.workflows.reporting import Reporting

Source = str | Path | Config
"""A config file, or its contents."""
Overrides = Mapping[str, Any] | Sequence[str]
"""Values by dotted key, or command-line arguments."""

_TASKS: dict[str, type[Task]] = {"classification": Classifier, "segmentation": Segmenter}
_TRAINER = {
    "max_epochs": 100,
    "deterministic": True,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
    "enable_model_summary": False,
}
# To these, 1 is one batch and 1.0 is all. Whether the parser keeps an int depends on the order in
# which `typing` first saw `int | float`, and so on the user's imports.
_COUNTS = r"limit_\w+_batches|overfit_batches|val_check_interval"
# The others choose the parser's classes, or reach deeper than its dotted overrides do.
_STACKED = re.compile(
    rf"--(trainer\.(?:{_COUNTS})|task|data\.name|(?:model\.branches|data\.sets)(?:\.[^=]+)?)(?:=(.*))?",
    re.DOTALL,
)


def override_keys(overrides: Overrides) -> list[str]:
    """Return the dotted keys that some overrides set."""
    if isinstance(overrides, Mapping):
        return list(overrides)
    return [arg[2:].partition("=")[0] for arg in overrides if arg.startswith("--")]


def _layers(overrides: Overrides) -> tuple[list[Config], list[str]]:
    """Divide overrides into those that are stacked, and those left to the parser."""
    if isinstance(overrides, Mapping):
        return [{k: str(v) if isinstance(v, Path) else v for k, v in overrides.items()}], []
    layers, rest, args = [], [], iter(overrides)
    for arg in args:
        if not (found := _STACKED.fullmatch(arg)):
            rest.append(arg)
            continue
        try:
            layers.append({found[1]: parse_value(found[2] or next(args))})
        except (yaml.YAMLError, StopIteration):
            raise CovnetError(f"--{found[1]} needs a value, written as in a YAML file.") from None
    return layers, rest


class Settings(LightningCLI):
    """Stacked configs with overrides on top.

    Attributes:
        model: The LightningModule of the task.
        datamodule: The dataset.
    """

    model: Task
    datamodule: SliceData

    @quiet_lightning()
    def __init__(self, configs: Sequence[Source], overrides: Overrides = ()) -> None:
        files = [find_config(c) for c in configs if not isinstance(c, dict)]
        layers = [c if isinstance(c, dict) else read_config(find_config(c)) for c in configs]
        extra, args = _layers(overrides)
        self._stacked = stack([{"recipe": files[0].stem if files else "custom"}, *layers, *extra])
        task = str(self._stacked.get("task", "classification"))
        if task not in _TASKS:
            raise CovnetError(f"There is no task {task!r}. Choose {' or '.join(_TASKS)}.")
        super().__init__(
            _TASKS[task],
            dataset_class(self._stacked["data"]["name"]),
            save_config_callback=None,
            trainer_defaults=_TRAINER,
            seed_everything_default=0,
            parser_kwargs={"prog": "covnet", "exit_on_error": False, "allow_abbrev": False},
            args=args,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add the settings that belong to no class."""
        add = parser.add_argument
        add("--task", type=str, default="classification", help=" or ".join(_TASKS))
        add("--data.name", type=str, help="The dataset; the overlays in data/ set it.")
        add("--recipe", type=str, help="The run's family name. By default the first config's.")
        add("--run_dir", type=str | None, help="By default a new folder under runs/<recipe>/.")
        add("--test", type=bool, default=True, help="False leaves the test part untouched.")
        parser.add_class_arguments(Reporting, "report")
        parser.add_class_arguments(Tracking, "wandb")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Check the stacked configs, then the remaining arguments."""
        assert isinstance(args, list)
        try:
            self.config = parser.parse_args(
                ["--config", json.dumps(self._stacked, default=str), *args]
            )
        except ArgumentError as error:
            raise CovnetError(_explain(str(error), list(parser.get_defaults().keys()))) from error

    def _counts(self) -> dict[str, int]:
        given = self._stacked["trainer"].items()
        return {key: n for key, n in given if re.fullmatch(_COUNTS, key) and isinstance(n, int)}

    def instantiate_classes(self) -> None:
        """Build all but the Trainer, which has to wait for the run's folder."""
        config = self.config.clone()
        del config["data.name"]
        built = self.parser.instantiate(config)
        self.model, self.datamodule = built.model, built.data
        self.reporting: Reporting = built.report
        self.tracking: Tracking = built.wandb
        self.trainer_options: dict[str, Any] = vars(built.trainer) | self._counts()

    @property
    def seed(self) -> int:
        """The seed of the weights, the batches' order and the augmentation."""
        return int(self.config.seed_everything)

    def stored(self) -> Config:
        """Return every setting, such that training from them repeats the run from any folder."""
        config: Config = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        config["trainer"] |= self._counts()
        model = config["model"]
        parts = [model.get("backbone"), model.get("unet"), *(model.get("branches") or {}).values()]
        paths = [(config["data"], "root"), (config["data"], "labels"), (model, "segmenter")]
        paths += [(member, "root") for member in config["data"].get("sets", {}).values()]
        for section, key in [*paths, *((part, "weights") for part in parts if part)]:
            if section.get(key) and (path := Path(section[key]).expanduser()).exists():
                section[key] = str(path.absolute())
        return config | {"run_dir": None}


def _explain(message: str, keys: list[str]) -> str:
    """Cut jsonargparse's account of every type that it tried down to the cause."""
    where = ".".join(re.findall(r'Parser key "([^"]+)"', message))
    unknown = re.search(
        r"(?:Group '(?P<group>.+?)' does not accept option '|Option '|unrecognized arguments: -*)"
        r"(?P<key>[^'=\s]+)",
        message,
    )
    more = "`covnet train --help=all` lists every setting."
    if unknown:
        if where == "model.branches":
            where += ".NAME"
        key = ".".join(filter(None, (where, unknown["group"], unknown["key"])))
        for branch in ("backbone", "branches.NAME"):
            keys += [f"model.{branch}.{field.name}" for field in fields(BranchSpec)]
        return f"There is no setting {key!r}.{suggestion(key, keys)} {more}"
    if not (
        expected := re.findall(r"Expected (?!a <class 'NoneType'>)(.+?)(?:\. Got|$)", message, re.M)
    ):
        return f"{' '.join(message.split())} {more}"
    kinds = " or ".join(
        re.sub(r"<class '(.+?)'>|typing\.Literal", r"\1", kind) for kind in expected
    )
    given = re.search(r"(?:Given|Got) value: (.*)", message)
    return f"{where} cannot be {given[1] if given else 'that'}: expected {kinds}."
