"""How alike two slices are, judged from a small signature of each."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_SIDE = 64
_TONE_BINS = 128
_THUMBNAIL = slice(0, _SIDE * _SIDE)
_TONE = slice(_THUMBNAIL.stop, _THUMBNAIL.stop + _TONE_BINS)
_SIZE = slice(_TONE.stop, _TONE.stop + 8)
SIGNATURE_BYTES: int = _SIZE.stop

_OUTLINE_SIDE = 12
_TONE_WEIGHT = 5.0
_SEARCH_BLOCK = 2_000_000  # Pairs held at once, which bounds the search's memory.
_ALIGNMENT_STOP = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 2e-3)

COPY_SIDE = 128
_SAME_OUTLINE = 0.96
_LAYOUT_SIDE = 16
_SIZE_WEIGHT = 0.3  # Two numbers must not count as much as a whole thumbnail or histogram.
_TRAITS = 32
# Without this penalty, what a few small groups share by chance would be taken for a trait.
_RIDGE = 1e-3


def signature(image: Floats) -> NDArray[np.uint8]:
    """Reduce an image to ``SIGNATURE_BYTES`` bytes: a thumbnail, a histogram and its size.

    Args:
        image: ``(H, W)`` in [0, 1], at its native size.

    Example:
        >>> signature(np.zeros((300, 400), np.float32)).shape == (SIGNATURE_BYTES,)
        True
    """
    if image.ndim != 2 or image.size == 0:
        raise ValueError(f"Expected an image of shape (H, W), not {image.shape}.")
    grey = _to_bytes(image)
    thumbnail = cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    counts = np.bincount(grey.ravel(), minlength=256).reshape(_TONE_BINS, -1).sum(axis=1)
    # Square roots make the Euclidean distance of two histograms their Hellinger distance.
    tone = _to_bytes(np.sqrt(counts / grey.size, dtype=np.float32))
    size = np.array(image.shape, dtype="<u4").view(np.uint8)
    return np.concatenate([thumbnail.ravel(), tone, size], dtype=np.uint8)


def tones(signatures: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the images' grey histograms."""
    return signatures[:, _TONE]


def sizes(signatures: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Return the images' heights and widths."""
    return np.stack([_size(row) for row in signatures])


def is_blank(signatures: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Tell which images are too flat to show any anatomy."""
    return np.asarray(np.ptp(signatures[:, _THUMBNAIL], axis=1) <= 2)


class Likeness(NamedTuple):
    """What two slices have in common.

    Attributes:
        anatomy: Correlation of their fine structure, such as vessels and edges, once aligned.
            It survives a change of crop, scale, window or compression.
        series: Evidence that they come from one series: anatomy, and also framing, grey tones
            and image size. Different patients score about 3, and neighbouring slices about 10.
    """

    anatomy: float
    series: float


def compare(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> Likeness:
    """Compare two signatures."""
    fixed, moving = _thumbnail(first), _thumbnail(second)
    coarse = _shrink(fixed, _SIDE // 2), _shrink(moving, _SIDE // 2)
    framing = _correlation(*coarse)
    shape, warp = _align(*coarse)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    aligned = cv2.warpAffine(_fine_structure(moving), warp, (_SIDE, _SIDE), flags=flags)
    anatomy = _correlation(_fine_structure(fixed), np.asarray(aligned))

    tone = np.linalg.norm(first[_TONE] / 255 - second[_TONE] / 255)
    size = np.linalg.norm(np.log(_size(first) / _size(second)))
    # Each distance counts by its logarithm, with an offset so that none decides alone.
    series = (
        3 * anatomy
        - 0.5 * np.log(1.02 - framing)
        - 0.5 * np.log(1.01 - shape)
        - 2 * np.log(0.02 + tone)
        - 0.7 * np.log(0.05 + size)
    )
    return Likeness(anatomy, float(series))


def as_copies(first: Floats, second: Floats) -> float:
    """Return how well two images' fine structure agrees, once their grey levels and framing do.

    They are square and in [0, 1]. A signature would not do here: a copy that is cropped by a few
    pixels differs in it as much as the next slice of the scan.
    """
    from skimage.exposure import match_histograms

    side = min(max(min(len(first), len(second)), 16), COPY_SIDE)
    darker, lighter = sorted(
        (_to_bytes(_shrink(image, side)) for image in (first, second)), key=np.sum
    )
    # Brightening clips soft tissue to white, which would otherwise count as another anatomy.
    fixed, moving = (
        image.astype(np.float32) for image in (match_histograms(darker, lighter), lighter)
    )
    outline, warp = _align(_shrink(fixed, side // 4), _shrink(moving, side // 4), enlarge=4)
    if outline < _SAME_OUTLINE:
        return 0.0
    _, warp = _align(fixed, moving, warp, enlarge=1)
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    aligned = cv2.warpAffine(moving, warp, fixed.shape, None, flags, cv2.BORDER_REPLICATE)
    inner = slice(side // 16, -(side // 16))  # The rim may have been cropped.
    details = (
        _fine_structure(_blur(np.asarray(image), 0.8))[inner, inner] for image in (fixed, aligned)
    )
    return _correlation(*details)


class Lookalikes:
    """A quick search, for the few pairs that are worth a full comparison.

    Args:
        signatures: All slices.
        rows: Those to search among.
        same_tones: Look for like grey tones as well as a like outline. That finds the rest of
            a series better, but misses a copy in another window.
    """

    def __init__(self, signatures: NDArray[np.uint8], rows: list[int], *, same_tones: bool) -> None:
        self._rows = rows
        self._keys = np.stack([_outline(signatures[row]) for row in rows])
        if same_tones:
            tones = signatures[rows, _TONE].astype(np.float32)
            tones *= _TONE_WEIGHT / np.linalg.norm(tones, axis=1, keepdims=True)
            self._keys = np.hstack([self._keys, tones])

    def nearest(
        self, queries: NDArray[np.intp], groups: NDArray[np.int64], ranks: range
    ) -> Iterator[tuple[int, int]]:
        """Yield pairs of rows: each query with its closest look-alikes in other groups.

        Args:
            queries: Positions in ``rows``.
            groups: The group at each position.
            ranks: Which look-alikes to take; the closest has rank 0.
        """
        for query, other in closest(self._keys, queries, groups, ranks):
            yield self._rows[query], self._rows[other]


def closest(
    keys: Floats, queries: NDArray[np.intp], groups: NDArray[np.int64], ranks: range
) -> Iterator[tuple[int, int]]:
    """Search as :meth:`Lookalikes.nearest` does, among keys of equal norm; yield positions."""
    count = min(ranks.stop, len(groups))
    step = max(1, _SEARCH_BLOCK // len(groups))
    for start in range(0, len(queries), step):
        block = queries[start : start + step]
        distances = -keys[block] @ keys.T
        distances[groups[block, None] == groups] = np.inf
        for query, distance in zip(block, distances, strict=True):
            limit = np.partition(distance, count - 1)[count - 1]
            near = np.flatnonzero((distance <= limit) & (distance < np.inf))
            for other in near[np.argsort(distance[near], kind="stable")][ranks.start : count]:
                yield int(query), int(other)


def traits(signatures: NDArray[np.uint8], rows: list[int], groups: NDArray[np.int64]) -> Floats:
    """Describe slices by what stays the same within a group and differs between groups.

    Raw likeness mostly reflects the level of the chest. Even fragments of scans show what changes
    with the level, so a linear discriminant analysis of the groups can give that less weight.

    Args:
        signatures: All slices.
        rows: Those to describe.
        groups: The group at each position in ``rows``.

    Returns:
        A unit vector for each of ``rows``.
    """
    from scipy.linalg import eigh

    layouts = np.stack([_shrink(_thumbnail(signatures[row]), _LAYOUT_SIDE).ravel() for row in rows])
    log_sizes = np.log(sizes(signatures[rows]), dtype=np.float32)
    features = np.hstack(
        [
            _standardised(layouts / np.float32(255)),
            _standardised(signatures[rows, _TONE].astype(np.float32) / np.float32(255)),
            _SIZE_WEIGHT * _standardised(log_sizes),
        ]
    )
    _, members, counts = np.unique(groups, return_inverse=True, return_counts=True)
    sums = np.zeros((len(counts), features.shape[1]), np.float32)
    np.add.at(sums, members, features)
    total = (features.T @ features).astype(np.float64) / len(rows)
    between = (sums.T / counts) @ sums / len(rows)
    _, axes = eigh(total, total - between + _RIDGE * np.eye(len(total)))
    keys = features @ axes[:, -_TRAITS:].astype(np.float32)
    return np.asarray(keys / (np.linalg.norm(keys, axis=1, keepdims=True) + np.float32(1e-6)))


def _standardised(features: Floats) -> Floats:
    """Centre the columns and give them a variance of 1 in all, unless they hardly vary."""
    centred = features - features.mean(axis=0, dtype=np.float64).astype(np.float32)
    return np.asarray(centred / np.sqrt(centred.var(axis=0).sum() + np.float32(1e-4)))


def _to_bytes(values: Floats) -> NDArray[np.uint8]:
    return np.rint(255 * np.clip(values, 0, 1)).astype(np.uint8)


def _thumbnail(row: NDArray[np.uint8]) -> Floats:
    return row[_THUMBNAIL].reshape(_SIDE, _SIDE).astype(np.float32)


def _size(row: NDArray[np.uint8]) -> NDArray[np.uint32]:
    return np.frombuffer(row[_SIZE].tobytes(), dtype="<u4")


def _shrink(image: Floats, side: int) -> Floats:
    return np.asarray(cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA))


def _blur(image: Floats, sigma: float) -> Floats:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma))


def _unit(values: Floats) -> Floats:
    centred = values.ravel() - values.mean()
    return np.asarray(centred / (np.linalg.norm(centred) + np.float32(1e-6)))


def _correlation(first: Floats, second: Floats) -> float:
    return float(_unit(first) @ _unit(second))


def _outline(row: NDArray[np.uint8]) -> Floats:
    coarse = _shrink(_thumbnail(row), _SIDE // 2)
    return _unit(_shrink(_blur(coarse, 1) - _blur(coarse, 5), _OUTLINE_SIDE))


def _fine_structure(thumbnail: Floats) -> Floats:
    """Even out local contrast, so that faint vessels count as much as the lungs' edge."""
    detail = thumbnail - _blur(thumbnail, 1.5)
    noise = 5.0  # Grey levels; weaker detail is not amplified.
    return np.asarray(detail / np.sqrt(_blur(detail * detail, 2.5) + noise**2))


def _align(
    fixed: Floats, moving: Floats, start: Floats | None = None, enlarge: int = 2
) -> tuple[float, Floats]:
    """Align two images; return their correlation, and the affine warp for enlarged ones."""
    warp = np.eye(2, 3, dtype=np.float32) if start is None else start.copy()
    everywhere = np.ones(fixed.shape, dtype=np.uint8)
    try:
        correlation, refined = cv2.findTransformECC(
            fixed, moving, warp.copy(), cv2.MOTION_AFFINE, _ALIGNMENT_STOP, everywhere, 3
        )
    except cv2.error:  # OpenCV raises this if the images have too little in common.
        return _correlation(fixed, moving), warp
    warp[:] = refined
    # Enlarged twice, the centre of pixel x lies at 2x + 0.5.
    warp[:, 2] = enlarge * warp[:, 2] + (enlarge - 1) / 2 * (1 - warp[:, :2].sum(axis=1))
    return correlation, warp
