"""Reading config files and overrides, and stacking them."""

import ast
import copy
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from covnet.config.recipes import find_config
from covnet.errors import CovnetError, suggestion
from covnet.storage.atomic import write_text
from covnet.storage.text import read_text

Config = dict[str, Any]
Source = str | Path | Config
"""A config file, or its contents."""
Overrides = Mapping[str, Any] | Sequence[str]
"""Values by dotted key, or command-line arguments."""

DEFAULT_DATASET = "sars_cov_2"
_SECTIONS = ("model", "data", "trainer", "report", "wandb")
_OF_ONE_DATASET = {"root", "positive", "group", "order", "numbered_within", "rename"}
_OBJECTS = ("callbacks", "logger", "plugins", "profiler")
_OTHER_COMMANDS = {"test": "evaluate", "validate": "evaluate", "predict": "predict"}


def parse_value(text: str) -> Any:
    """Read YAML, in which `1e-3` is a number and a date is text. A key is text, as it was typed.

    >>> parse_value("{1.10: 1e-3, off: off}")
    {'1.10': 0.001, 'off': False}
    """
    return yaml.load(text, _loader())


@cache
def _loader() -> type[yaml.SafeLoader]:
    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            self.flatten_mapping(node)
            for key, _ in node.value:
                key.tag = "tag:yaml.org,2002:str"
            return super().construct_mapping(node, deep)

    # YAML 1.1, which PyYAML follows, wants a point and a signed exponent in such a number.
    exponent = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+.0123456789"))
    Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
    return Loader


def read_config(path: Path) -> Config:
    """Read one YAML file of settings."""
    text = read_text(path)
    try:
        _refuse_repeats(yaml.compose(text, yaml.SafeLoader), path)
        config = parse_value(text) if text.strip() else None
    except yaml.YAMLError as error:
        raise CovnetError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise CovnetError(f"{path} must hold `key: value` settings, as the recipes do.")
    return config


def write_config(path: Path, config: Config) -> None:
    """Write one YAML file of settings."""
    write_text(path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def _refuse_repeats(node: yaml.Node | None, path: Path) -> None:
    """YAML loaders let a repeated key replace the first one without a word."""
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if str(key.value) in seen:
                line = key.start_mark.line + 1
                raise CovnetError(f"{path}, line {line}: {key.value!r} is set twice. Join the two.")
            seen.add(str(key.value))
            _refuse_repeats(value, path)


def layers(configs: Sequence[Source], overrides: Overrides = ()) -> list[Config]:
    """Return configs and then overrides, as the dicts that `stack` takes."""
    read = [c if isinstance(c, dict) else read_config(find_config(c)) for c in configs]
    if not isinstance(overrides, Mapping):
        return [*read, *_arguments(overrides)]
    return [*read, {k: str(v) if isinstance(v, Path) else v for k, v in overrides.items()}]


def _arguments(words: Sequence[str]) -> Iterator[Config]:
    """Read `--key=value` and `--key value`. Plain values stay text, for their settings to read."""
    rest = iter(words)
    for word in rest:
        if word == "fit":  # LightningCLI's name for what train does
            continue
        if word in _OTHER_COMMANDS:
            raise CovnetError(
                f"covnet's command for `{word}` is `covnet {_OTHER_COMMANDS[word]} RUN`."
            )
        key, has_value, text = word.removeprefix("--").partition("=")
        if not word.startswith("--") or not (has_value or (text := next(rest, ""))):
            raise CovnetError(f"{word!r} is not a setting. Write one as --KEY=VALUE.")
        try:
            yield {key: _argument_value(key, text)}
        except yaml.YAMLError:
            hint = " Put quotes around a name that starts with *." * ("*" in text)
            raise CovnetError(f"--{key} needs a value, written as in a YAML file.{hint}") from None


def _argument_value(key: str, text: str) -> Any:
    """Read null, a list or a dict, in YAML or as Python prints them, which a W&B agent does."""
    if text in ("null", "~") or (text == "None" and key != "data.positive"):  # It may be a class.
        return None
    if text.lstrip()[:1] not in ("[", "{"):
        return text
    with suppress(ValueError, SyntaxError, TypeError):
        if repr(value := ast.literal_eval(text)) == text:
            return value
    return parse_value(text)


def leaves(config: Mapping[Any, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value under its dotted key.

    >>> list(leaves({"data": {"canvas": {"size": 8}}, "model.branches.hu": {}}))
    [('data.canvas.size', 8), ('model.branches.hu', {})]
    """
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{above}{key}.")
        else:
            yield f"{above}{key}", value


def _merge(base: Config, layer: Mapping[Any, Any], *, dotted: bool = True) -> Config:
    merged = dict(base)
    for name, value in layer.items():
        key, _, rest = str(name).partition(".") if dotted else (str(name), "", "")
        inner = {rest: value} if rest else value
        if isinstance(inner, Mapping):
            earlier = merged.get(key)
            # A class's name may hold a dot.
            inner = _merge(
                earlier if isinstance(earlier, dict) else {},
                inner,
                dotted=key not in ("labels", "balance", "rename"),
            )
        elif isinstance(inner, list):
            inner = [copy.deepcopy(entry) if isinstance(entry, dict) else entry for entry in inner]
        merged[key] = inner
    return merged


def _merge_objects(before: Config, given: Config) -> None:
    """Follow LightningCLI: `callbacks+` appends, and `callbacks.KEY` sets a key of the last."""
    from covnet.training.launch import listed

    for key in _OBJECTS:
        earlier, value = listed(before.get(key)), given.get(key)
        if f"{key}+" in given:
            given[key] = [*earlier, *listed(given.pop(f"{key}+"))]
        elif isinstance(value, dict) and "class_path" not in value and earlier:
            last = earlier.pop()
            last = {"class_path": last} if isinstance(last, str) else last
            last = _merge(last, value if "init_args" in value else {"init_args": value})
            given[key] = [*earlier, last] if isinstance(before[key], list) else last
        if key in given:
            before.pop(key, None)


def stack(given: Iterable[Mapping[str, Any]]) -> Config:
    """Merge settings key by key, at every depth, so that an overlay can add one branch or option.

    Keys may be dotted. A branch set to null is dropped. Changing the dataset forgets the settings
    that belonged to the previous one.

    >>> stack([{"model": {"branches": {"hu": {}}}}, {"model.branches.hog.size": 64}])["model"]
    {'branches': {'hu': {}, 'hog': {'size': 64}}}
    """
    from covnet.data.module import SliceData

    portable = {field.name for field in fields(SliceData)} - _OF_ONE_DATASET
    stacked: Config = {section: {} for section in _SECTIONS} | {"data": {"name": DEFAULT_DATASET}}
    for dotted in given:
        layer = _merge({}, dotted)
        for section in _SECTIONS:
            layer[section] = {} if layer.get(section) is None else layer[section]
            if not isinstance(layer[section], dict):
                raise CovnetError(f"`{section}` holds settings, such as --{section}.KEY=VALUE.")
        if layer["data"].get("name", stacked["data"]["name"]) != stacked["data"]["name"]:
            stacked["data"] = {k: v for k, v in stacked["data"].items() if k in portable}
        _merge_objects(stacked["trainer"], layer["trainer"])
        before = stacked["model"].get("branches") or {}
        stacked = _merge(stacked, layer)
        branches = stacked["model"].get("branches")
        for key in [k for k in branches if branches[k] is None] if type(branches) is dict else []:
            if key not in before:
                raise CovnetError(
                    f"The branch {key!r} is set to null, but the model has none of that name to "
                    f"drop.{suggestion(key, before)} To add it, write `{key}: {{}}`."
                )
            del stacked["model"]["branches"][key]
    return stacked
