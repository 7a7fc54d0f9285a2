"""Text as LaTeX that compiles without further packages."""

import re
import unicodedata

_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)
_IN_MATH = {
    **{sign: sign for sign in "<>|"},
    **{"≤": r"\le", "≥": r"\ge", "≠": r"\ne", "≈": r"\approx", "×": r"\times", "±": r"\pm"},
    **{"→": r"\to", "←": r"\gets", "·": r"\cdot", "÷": r"\div", "∞": r"\infty", "−": "-"},
    **{"°": r"^\circ", "²": "^2", "³": "^3", "µ": r"\mu"},
}
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"


def _greek(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return name.title() if letter.isupper() else name.lower()


_COMMANDS = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    # A row that starts with one of these would be an argument of the line break before it.
    **{"[": "{[}", "*": "{*}"},
    **{"–": "--", "—": "---", "“": "``", "”": "''", "‘": "`", "’": "'", '"': r"\texttt{\char34}"},
    **{"`": r"\textasciigrave{}", "ß": r"{\ss}", "ø": r"{\o}", "Ø": r"{\O}", "ł": r"{\l}"},
    **{"Ł": r"{\L}", "æ": r"{\ae}", "Æ": r"{\AE}", "œ": r"{\oe}", "Œ": r"{\OE}", "ı": r"{\i}"},
    **{sign: f"${command}$" for sign, command in _IN_MATH.items()},
    **{letter: f"$\\{_greek(letter)}$" for letter in _GREEK},
}


def escaped(text: str) -> str:
    r"""Return any text as LaTeX in plain ASCII.

    A character that LaTeX's standard fonts lack is written as its Unicode number.

    >>> print(escaped("Zürich: 5% ≥ x_1, 肺"))
    Z\"{u}rich: 5\% $\ge$ x\_1, (U+80BA)
    """
    text = re.sub(r"(?<![\w-])-(?=\d\.)", "−", unicodedata.normalize("NFC", text))
    return "".join(map(_character, " ".join(text.split()).replace("--", "-\0-")))


def _character(character: str) -> str:
    if character == "\0":  # it keeps two hyphens from becoming a dash
        return "{}"
    if character in _COMMANDS:
        return _COMMANDS[character]
    if character.isascii() and character.isprintable():
        return character
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    return f"(U+{ord(character):04X})"
