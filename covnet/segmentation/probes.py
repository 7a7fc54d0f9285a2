"""Choosing a few slices that stand for a whole scan."""


def spread(count: int, most: int) -> list[int]:
    """Return at most `most` indices below `count`, each from the middle of an equal stretch.

    Example:
        >>> spread(100, 4), spread(2, 4)
        ([12, 37, 62, 87], [0, 1])
    """
    taken = min(count, most)
    return [(2 * i + 1) * count // (2 * taken) for i in range(taken)]
