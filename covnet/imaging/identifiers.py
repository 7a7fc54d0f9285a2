"""What two spellings of one patient id or file name have in common."""

import re
import unicodedata


def identifier(text: str) -> str:
    """Return an id without what keyboards, operating systems and spreadsheets change in it.

    That is letter case, the encoding of accents, spaces, invisible characters, the kind of dash,
    and the format of a whole number. Every reader compares ids through this function.

    Example:
        >>> identifier("007"), identifier("4711.0"), identifier(" Case\u00a0 12 ")
        ('7', '4711', 'case12')
    """
    text = unicodedata.normalize("NFKC", text).casefold()
    text = "".join(
        "-" if unicodedata.category(letter) == "Pd" or letter == "−" else letter
        for letter in text
        if unicodedata.category(letter) != "Cf"
    )
    # A space between two digits stays, or `1 23` and `12 3` would be one id.
    text = re.sub(r"(?<!\d) | (?!\d)", "", " ".join(text.split())).removeprefix("'")
    number = re.fullmatch(r"0*(\d+)(?:[.,]0{1,2}|\.0+)?", text)
    return number[1] if number else text
