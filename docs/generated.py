"""The generated parts of the reference: the commands, and the directive `settings`."""

import inspect
import re
from argparse import ArgumentParser
from dataclasses import MISSING, fields, is_dataclass
from pydoc import locate
from typing import Any, ClassVar, Literal, get_args, get_origin, get_type_hints

import docstring_parser
import yaml
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from covnet.cli.arguments import make_parser
from covnet.config.settings import FROM_ELSEWHERE


def commands() -> ArgumentParser:
    """Return the parser without its closing hints, which are laid out for a terminal."""
    parser = make_parser()
    for command in parser._subparsers._group_actions[0].choices.values():
        command.epilog = None
    return parser


def _default(kind: type, parameter: inspect.Parameter) -> str:
    value = parameter.default
    for field in fields(kind) if is_dataclass(kind) else ():
        if field.name == parameter.name and field.default_factory is not MISSING:
            value = field.default_factory()
    if value is parameter.empty or is_dataclass(value):
        return ""
    plain = list(value) if isinstance(value, tuple) else value
    return f", by default `{yaml.safe_dump(plain, default_flow_style=True).splitlines()[0]}`"


def rows(kind: type) -> list[tuple[str, str, str]]:
    """Return the name, default and meaning of each setting that a class's docstring describes."""
    parameters, hints = inspect.signature(kind).parameters, get_type_hints(kind)
    found = []
    for one in docstring_parser.parse(kind.__doc__ or "").params:
        if one.args[0] == "param" and one.arg_name not in FROM_ELSEWHERE:
            text = re.sub("`+", "`", " ".join((one.description or "").split()))
            if get_origin(hint := hints.get(one.arg_name)) is Literal:
                text += f" Values: {', '.join(f'`{choice}`' for choice in get_args(hint))}."
            found.append((one.arg_name, _default(kind, parameters[one.arg_name]), text))
    return found


class Settings(SphinxDirective):
    """Lists the settings of the class whose full name it is given."""

    required_arguments: ClassVar[int] = 1

    def run(self) -> list[nodes.Node]:
        """Return a definition list."""
        found = rows(locate(self.arguments[0]))
        entries = (f"`{name}`{default}\n: {text}" for name, default, text in found)
        return self.parse_text_to_nodes("\n\n".join(entries))


def without_paths(*event: Any) -> tuple[str | None, str | None]:
    """Shorten a default that is a path of this machine, in a signature that autodoc shows."""
    *_, signature, returns = event
    return signature and re.sub(r"\w+Path\('.*?'\)", "...", signature), returns


def setup(app: Sphinx) -> None:
    """Add the directive and the filter."""
    app.add_directive("settings", Settings)
    app.setup_extension("sphinx.ext.autodoc")
    app.connect("autodoc-process-signature", without_paths)
