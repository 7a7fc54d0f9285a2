"""The error that users can act on, and the wording that its messages share."""

import difflib
import re
from collections.abc import Iterable


class CovnetError(Exception):
    """Bad input or a bad setting. The message names the cause and the remedy.

    The command line prints the message alone, without a traceback, and exits with status 1.
    """


class EchoedError(CovnetError):
    """The copy, on another rank, of an error that the first rank reports."""


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether memory ran out. torch, OpenCV and the system each say so in their own way.

    >>> is_out_of_memory(RuntimeError("DefaultCPUAllocator: can't allocate memory"))
    True
    """
    words = r"(can't|cannot) allocate memory|(out of|not enough|insufficient) memory|bad_alloc"
    return isinstance(error, MemoryError) or bool(re.search(words, str(error), re.IGNORECASE))


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence with the closest known word, or nothing if none is close.

    >>> suggestion("resnt50", ["resnet50", "vgg16"])
    ' Did you mean resnet50?'
    """
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def listing(lines: Iterable[object]) -> str:
    """Return the entries as indented lines that follow a message."""
    return "".join(f"\n  {line}" for line in lines)
