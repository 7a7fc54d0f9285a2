"""Which patients of other data a model has already been trained on."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import numpy as np
import pandas as pd
from scipy.stats import norm

from covnet.data.cohort import Cohort
from covnet.data.copies import find_copies
from covnet.data.likeness import compare, signature
from covnet.data.people import is_counter
from covnet.imaging.dicom.patients import key_of
from covnet.imaging.identifiers import identifier
from covnet.segmentation.open_lungs import spread

_PSEUDONYM = re.compile(r"(patient|inferred)-\d{4,}x*")
_SLICES = 5
_RIVALS = 15
_RISK = 0.01
_SAME_ANATOMY = 0.7


def returning_patients(new: Cohort, trained: pd.DataFrame, old: Cohort | None) -> set[str]:
    """Return the patients of `new` whom an id, a header or a copied slice shows to be known.

    Two collections may both have a patient `1`, so for such ids the anatomy decides.

    Args:
        new: The other data.
        trained: The training and validation rows of the run's `split.csv`.
        old: Those rows with their headers and pixels, if the training data is still there.
    """
    table = new.table
    known = set(table["patient"][table["fingerprint"].isin(trained["fingerprint"])])
    holders: dict[str, str] = {}
    for name in trained["patient"].unique():
        if not _PSEUDONYM.fullmatch(name):
            holders[_key(name.partition(":")[2] or name)] = holders[_key(name)] = name
    if old is not None:
        holders |= {key: name for name, key, _ in _ids(old)}
        copies = (sorted(pair[:2]) for pair in find_copies(new, old))
        known |= {table["patient"][int(a)] for a, b in copies if a < len(new) <= b}
    namesakes = {}
    for name, key, text in _ids(new):
        if key not in holders:
            continue
        if not is_counter(text):
            known.add(name)
        elif old is not None and holders[key] in set(old.table["patient"]):
            namesakes[name] = holders[key]
        elif not identifier(text).isdigit():
            known.add(name)
    if old is not None and namesakes:
        known |= _alike(new, old, namesakes)
    return known


def _key(text: str) -> str:
    return key_of(text) or identifier(text)


def _ids(cohort: Cohort) -> Iterator[tuple[str, str, str]]:
    """Yield each patient with the key and the text of every id that they have."""
    rows = cohort.table.drop_duplicates("item")
    seen = set()
    for number, name in zip(rows["item"], rows["patient"], strict=True):
        item = cohort.items[number]
        text = (item.patient or "").removeprefix(f"{item.columns.get('source')}:")
        if text and (name, text) not in seen:
            seen.add((name, text))
            yield name, _key(text), text
        if item.source.patient:
            header = item.source.tag("PatientID") or ""
            by_id = key_of(header) == item.source.patient
            yield name, item.source.patient, header if by_id else item.source.patient


def _alike(new: Cohort, old: Cohort, namesakes: dict[str, str]) -> set[str]:
    """Return the new patients who look more like their namesakes than strangers would.

    One follow-up scan may show little of that. So if the namesakes as a whole are alike, the two
    collections share their numbering, and all count as known.
    """
    rows: dict[Cohort, dict[str, list[int]]] = {new: defaultdict(list), old: defaultdict(list)}
    for cohort, by_patient in rows.items():
        for row, name in enumerate(cohort.table["patient"]):
            by_patient[name].append(row)

    @cache
    def signatures(cohort: Cohort, name: str) -> list[np.ndarray]:
        own = rows[cohort][name]
        return [signature(cohort.thumbnail(own[at])) for at in spread(len(own), _SLICES)]

    def likeness(name: str, other: str) -> float:
        return max(
            compare(a, b).anatomy for a in signatures(new, name) for b in signatures(old, other)
        )

    everyone, rng = list(rows[old]), np.random.default_rng(0)
    places, sure = [], set()
    for name, namesake in namesakes.items():
        rivals = [str(n) for n in rng.permutation(everyone) if n != namesake][:_RIVALS]
        own = likeness(name, namesake)
        closer = sum(likeness(name, rival) >= own for rival in rivals)
        places.append((closer + 0.5) / (len(rivals) + 1))
        if not closer and own >= _SAME_ANATOMY:
            sure.add(name)
    # Among strangers the places are uniform, so their normal scores sum to a normal value.
    together = norm.cdf(norm.ppf(places).sum() / np.sqrt(len(places))) < _RISK
    return set(namesakes) if together else sure
