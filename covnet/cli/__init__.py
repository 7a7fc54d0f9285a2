"""The command line: argument handling and printing only."""

import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

from covnet.cli.arguments import make_parser
from covnet.config.recipes import BUNDLED, catalogue
from covnet.errors import CovnetError, EchoedError
from covnet.process import memory
from covnet.registry import import_modules


def program(*command: str) -> NoReturn:
    """Run a command with the process's arguments, and exit. Unlike `main`, it owns the process."""
    words = [*command, *sys.argv[1:]]
    memory.collect_less()
    if words[:1] in (["train"], ["crossval"], ["ablate"]):
        memory.keep_freed(memory.ALL)
    sys.exit(main(words))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = make_parser()
    args, overrides = parser.parse_known_args(argv)
    if overrides and "config" not in args:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    if args.command == "recipes":
        _list_recipes()
        return 0
    # Imported only now, so that help and argument errors do not wait for torch.
    from covnet.cli import commands

    log, handler = logging.getLogger("covnet"), commands.printer()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        import_modules(args.modules)
        status: int = getattr(commands, args.command)(args, overrides)
    except EchoedError:
        # The first rank reports the error and fails. If this one failed too, the launcher might
        # kill the first before it has printed.
        return 0
    except CovnetError as error:
        print(f"\nError: {error}", file=sys.stderr, flush=True)
        return 1
    except KeyboardInterrupt as stop:
        print(f"\n{stop}", file=sys.stderr, flush=True)
        return 130
    finally:
        log.removeHandler(handler)
    return status


def _list_recipes() -> None:
    recipes, overlays = catalogue()
    width = max(map(len, recipes | overlays)) + 2
    for title, group in (("Recipes", recipes), ("Overlays, as a further --config", overlays)):
        print(f"{title}:", *(f"  {n:{width}}{text}" for n, text in group.items()), "", sep="\n")
    print(f"The files are in {BUNDLED}")
