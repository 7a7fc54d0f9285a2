"""A DataModule per dataset. `data.name` is the name of its file here."""

from importlib import import_module
from pkgutil import iter_modules

from covnet.data.module import SliceData
from covnet.errors import CovnetError


def dataset_class(name: object) -> type[SliceData]:
    """Return the DataModule that a `data.name` stands for."""
    names = [module.name for module in iter_modules(__path__)]
    if name not in names:
        raise CovnetError(f"There is no dataset {name!r}. data.name is one of: {', '.join(names)}.")
    module = import_module(f"{__name__}.{name}")
    return next(
        member
        for member in vars(module).values()
        if isinstance(member, type)
        and issubclass(member, SliceData)
        and member.__module__ == module.__name__
    )
