"""Class names: which one is positive, and which of two sets' names mean the same."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from covnet.errors import CovnetError
from covnet.imaging.identifiers import identifier

_POSITIVE = {"covid", "covid19", "positive", "pos", "abnormal", "yes", "true", "1"}
_NEGATIVE = {"normal", "healthy", "control", "negative", "neg", "no", "false", "0", "clear"}
_DASH = "[-\u2010-\u2015\u2212]"
# A dash joins words, unless nothing follows it or it stands just ahead of a word, as in `-ve`.
_MINUS = re.compile(rf"{_DASH}(?![\s_]*[^\W_])|(?<![^\W_]){_DASH}(?=[^\W_])")


def spelling(name: str) -> str:
    """Return what two spellings of one class have in common.

    Letter case, spaces and punctuation are dropped. Signs and symbols are kept, and so is what
    stands between two digits.

    >>> spelling("Non-COVID"), spelling("COVID (-)"), spelling("lesion <25%"), spelling("1.0")
    ('noncovid', 'covid-', 'lesion<25', '1')
    """
    text = identifier(_MINUS.sub("\0", name))

    def is_kept(at: int, letter: str) -> bool:
        in_number = text[:at][-1:].isdigit() and text[at + 1 : at + 2].isdigit()
        return in_number or letter == "\0" or unicodedata.category(letter)[0] in "LMNS"

    kept = "".join(letter for at, letter in enumerate(text) if is_kept(at, letter))
    return re.sub(r"(?<=\d)[ _]", "-", kept or text).replace("\0", "-")


class Spellings(dict[str, str]):
    """Gives every spelling of a class the one that came first.

    >>> list(map(Spellings(), ["Non-COVID", "flu", "noncovid"]))
    ['Non-COVID', 'flu', 'Non-COVID']
    """

    def __call__(self, name: str) -> str:
        """Return the class's first spelling."""
        return self.setdefault(spelling(name), name)


def is_common_class(name: str) -> bool:
    """Say whether a name is one that people give to a class, and not to a patient or a dataset."""
    return spelling(name).removeprefix("non") in _POSITIVE | _NEGATIVE and not name.isdigit()


def _is_positive(name: str, other: str) -> bool:
    name, other = spelling(name), spelling(other)
    denials = {prefix + name for prefix in ("non", "no", "not")}
    if "+" in name:
        denials.add(name.replace("+", "-"))
    return name in _POSITIVE or other in _NEGATIVE or other in denials


def order_classes(labels: Iterable[str], positive: str | None) -> list[str]:
    """Return the class names in the model's order: sorted, but with a binary task's positive last.

    >>> order_classes(["covid", "non-covid"], None)
    ['non-covid', 'covid']
    """
    classes = sorted(set(labels))
    shown = ", ".join(classes)
    if len(classes) < 2:
        raise CovnetError(f"The data has one class ({shown}); training needs at least two.")
    if len(classes) > 2:
        if positive is not None:
            raise CovnetError(f"--data.positive is for two classes; the data has {shown}.")
        return classes
    if positive is None:
        positives = [name for name, other in (classes, classes[::-1]) if _is_positive(name, other)]
    else:
        positives = [name for name in classes if spelling(name) == spelling(positive)]
    if len(positives) != 1:
        cause = (
            "The class names do not say which is positive"
            if positive is None
            else f"The positive class {positive!r} is not in the data"
        )
        raise CovnetError(f"{cause}. Pass --data.positive with one of: {shown}.")
    return sorted(classes, key=lambda name: name == positives[0])


def order_grades(labels: Iterable[str], order: Sequence[str]) -> list[str]:
    """Return the class names in an order that the user has given, in any spelling."""
    by_spelling = {spelling(label): label for label in labels}
    if len(by_spelling) < 2 or sorted(map(spelling, order)) != sorted(by_spelling):
        raise CovnetError(
            f"data.order lists {', '.join(order)}, and the data has "
            f"{', '.join(by_spelling.values())}. List each of at least two classes once."
        )
    return [by_spelling[spelling(name)] for name in order]


def match_classes(labels: Iterable[str], classes: Sequence[str]) -> dict[str, str]:
    """Map another dataset's labels to a model's classes of the same name."""
    by_spelling = {spelling(name): name for name in classes}
    labels = sorted(set(labels))
    if unknown := [label for label in labels if spelling(label) not in by_spelling]:
        raise CovnetError(
            f"The model has no class named {', '.join(unknown)}. Classes are matched by name. Map "
            f"them with --data.rename, as in --data.rename='{{{unknown[0]}: CLASS}}'. The "
            f"model's classes are {', '.join(classes)}."
        )
    return {label: by_spelling[spelling(label)] for label in labels}
