"""From a slice's dark pixels to its lungs."""

import cv2
import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]

SIDE = 224
"""The side of the grid on which the radii and areas below are stated."""

_TABLE_RADIUS = 3
_ERODE_RADIUS = 2
_REGAIN_RADIUS = 6
_CLOSE_RADIUS = 10
_SMALLEST_PART = 100
_LARGEST_HOLE = 600
_CORNER_INSET = 6
_CROPPED_FILL = 0.85
_SHARE_IN_BODY = 0.6
_SHARE_OF_LARGEST = 0.06


def boundary(mask: Mask) -> Mask:
    """Return the pixels of a mask that share a side with an unmarked pixel of the image."""
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    return mask & ~np.asarray(cv2.erode(mask.astype(np.uint8), cross), np.bool_)


def body_outline(dark: Mask) -> Mask:
    """Return the convex hull of the patient's bright parts, without the table or lettering."""
    thick = _morph(~dark, cv2.MORPH_OPEN, _TABLE_RADIUS)
    if not thick.any():
        return thick
    labels, areas = _parts(~dark)
    thick_areas = np.bincount(labels[thick], minlength=len(areas))
    # A crop cuts the chest wall into pieces and shaves them thin, so all of them count.
    all_parts_hull = _hull((thick_areas >= min(_SMALLEST_PART, thick_areas.max()))[labels])
    # With air all around, the patient is one piece, and the others are the table.
    patient = _hull(thick & (labels == thick_areas.argmax()))
    uncropped = all_parts_hull.mean() < _CROPPED_FILL and 2 * patient.sum() > all_parts_hull.sum()
    return patient if uncropped else all_parts_hull


def surrounding_air(dark: Mask) -> Mask:
    """Return the dark parts that are not within the patient.

    Clearing whatever touches the border would delete the lungs of a cropped slice. Air is told by
    lying mostly outside the body's outline instead.
    """
    labels, areas = _dark_parts(dark)
    return _is_air(labels, areas, dark)[labels]


def lungs_among(dark: Mask) -> Mask:
    """Keep the sizeable dark parts that are not :func:`surrounding_air`, and smooth them."""
    labels, areas = _dark_parts(dark)
    areas[_is_air(labels, areas, dark)] = 0
    lungs = np.zeros_like(dark)
    for label in np.flatnonzero(areas >= max(_SMALLEST_PART, _SHARE_OF_LARGEST * areas.max())):
        # Mottled disease does not survive the erosion, so take back what is dark nearby.
        part = dark & _morph(labels == label, cv2.MORPH_DILATE, _REGAIN_RADIUS)
        # One part at a time, so that closing does not bridge the mediastinum.
        lungs |= _morph(part, cv2.MORPH_CLOSE, _CLOSE_RADIUS)
    # Larger holes are the heart or the dome of the diaphragm.
    labels, areas = _parts(~lungs)
    is_hole = areas <= _LARGEST_HOLE
    is_hole[np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])] = False
    return lungs | is_hole[labels]


def _dark_parts(dark: Mask) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    # Eroding cuts the lungs loose from airways and from leaks through a thin chest wall.
    return _parts(_morph(dark, cv2.MORPH_OPEN, _ERODE_RADIUS))


def _is_air(labels: NDArray[np.int32], areas: NDArray[np.intp], dark: Mask) -> Mask:
    inside = np.bincount(labels[body_outline(dark)], minlength=len(areas))
    # A lung may reach one corner of a crop. Only air reaches two, even inside a drawn frame.
    corners = labels[np.ix_(*[[_CORNER_INSET, -1 - _CORNER_INSET]] * 2)]
    cornered = np.bincount(corners.ravel(), minlength=len(areas)) > 1
    return (areas > 0) & (cornered | (inside < _SHARE_IN_BODY * areas))


def _parts(mask: Mask) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """Return the labels of connected parts, and each label's area. The background's is 0."""
    count, labelled = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    labels = np.asarray(labelled, np.int32)
    return labels, np.bincount(labels[mask], minlength=count)


def _hull(mask: Mask) -> Mask:
    outlines, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    hull = np.zeros(mask.shape, np.uint8)
    cv2.fillConvexPoly(hull, cv2.convexHull(np.concatenate(outlines)), 1)
    return hull.view(np.bool_)


def _morph(mask: Mask, operation: int, radius: int) -> Mask:
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    # Without a margin, closing would join a lung to the nearby border.
    result = cv2.morphologyEx(np.pad(mask, radius).view(np.uint8), operation, disc)
    return np.asarray(result[radius:-radius, radius:-radius], np.bool_)
