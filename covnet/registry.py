"""The parts that settings refer to by name: covnet's own, and those that a user registers."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from covnet.errors import CovnetError, suggestion

Kind = Literal["extractor", "fusion", "head", "loss", "dataset"]
Part = Callable[..., Any]
PartT = TypeVar("PartT", bound=Part)

HOW_TO_IMPORT = (
    "For a part of your own, name the module that registers it with --import MODULE. In Python, "
    "import that module first."
)

_built_in: dict[str, dict[str, Part]] = {kind: {} for kind in get_args(Kind)}
_registered: dict[str, dict[str, Part]] = {kind: {} for kind in get_args(Kind)}


def register(kind: Kind, name: str) -> Callable[[PartT], PartT]:
    """Return a decorator that lets settings name a class. It hides any built-in part of that name.

    Args:
        kind: `extractor`, `fusion`, `head`, `loss` or `dataset`.
        name: What a recipe or the command line calls it.
    """
    if kind not in _registered:
        raise CovnetError(f"{kind!r} cannot be registered. Choose from: {', '.join(_registered)}.")

    def decorator(part: PartT) -> PartT:
        _registered[kind][name] = part
        return part

    return decorator


def add_built_in(kind: Kind, **parts: Part) -> None:
    """Register some of covnet's own parts."""
    _built_in[kind] |= parts


def parts(kind: Kind) -> dict[str, Part]:
    """Return all parts of a kind by name."""
    return _built_in[kind] | _registered[kind]


def is_own(kind: Kind, name: str) -> bool:
    """Say whether a user has registered a name."""
    return name in _registered[kind]


def find(kind: Kind, name: object) -> Part:
    """Return the part of a name."""
    if (available := parts(kind)).get(str(name)) is None:
        raise CovnetError(
            f"There is no {kind} {name!r}.{suggestion(str(name), available)} Choose from: "
            f"{', '.join(available)}. {HOW_TO_IMPORT}"
        )
    return available[str(name)]


def build(
    kind: Kind, name: str, *arguments: Any, offered: Mapping[str, Any], **options: Any
) -> Any:
    """Make a part. It gets all `options`, and those of the `offered` that its signature names."""
    named = list(inspect.signature(part := find(kind, name)).parameters)[len(arguments) :]
    try:
        return part(*arguments, **{k: v for k, v in offered.items() if k in named} | options)
    except (TypeError, ValueError) as error:
        raise CovnetError(f"The {kind} {name!r} cannot be made: {error}.") from error


def import_modules(names: Iterable[str]) -> None:
    """Import modules by name, from the current folder too, or by the path of their file."""
    for name in names:
        file = Path(name).expanduser().absolute()
        folder, module = (file.parent, file.stem) if file.suffix == ".py" else (Path.cwd(), name)
        # At the end, so that a folder such as runs/ or wandb/ hides no package.
        sys.path.append(str(folder))
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # The module exists, and the traceback shows which of its imports fails.
            raise CovnetError(
                f"--import finds no module {name}, neither installed nor in {folder}."
            ) from error
