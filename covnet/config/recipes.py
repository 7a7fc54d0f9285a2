"""The recipes and overlays that ship with covnet. Listing them imports nothing slow."""

from itertools import takewhile
from pathlib import Path

from covnet.errors import CovnetError, suggestion

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
BUNDLED = next(p / "configs" for p in (_PACKAGE, _PACKAGE.parent) if (p / "configs").is_dir())
_OVERLAY = "Overlay: "


def bundled_names() -> list[str]:
    """Return the names of all recipes and overlays."""
    return sorted(path.relative_to(BUNDLED).as_posix() for path in BUNDLED.rglob("*.yaml"))


def find_config(name: str | Path) -> Path:
    """Return the file of that name, or else the bundled one."""
    for path in (Path(name).expanduser(), BUNDLED / name, BUNDLED / f"{name}.yaml"):
        if path.is_file():
            return path
    raise CovnetError(
        f"There is no config {name}.{suggestion(str(name), bundled_names())} Give a file's path, "
        "or a name that `covnet recipes` lists."
    )


def catalogue() -> tuple[dict[str, str], dict[str, str]]:
    """Return the recipes and the overlays, each with the first sentence of its opening comment."""
    recipes, overlays = dict[str, str](), dict[str, str]()
    for name in bundled_names():
        lines = (BUNDLED / name).read_text(encoding="utf-8").splitlines()
        comment = " ".join(line[2:] for line in takewhile(lambda line: line[:1] == "#", lines))
        text = comment.removeprefix(_OVERLAY).split(". ")[0].removesuffix(".")
        (overlays if comment.startswith(_OVERLAY) else recipes)[name] = text
    return recipes, overlays
