"""Infer which slices belong to one patient, from file order and image likeness.

Splitting one person across groups leaks, which is worse than merging two. Thresholds are set
against pairs of presumed strangers from the same dataset, since how alike strangers look depends
on the scanner and the cropping. ``docs/reference/patients.md`` has the method.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from covnet.data.patients.likeness import (
    SIGNATURE_BYTES,
    Likeness,
    Lookalikes,
    closest,
    compare,
    is_blank,
    traits,
)

Pair = tuple[int, int]

_MAX_COPIES = 5  # An image repeated more often is a placeholder, which would chain its neighbours.
_STRANGER_PAIRS = 1000
_SURE_SERIES = 12.0  # Caps thresholds: with few patients, many random pairs are one person.

# Runs of files.
_MIN_RUN_SERIES = 4.0  # Below this, neighbouring files are never taken for one series.
_SPLIT_COST = 2.0  # Of cutting a patient's run, where joining two patients costs 1.
_BRIDGE_REACH = 3
_BRIDGE_MARGIN = 1.25  # The best of several pairs scores higher than one, by chance alone.
_SCRAP_SHARE = 0.2  # Of the typical run's length.

# Look-alikes.
_CANDIDATES = 2
_ROUNDS = 4
_STRANGER_RANK = 64  # A look-alike this far down the list is presumed to be someone else.
_DEVIATIONS = 3.0
_MIN_DEVIATION = Likeness(anatomy=0.08, series=0.8)  # A few strangers understate their spread.
_MIN_MATCH = Likeness(anatomy=0.55, series=7.0)
_DUPLICATE_ANATOMY = 0.9
_CLEAR_ANATOMY = 0.8  # Strangers from one scanner, at one level of the chest, reach 0.75.
_MAX_DOUBTS = 2
_SIZE_PENALTY = 0.6  # Per log slice: larger groups have more chances to match by luck.

# Fragments, where file order says nothing.
_UNORDERED = 0.75  # It says nothing once this share of neighbouring files are strangers.
_MIN_MATES = 0.2  # Per slice. With fewer, the images seem to be of a patient each.
_FRAGMENT_CANDIDATES = 8
_REACH = 4.0  # In typical distances between two slices of one group.
_FOLDS = 5  # A folder may be a class, of which every fold needs a group.


def infer_patients(signatures: NDArray[np.uint8], folders: Sequence[str]) -> NDArray[np.int64]:
    """Group slices by the person they seem to show.

    Args:
        signatures: ``(N, SIGNATURE_BYTES)``, from :func:`signature`, in natural file order.
        folders: Each file's folder. Order means something only within one folder.

    Returns:
        ``(N,)`` groups, numbered from 0 by first appearance.

    Raises:
        ValueError: If there is not one signature for each entry of ``folders``.
    """
    if signatures.shape != (len(folders), SIGNATURE_BYTES):
        raise ValueError(
            f"Expected signatures of shape {(len(folders), SIGNATURE_BYTES)}, one for each file, "
            f"not {signatures.shape}."
        )
    groups = _Groups(signatures)
    copies = _join_copies(groups)
    informative = ~is_blank(signatures)
    for rows in copies:
        if len(rows) > _MAX_COPIES:
            informative[rows[1:]] = False

    by_folder = defaultdict(list)
    for row in np.flatnonzero(informative).tolist():
        by_folder[folders[row]].append(row)
    distinct = [rows[0] for rows in copies if informative[rows[0]]]
    unordered = _join_runs(groups, list(by_folder.values()))
    # A file alone in its folder, such as a whole scan, has no order to lose.
    loose = {row: folders[row] for row in distinct if len(by_folder[folders[row]]) > 1}
    _join_lookalikes(groups, distinct, None if unordered else _Doubts(groups, loose))
    if unordered:
        _join_fragments(groups, list(loose), folders)
    return groups.numbers()


class _Groups:
    """Slices, the groups they form so far, and every comparison made between them."""

    def __init__(self, signatures: NDArray[np.uint8]) -> None:
        from scipy.cluster.hierarchy import DisjointSet

        self.signatures = signatures
        self.sets = DisjointSet(range(len(signatures)))
        self._compared: dict[Pair, Likeness] = {}

    def likeness(self, first: int, second: int) -> Likeness:
        pair = min(first, second), max(first, second)
        if pair not in self._compared:
            self._compared[pair] = compare(self.signatures[pair[0]], self.signatures[pair[1]])
        return self._compared[pair]

    def series(self, pairs: Iterable[Pair]) -> NDArray[np.float64]:
        return np.array([self.likeness(*pair).series for pair in pairs])

    def join(self, pairs: Iterable[Pair]) -> None:
        for pair in pairs:
            self.sets.merge(*pair)

    def numbers(self) -> NDArray[np.int64]:
        seen: dict[int, int] = {}
        roots = (self.sets[row] for row in range(len(self.signatures)))
        return np.array([seen.setdefault(root, len(seen)) for root in roots], dtype=np.int64)


def _join_copies(groups: _Groups) -> list[list[int]]:
    """Join identical images, and return the rows of each distinct one."""
    copies = defaultdict(list)
    for row, content in enumerate(groups.signatures):
        copies[hashlib.sha256(content.tobytes()).digest()].append(row)
    for rows in copies.values():
        groups.join(pairwise(rows))
    return list(copies.values())


def _join_runs(groups: _Groups, folders: list[list[int]]) -> bool:
    """Join files that follow one another in a folder and look like one series.

    Returns:
        Whether the files' order was found to carry no information.
    """
    neighbours = [pair for rows in folders for pair in pairwise(rows)]
    if not neighbours:
        return False
    scores = groups.series(neighbours), groups.series(_random_pairs(folders))
    threshold = _run_threshold(*scores)
    for rows in folders:
        cuts = np.flatnonzero(groups.series(pairwise(rows)) < threshold) + 1
        runs = [rows[start:stop] for start, stop in pairwise([0, *cuts, len(rows)])]
        for run in runs:
            groups.join(pairwise(run))
        _mend_cuts(groups, runs, threshold)
    return _share_across(*scores) >= _UNORDERED


def _mend_cuts(groups: _Groups, runs: list[list[int]], threshold: float) -> None:
    """Undo those cuts between one folder's runs that seem to lie within a scan."""
    cuts = [(before[-1], after[0]) for before, after in pairwise(runs)]
    # One odd or misplaced slice must not cut a scan in two.
    for before, after in pairwise(runs):
        bridges = product(before[-_BRIDGE_REACH:], after[:_BRIDGE_REACH])
        if groups.series(bridges).max() >= threshold + _BRIDGE_MARGIN:
            groups.join([(before[-1], after[0])])
    # The tip or base of a lung resembles little else, and is left over at a scan's end.
    lengths = [len(run) for run in runs]
    typical = np.median(np.repeat(lengths, lengths))  # The run that the median slice is in.
    for index, length in enumerate(lengths):
        if length <= _SCRAP_SHARE * typical:
            sides = cuts[max(index - 1, 0) : index + 1]
            groups.join([sides[groups.series(sides).argmax()]])


def _random_pairs(folders: list[list[int]]) -> list[Pair]:
    """Draw the pairs that would be neighbours if file names meant nothing.

    A large folder is a class, whose slices may be alike for sharing a scanner, so its strangers
    come from within. A small one may be a single patient, so its strangers come from anywhere.
    """
    rng = np.random.default_rng(0)
    everyone = [row for rows in folders for row in rows]
    sizes = np.array([len(rows) for rows in folders])
    pairs = []
    for index in rng.choice(len(folders), _STRANGER_PAIRS, p=sizes / len(everyone)):
        rows = folders[index]
        pool = rows if len(rows) > len(everyone) / 8 else everyone
        pairs.append((rows[rng.integers(len(rows))], pool[rng.integers(len(pool))]))
    return [(first, second) for first, second in pairs if first != second]


def _share_across(neighbours: NDArray[np.float64], strangers: NDArray[np.float64]) -> float:
    """Estimate the share of neighbouring files that show two patients.

    Neighbours are a mixture of pairs within a patient and pairs across two, and the latter score
    as strangers do. Their share is estimated from the low scores, as for a false discovery rate.
    In shuffled files it is all of them, and next to nothing is joined.
    """
    low = np.count_nonzero(neighbours <= np.median(strangers))
    # One standard error more, or a small shuffled set could pass for ordered by chance.
    return float(min(1.0, 2 * (low + np.sqrt(low + 1)) / len(neighbours)))


def _run_threshold(neighbours: NDArray[np.float64], strangers: NDArray[np.float64]) -> float:
    """Find the score above which neighbouring files are better taken for one patient."""
    thresholds = np.arange(_MIN_RUN_SERIES, _SURE_SERIES, 0.05)

    def share_above(scores: NDArray[np.float64]) -> NDArray[np.float64]:
        # A soft step keeps the choice from hanging on a single pair.
        return np.array([expit((scores - threshold) / 0.25).mean() for threshold in thresholds])

    wrong = _share_across(neighbours, strangers) * share_above(strangers)
    right = share_above(neighbours) - wrong
    return float(thresholds[np.argmax(_SPLIT_COST * right - wrong)])


class _Doubts:
    """Limits the joins that may be of strangers, so that they cannot form a chain.

    On one scanner nearly everyone has a look-alike. Where the groups are whole scans already, a
    doubtful join is worth its risk only for a repeated scan, which is filed in the same folder.
    """

    def __init__(self, groups: _Groups, folders: Mapping[int, str]) -> None:
        self._sets, self._folders = groups.sets, folders
        self._joined: Counter[int] = Counter()

    def admit(self, pair: Pair) -> bool:
        """Say whether a doubtful pair may be joined, and count it if so."""
        members = self._sets.subset(pair[0]) | self._sets.subset(pair[1])
        folders = {self._folders[row] for row in pair if row in self._folders}
        if len(folders) > 1 or sum(self._joined[row] for row in members) >= _MAX_DOUBTS:
            return False
        self._joined[pair[0]] += 1
        return True


def _join_lookalikes(groups: _Groups, rows: list[int], doubts: _Doubts | None) -> None:
    """Join groups, wherever they lie, in which two slices are too alike to be strangers."""
    numbers = groups.numbers()[rows]
    if len(np.unique(numbers)) < 2:
        return
    searches = [Lookalikes(groups.signatures, rows, same_tones=same) for same in (False, True)]
    rank = min(_STRANGER_RANK, len(rows) // 8)
    pending = np.arange(len(rows))
    sample = pending[:: 1 + len(rows) // _STRANGER_PAIRS]
    strangers = searches[0].nearest(sample, numbers, range(rank, rank + 1))
    match = _match_threshold([groups.likeness(*pair) for pair in strangers])
    largest = _largest_group(len(rows))

    for _ in range(_ROUNDS):
        pairs = [
            pair
            for search in searches
            for pair in search.nearest(pending, numbers, range(_CANDIDATES))
        ]
        for pair in sorted(pairs, key=lambda pair: -groups.likeness(*pair).series):
            anatomy, series = groups.likeness(*pair)
            sizes = [groups.sets.subset_size(row) for row in pair]
            series -= _SIZE_PENALTY * np.log(min(sizes))
            matches = anatomy >= match.anatomy or series >= match.series
            is_clear = anatomy >= _CLEAR_ANATOMY or series >= _SURE_SERIES
            if groups.sets.connected(*pair):
                continue
            if anatomy >= _DUPLICATE_ANATOMY or (
                matches
                and sum(sizes) <= largest
                and (doubts is None or is_clear or doubts.admit(pair))
            ):
                groups.join([pair])
        # Slices whose group has grown have new nearest neighbours outside it.
        before, numbers = numbers, groups.numbers()[rows]
        pending = np.flatnonzero(np.bincount(numbers)[numbers] > np.bincount(before)[before])


def _largest_group(slices: int) -> int:
    return max(100, slices // 10)


def _match_threshold(strangers: list[Likeness]) -> Likeness:
    """Find the likeness that look-alike strangers seldom reach."""
    from scipy.stats import median_abs_deviation

    if not strangers:
        return _MIN_MATCH
    deviation = np.maximum(median_abs_deviation(strangers, scale="normal"), _MIN_DEVIATION)
    match = np.median(strangers, axis=0) + _DEVIATIONS * deviation
    return Likeness(*np.clip(match, _MIN_MATCH, (_DUPLICATE_ANATOMY, _SURE_SERIES)))


def _join_fragments(groups: _Groups, rows: list[int], folders: Sequence[str]) -> None:
    """Join groups, closest first, that lie not much further apart than slices within a group.

    Without file order a scan is left in several groups, and no test tells those from look-alike
    strangers. So both are joined, as far as the data can still be split.
    """
    numbers = groups.numbers()[rows]
    order = np.argsort(numbers, kind="stable").tolist()
    mates = [
        (first, second) for first, second in pairwise(order) if numbers[first] == numbers[second]
    ]
    if len(mates) <= _MIN_MATES * len(rows):
        return
    keys = traits(groups.signatures, rows, numbers)

    def distances(pairs: list[Pair]) -> NDArray[np.float64]:
        return np.array([1 - keys[first] @ keys[second] for first, second in pairs], np.float64)

    # Whole scans are tight beside the gaps between them, so this reach leaves them apart.
    reach = _REACH * np.median(distances(mates))
    pairs = list(closest(keys, np.arange(len(rows)), numbers, range(_FRAGMENT_CANDIDATES)))
    gaps = distances(pairs)

    largest = _largest_group(len(rows))
    totals = Counter(folders)
    held: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for row, folder in enumerate(folders):
        held[groups.sets[row]][folder] += 1
    for index in np.argsort(gaps, kind="stable")[: np.count_nonzero(gaps <= reach)]:
        first, second = (groups.sets[rows[position]] for position in pairs[index])
        if first == second or sum(map(groups.sets.subset_size, (first, second))) > largest:
            continue
        joined = held[first] + held[second]
        if all(_FOLDS * joined[folder] <= totals[folder] for folder in held[first] & held[second]):
            groups.join([(first, second)])
            held[groups.sets[first]] = joined
