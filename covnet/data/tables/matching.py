"""Finding the DICOM series that a row of a table means."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, timedelta
from functools import cache

from dateutil.parser import parse
from pydicom.datadict import dictionary_VR, keyword_dict

from covnet.errors import CovnetError
from covnet.imaging import Source
from covnet.imaging.identifiers import identifier

KEYS = ("SeriesInstanceUID", "StudyInstanceUID", "AccessionNumber", "PatientID")
"""The tags that can find a scan on their own, the most exact first."""
# StudyID is not among these, because people use the heading "Study ID" for their own numbers.
NARROWING = tuple(
    keyword
    for keyword in keyword_dict
    if re.match(r"(Study|Series|Acquisition|Content)(Date|Time|Number|Description)$", keyword)
    or keyword in ("BodyPartExamined", "ConvolutionKernel", "ProtocolName")
)
"""The tags that tell one patient's scans apart."""
_EXCEL_EPOCH = date(1899, 12, 30)


@cache
def _readings(keyword: str, text: str) -> frozenset[str]:
    """Return what a value may stand for. A date such as 01/04/2020 has two readings."""
    kind, value = dictionary_VR(keyword), identifier(text)
    if kind == "TM":
        return frozenset([identifier(value.replace(":", "").partition(".")[0])])
    if kind != "DA":
        return frozenset([value])
    if re.fullmatch(r"\d{5}", value):
        return frozenset([str(_EXCEL_EPOCH + timedelta(int(value)))])
    days = set()
    for day_first in {False, not re.match(r"\d{4}", value)}:
        with suppress(ValueError, OverflowError):
            days.add(str(parse(value if value.isdigit() else text, dayfirst=day_first).date()))
    return frozenset(days or [value])


class Tags:
    """The headers of some scans, read once.

    Args:
        sources: The scans.
        key: The tag that `find` looks for.

    Attributes:
        has_key: Whether any scan has that tag.
    """

    def __init__(self, sources: Sequence[Source], key: str | None) -> None:
        self._sources = sources
        self._values: dict[tuple[Source, str], str] = {}
        self._by_key = defaultdict(list)
        for source in sources if key else ():
            if value := self._value(source, str(key)):
                self._by_key[value].append(source)
        self._key, self.has_key = str(key), bool(self._by_key)

    def _value(self, source: Source, keyword: str) -> str:
        if (source, keyword) not in self._values:
            text = source.tag(keyword)
            self._values[source, keyword] = min(_readings(keyword, text)) if text else ""
        return self._values[source, keyword]

    def occur(self, keyword: str, texts: Sequence[str]) -> bool:
        """Say whether any header has one of these values. An anonymiser may have changed all."""
        wanted = {reading for text in texts if text for reading in _readings(keyword, text)}
        return any(self._value(source, keyword) in wanted for source in self._sources)

    def find(self, text: str) -> list[Source]:
        """Return the scans whose key tag has this value."""
        return [
            source for value in sorted(_readings(self._key, text)) for source in self._by_key[value]
        ]

    def narrow(self, sources: list[Source], given: Mapping[str, str]) -> list[Source]:
        """Drop the DICOM series that differ from a row in any of its tags."""
        for keyword, text in given.items():
            wanted = _readings(keyword, text)
            kept = [
                source
                for source in sources
                if source.kind != "dicom" or self._value(source, keyword) in wanted
            ]
            # Values from headers identify people, so no message quotes one.
            if len({self._value(source, keyword) for source in kept} - {""}) > 1:
                raise CovnetError(f"the {keyword} fits two scans. Write it as YYYY-MM-DD")
            sources = kept
        return sources
