"""Which patients of other data a model has already been trained on."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from covnet.data.cohort import Cohort
from covnet.data.patients.copies import is_flat, near_copies, sampled_rows
from covnet.data.patients.likeness import Likeness, compare, signature
from covnet.data.patients.numbering import is_counter
from covnet.data.patients.roster import Roster, patient_ids
from covnet.segmentation.probes import spread

_SLICES = 5
_STRANGERS = 31  # A patient is compared with this many others, to see how alike strangers are.
# This many patients with a shared number are enough to tell whether two collections number the
# same people.
_MOST_COMPARED = 64
# A follow-up is among the share q of patients who look most like it with probability q ** 0.25.
_FOLLOW_UP = 0.25
_CLEAR_ODDS = 10
_SAME_ANATOMY = 0.7


class Overlap(NamedTuple):
    """The patients who are known to a model, and whether the others are known to be new."""

    patients: set[str]
    is_settled: bool


def returning_patients(new: Cohort, trained: pd.DataFrame, roster: Roster) -> Overlap:
    """Return the patients of `new` whom an id, a header or a copied slice shows to be known.

    Two collections may both have a patient `1`, so for such ids the anatomy decides.

    Args:
        new: The other data.
        trained: The training and validation rows of the run's `split.csv`.
        roster: What is known of the run's patients.
    """
    table, trained_patients = new.table, set(trained["patient"])
    equal = table[table["fingerprint"].isin(trained["fingerprint"]) & table["open"].astype(bool)]
    known = {
        str(name)
        for name, rows in equal.groupby("patient").groups.items()
        if not all(is_flat(new.thumbnail(row)) for row in rows)
    }
    known |= _with_near_copies(new, roster, trained_patients)
    # Folders, an anonymiser and every site may each count from 1, so each pair is weighed apart.
    numberings: dict[tuple[str, ...], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    matched: dict[tuple[str, ...], str] = {}
    for name, patient_id in patient_ids(new):
        holders = roster.holders(patient_id.key)
        if not is_counter(patient_id.text):
            known |= {name for _, holder in holders if holder in trained_patients}
            continue
        for origin, holder in holders:
            # The most specific spelling comes first.
            if (
                matched.setdefault((name, patient_id.origin, origin), patient_id.key)
                == patient_id.key
            ):
                numberings[patient_id.origin, origin, _site(name), _site(holder)][name].add(holder)
    anatomies, doubtful, placed = _Anatomies(new, roster), set[str](), set[str]()
    for _, namesakes in sorted(numberings.items()):
        suspects = {
            name for name, holders in namesakes.items() if holders & trained_patients
        } - known
        alike, odds = anatomies.weigh(namesakes) if suspects else (set(), 0.0)
        known |= suspects if odds > 0 else suspects & alike
        if odds > 0:
            placed |= namesakes.keys()
        elif odds > -np.log(_CLEAR_ODDS):
            doubtful |= suspects
    return Overlap(known, roster.covers(trained) and doubtful <= known | placed)


def _site(patient: str) -> str:
    return patient.replace(":", "/").rpartition("/")[0]


def _with_near_copies(new: Cohort, roster: Roster, trained_patients: set[str]) -> set[str]:
    table = new.table
    old = [number for number, (name, *_) in enumerate(roster.images) if name in trained_patients]
    rows = sampled_rows(table[table["open"].astype(bool)])

    def image(at: int) -> np.ndarray:
        return roster.image(old[at]) if at < len(old) else new.thumbnail(rows[at - len(old)])

    sides = np.repeat([0, 1], [len(old), len(rows)])
    pairs = near_copies(image, sides, first=len(old))
    return {table["patient"][rows[pair.second - len(old)]] for pair in pairs}


class _Anatomies:
    """Compares new patients with those of a roster."""

    def __init__(self, new: Cohort, roster: Roster) -> None:
        rows = new.table.groupby("patient").indices
        self._images: dict[str, list[int]] = defaultdict(list)
        for number, (name, *_) in enumerate(roster.images):
            self._images[name].append(number)
        self._labels = {name: label for name, label, _ in roster.images}

        def signatures(name: str, *, is_new: bool) -> list[np.ndarray]:
            places, image = (rows, new.thumbnail) if is_new else (self._images, roster.image)
            return [signature(image(places[name][at])) for at in spread(len(places[name]), _SLICES)]

        self._signatures = cache(signatures)
        self._rng = np.random.default_rng(0)

    def weigh(self, namesakes: dict[str, set[str]]) -> tuple[set[str], float]:
        """Return who clearly is the old patient of their number, and the log-odds that all are.

        A single follow-up scan is weak evidence, so the evidence of all patients is added up.
        """
        alike, odds = set(), 0.0
        for count, name in enumerate(self._rng.permutation(sorted(namesakes)).tolist()):
            if not (holders := sorted(namesakes[name] & self._images.keys())):
                continue
            likeness = self._likeness(name, holders)
            if count >= _MOST_COMPARED and likeness.anatomy < _SAME_ANATOMY:
                continue
            strangers = self._strangers(holders)
            closer = sum(
                self._likeness(name, [stranger]).series >= likeness.series for stranger in strangers
            )
            if not closer and likeness.anatomy >= _SAME_ANATOMY:
                alike.add(name)
            if count < _MOST_COMPARED:
                # Among strangers these shares are uniform, also for the best of several holders.
                shares = 1 - (1 - np.array([closer, closer + 1]) / (len(strangers) + 1)) ** len(
                    holders
                )
                shares = shares.clip([0, 1e-9], [1 - 1e-9, 1])
                odds += float(np.log(np.ptp(shares**_FOLLOW_UP) / np.ptp(shares)))
        return alike, odds

    def _likeness(self, name: str, others: list[str]) -> Likeness:
        theirs = [one for other in others for one in self._signatures(other, is_new=False)]
        pairs = [compare(a, b) for a in self._signatures(name, is_new=True) for b in theirs]
        return Likeness(*np.max(pairs, axis=0))

    def _strangers(self, holders: list[str]) -> list[str]:
        """Draw others, first of the same class: both collections may number class by class."""
        others = self._rng.permutation(sorted(self._images.keys() - set(holders))).tolist()
        label = self._labels[holders[0]]
        return sorted(others, key=lambda other: self._labels[other] != label)[:_STRANGERS]
