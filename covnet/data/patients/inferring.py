"""Infer which slices belong to one patient, from file order and image likeness.

Splitting one person across groups leaks, which is worse than merging two. Thresholds are set
against pairs of slices that are presumed to be unrelated, that is, from different patients of
the same dataset. How alike those look depends on the scanner and the cropping.
``docs/reference/patients.md`` has the method.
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

# An image that is repeated more often is a placeholder. It would join all of its neighbours.
_MAX_COPIES = 5
_UNRELATED_PAIRS = 1000
# No threshold is set higher than this. With few patients, many random pairs are of one person.
_SURE_SERIES = 12.0

# Joining consecutive files.
_MIN_RUN_SERIES = 4.0  # Below this, neighbouring files are never taken for one series.
_SPLIT_COST = 2.0  # The cost of splitting a patient. Joining two patients costs 1.
_BRIDGE_REACH = 3
_BRIDGE_MARGIN = 1.25  # The best of several pairs scores higher than one, by chance alone.
_SHORT_RUN_SHARE = 0.2  # as a share of the typical run's length

# Joining similar slices, wherever their files lie.
_CANDIDATES = 2
_ROUNDS = 4
_UNRELATED_RANK = 64  # A look-alike this far down the list is presumed to be someone else.
_DEVIATIONS = 3.0
_MIN_DEVIATION = Likeness(anatomy=0.08, series=0.8)  # A small sample understates the spread.
_MIN_MATCH = Likeness(anatomy=0.55, series=7.0)
_DUPLICATE_ANATOMY = 0.9
_CLEAR_ANATOMY = 0.8  # Two patients on one scanner, at one level of the chest, reach 0.75.
_MAX_DOUBTS = 2
_SIZE_PENALTY = 0.6  # Times the log of a group's size, as larger groups match by chance.

# Joining the fragments of scans, if the files are in a random order.
_UNORDERED = 0.75  # The order is random if this share of neighbouring files is unrelated.
_MIN_PAIRS_IN_GROUPS = 0.2  # Per slice. With fewer, each image seems to be its own patient.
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
    # File order does not apply to a file that is alone in its folder, such as a whole scan.
    loose = {row: folders[row] for row in distinct if len(by_folder[folders[row]]) > 1}
    _join_lookalikes(groups, distinct, None if unordered else _DoubtfulJoins(groups, loose))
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
        number_of_root: dict[int, int] = {}
        roots = (self.sets[row] for row in range(len(self.signatures)))
        return np.array(
            [number_of_root.setdefault(root, len(number_of_root)) for root in roots], dtype=np.int64
        )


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
        if length <= _SHORT_RUN_SHARE * typical:
            sides = cuts[max(index - 1, 0) : index + 1]
            groups.join([sides[groups.series(sides).argmax()]])


def _random_pairs(folders: list[list[int]]) -> list[Pair]:
    """Draw the pairs that would be neighbours if file names meant nothing.

    A large folder is a class, whose slices may be alike for sharing a scanner, so its pairs
    are drawn within it. A small one may be a single patient, so its files are paired with any.
    """
    rng = np.random.default_rng(0)
    everyone = [row for rows in folders for row in rows]
    sizes = np.array([len(rows) for rows in folders])
    pairs = []
    for index in rng.choice(len(folders), _UNRELATED_PAIRS, p=sizes / len(everyone)):
        rows = folders[index]
        pool = rows if len(rows) > len(everyone) / 8 else everyone
        pairs.append((rows[rng.integers(len(rows))], pool[rng.integers(len(pool))]))
    return [(first, second) for first, second in pairs if first != second]


def _share_across(neighbours: NDArray[np.float64], unrelated: NDArray[np.float64]) -> float:
    """Estimate the share of neighbouring files that show two patients.

    Neighbours are a mixture of pairs within a patient and pairs across two, and the latter score
    as unrelated pairs do. Their share is estimated from the low scores, as for a false discovery
    rate. In shuffled files the share is 1, and almost nothing is joined.
    """
    low = np.count_nonzero(neighbours <= np.median(unrelated))
    # One standard error more, or a small shuffled set could pass for ordered by chance.
    return float(min(1.0, 2 * (low + np.sqrt(low + 1)) / len(neighbours)))


def _run_threshold(neighbours: NDArray[np.float64], unrelated: NDArray[np.float64]) -> float:
    """Find the score above which neighbouring files are better taken for one patient."""
    thresholds = np.arange(_MIN_RUN_SERIES, _SURE_SERIES, 0.05)

    def share_above(scores: NDArray[np.float64]) -> NDArray[np.float64]:
        # With a smooth step, the choice does not depend on a single pair.
        return np.array([expit((scores - threshold) / 0.25).mean() for threshold in thresholds])

    wrong = _share_across(neighbours, unrelated) * share_above(unrelated)
    right = share_above(neighbours) - wrong
    return float(thresholds[np.argmax(_SPLIT_COST * right - wrong)])


class _DoubtfulJoins:
    """Limits the joins that may be of two patients, so that they cannot form a long chain.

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


def _join_lookalikes(groups: _Groups, rows: list[int], doubts: _DoubtfulJoins | None) -> None:
    """Join groups, wherever they lie, in which two slices are too alike to be unrelated."""
    numbers = groups.numbers()[rows]
    if len(np.unique(numbers)) < 2:
        return
    searches = [Lookalikes(groups.signatures, rows, same_tones=same) for same in (False, True)]
    rank = min(_UNRELATED_RANK, len(rows) // 8)
    pending = np.arange(len(rows))
    sample = pending[:: 1 + len(rows) // _UNRELATED_PAIRS]
    unrelated = searches[0].nearest(sample, numbers, range(rank, rank + 1))
    match = _match_threshold([groups.likeness(*pair) for pair in unrelated])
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


def _match_threshold(unrelated: list[Likeness]) -> Likeness:
    """Find the likeness that similar slices of different patients seldom reach."""
    from scipy.stats import median_abs_deviation

    if not unrelated:
        return _MIN_MATCH
    deviation = np.maximum(median_abs_deviation(unrelated, scale="normal"), _MIN_DEVIATION)
    match = np.median(unrelated, axis=0) + _DEVIATIONS * deviation
    return Likeness(*np.clip(match, _MIN_MATCH, (_DUPLICATE_ANATOMY, _SURE_SERIES)))


def _join_fragments(groups: _Groups, rows: list[int], folders: Sequence[str]) -> None:
    """Join groups, closest first, that lie not much further apart than slices within a group.

    Without file order a scan is left in several groups, and no test tells those from similar
    patients. So both are joined, as far as the data can still be split.
    """
    numbers = groups.numbers()[rows]
    order = np.argsort(numbers, kind="stable").tolist()
    pairs_in_groups = [
        (first, second) for first, second in pairwise(order) if numbers[first] == numbers[second]
    ]
    if len(pairs_in_groups) <= _MIN_PAIRS_IN_GROUPS * len(rows):
        return
    keys = traits(groups.signatures, rows, numbers)

    def distances(pairs: list[Pair]) -> NDArray[np.float64]:
        return np.array([1 - keys[first] @ keys[second] for first, second in pairs], np.float64)

    # Distances within a whole scan are far smaller than between scans, so scans stay apart.
    reach = _REACH * np.median(distances(pairs_in_groups))
    pairs = list(closest(keys, np.arange(len(rows)), numbers, range(_FRAGMENT_CANDIDATES)))
    gaps = distances(pairs)

    largest = _largest_group(len(rows))
    totals = Counter(folders)
    slices_by_folder: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for row, folder in enumerate(folders):
        slices_by_folder[groups.sets[row]][folder] += 1
    for index in np.argsort(gaps, kind="stable")[: np.count_nonzero(gaps <= reach)]:
        first, second = (groups.sets[rows[position]] for position in pairs[index])
        if first == second or sum(map(groups.sets.subset_size, (first, second))) > largest:
            continue
        joined = slices_by_folder[first] + slices_by_folder[second]
        if all(
            _FOLDS * joined[folder] <= totals[folder]
            for folder in slices_by_folder[first] & slices_by_folder[second]
        ):
            groups.join([(first, second)])
            slices_by_folder[groups.sets[first]] = joined
