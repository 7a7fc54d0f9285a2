"""Reading config files and stacking them."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from covnet.data.module import SliceData
from covnet.data.sheets import read_text
from covnet.errors import CovnetError, suggestion

Config = dict[str, Any]
DEFAULT_DATASET = "sars_cov_2"


def parse_value(text: str) -> Any:
    """Read YAML as jsonargparse does, to which `1e-3` is a number."""
    return get_loader("yaml")(text)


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


def _merge(base: Config, layer: Mapping[Any, Any]) -> Config:
    merged = dict(base)
    for dotted, value in layer.items():
        key, _, rest = str(dotted).partition(".")
        inner = {rest: value} if rest else value
        if isinstance(inner, Mapping):
            earlier = merged.get(key)
            inner = _merge(earlier if isinstance(earlier, dict) else {}, inner)
        merged[key] = inner
    return merged


def stack(layers: Iterable[Mapping[str, Any]]) -> Config:
    """Merge settings key by key, at every depth, so that an overlay can add one branch or option.

    Keys may be dotted. A branch set to null is dropped. Changing the dataset forgets the settings
    that belonged to the previous one.

    >>> stack([{"model": {"branches": {"hu": {}}}}, {"model.branches.hog.size": 64}])["model"]
    {'branches': {'hu': {}, 'hog': {'size': 64}}}
    """
    portable = {field.name for field in fields(SliceData)} - {"root", "positive"}
    stacked: Config = {"model": {}, "data": {"name": DEFAULT_DATASET}, "trainer": {}}
    stacked |= {"report": {}, "wandb": {}}
    sections = list(stacked)
    for dotted in layers:
        layer = _merge({}, dotted)
        for section in sections:
            layer[section] = {} if layer.get(section) is None else layer[section]
            if not isinstance(layer[section], dict):
                raise CovnetError(f"`{section}` holds settings, such as --{section}.KEY=VALUE.")
        if layer["data"].get("name", stacked["data"]["name"]) != stacked["data"]["name"]:
            stacked["data"] = {k: v for k, v in stacked["data"].items() if k in portable}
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
