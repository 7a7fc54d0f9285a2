"""The dataset behind each `data.name`, which is the name of its file in this folder."""

from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from covnet.data.module import SliceData
from covnet.errors import CovnetError, suggestion


def dataset_class(name: object) -> type[SliceData]:
    """Return the DataModule that a `data.name` stands for."""
    here = Path(__file__)
    names = [module.name for module in iter_modules([str(here.parent)]) if module.name != here.stem]
    if name not in names:
        raise CovnetError(
            f"There is no dataset {name!r}.{suggestion(str(name), names)} data.name is one of: "
            f"{', '.join(names)}."
        )
    module = import_module(f"{__package__}.{name}")
    return next(
        member
        for member in vars(module).values()
        if isinstance(member, type)
        and issubclass(member, SliceData)
        and member.__module__ == module.__name__
    )
