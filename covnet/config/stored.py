"""Reading a run's own `config.yaml`, which may have come from someone else."""

import inspect
import re
from collections.abc import Collection
from pathlib import Path

from pytorch_lightning import callbacks, loggers

from covnet.compat.settings import upgraded_settings
from covnet.config.merging import Config, leaves, read_config, stack
from covnet.errors import CovnetError, listing
from covnet.storage.checkpoint import names_code
from covnet.training.launch import listed

_LIGHTNINGS = {"callbacks": callbacks, "logger": loggers}
_IMPORTABLE = re.compile(r"\w+(\.\w+)+")


def stored_config(
    path: Path, given_again: Collection[str] = (), only: Collection[str] = ()
) -> Config:
    """Return a run's settings, refusing any that would import code other than Lightning's own.

    Args:
        path: The file.
        given_again: The dotted keys that the user overrides. Their stored values are dropped.
        only: The dotted keys and sections to return, if not all.
    """
    config = read_config(path)
    config = stack([upgraded_settings(config) if "run_dir" in config else config])
    if only:
        kept = []
        for section, _, key in (dotted.partition(".") for dotted in only):
            if section in config and (not key or key in config[section]):
                kept.append({section: {key: config[section][key]} if key else config[section]})
        config = stack(kept)
    trainer = config.pop("trainer")
    if names_code(config):
        raise CovnetError(f"{path} names Python classes outside `trainer`. Restore the file.")
    for key, value in list(trainer.items()):
        if _is_safe(key, value):
            continue
        if not {f"trainer.{key}", f"trainer.{key}+", f"trainer.{key}.class_path"} & set(
            given_again
        ):
            raise CovnetError(
                f"{path} names code under trainer.{key} that is not one of Lightning's own "
                "callbacks or loggers. It was not imported. If you trust it, give it again with "
                f"--trainer.{key}=...; to do without it, pass --trainer.{key}=null."
            )
        del trainer[key]
    return config | {"trainer": trainer}


def places_data(key: str) -> bool:
    """Say whether a setting tells only where a run's data lies.

    >>> places_data("data.root"), places_data("data.sets.a.table"), places_data("data.sets.a.name")
    (True, True, False)
    """
    return bool(re.fullmatch(r"data\.(root|labels|sets\.[^.]+\.(root|table))", key))


def has_settings(path: Path, config: Config) -> bool:
    """Say whether a run's `config.yaml` exists and holds these settings."""
    return path.exists() and not _differences(path, config)


def require_settings(path: Path, config: Config) -> None:
    """Refuse to add runs to a folder whose `config.yaml` holds other settings."""
    if differences := _differences(path, config):
        raise CovnetError(
            f"{path.parent} already exists, with other settings. Give the same ones, or choose "
            f"another folder.{listing(differences)}"
        )


def _differences(path: Path, config: Config) -> list[str]:
    stored, given = (dict(leaves(one)) for one in (upgraded_settings(read_config(path)), config))
    return [
        f"{key} is {given.get(key, 'not set')}, and was {stored.get(key, 'not set')}"
        for key in stored | given
        if key not in stored.keys() & given.keys() or stored[key] != given[key]
    ]


def _is_safe(key: str, value: object) -> bool:
    if key in _LIGHTNINGS:
        return all(_is_lightnings(key, entry) for entry in listed(value))
    if key in ("accelerator", "strategy", "profiler", "plugins"):
        return value is None or (isinstance(value, str) and bool(re.fullmatch(r"[a-z_]+", value)))
    return not names_code(value) and not key.endswith("+")


def _is_lightnings(key: str, entry: object) -> bool:
    """Say whether an entry is a class of Lightning's, given nothing that would be imported."""
    if not isinstance(entry, dict) or not entry.keys() <= {"class_path", "init_args"}:
        return False
    package, name = _LIGHTNINGS[key], str(entry.get("class_path")).rpartition(".")[2]
    kind = getattr(package, name) if name in package.__all__ else None
    if kind is None or entry["class_path"] not in (
        f"{package.__name__}.{name}",
        f"{kind.__module__}.{name}",
    ):
        return False
    arguments, parameters = entry.get("init_args") or {}, inspect.signature(kind).parameters
    if not isinstance(arguments, dict) or names_code(arguments):
        return False

    def is_plain(argument: str, value: object) -> bool:
        hint = str(parameters[argument].annotation) if argument in parameters else ""
        if "str" in hint and "Callable" not in hint:
            return True
        names = (
            match[0] for match in _IMPORTABLE.finditer(repr(value)) if not match[0][0].isdigit()
        )
        return all(
            name.startswith(f"{package.__name__}.") and name.count(".") < 4 for name in names
        )

    return all(is_plain(*argument) for argument in arguments.items())
