"""Generated images that show no chest, and the marks that image files collect."""

import cv2
import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.float32]


def draw_clutter(rng: np.random.Generator, side: int) -> Image:
    """Overlapping shapes of every size under uneven light, which resemble a photograph."""
    image = np.full((side, side), rng.random(), np.float32)
    for _ in range(int(np.exp(rng.uniform(1, 6)))):
        centre, reach = rng.uniform(0, side, 2), side * 0.02 / rng.uniform(0.04, 1)
        shape = np.zeros((side, side), np.uint8)
        if rng.random() < 0.5:
            box = tuple(centre), tuple(reach * rng.uniform(0.3, 2, 2)), rng.uniform(0, 180)
            cv2.ellipse(shape, box, (1,), -1)
        else:
            corners = centre + reach * rng.normal(size=(rng.integers(3, 6), 2))
            cv2.fillPoly(shape, [corners.astype(np.int32)], (1,))
        image[shape > 0] = rng.random()
    for cells in (3, 8, 24, 80):
        image += 0.15 * rng.random() ** 2 * _noise(rng, cells, side)
    return np.asarray(cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.5)).clip(0, 1), np.float32)


def draw_head(rng: np.random.Generator, side: int) -> Image:
    """A skull around a brain, with or without sinuses, in a lung window or a brain window."""
    x, y = np.meshgrid(*[np.linspace(-1, 1, side)] * 2)
    x, y = x / rng.uniform(0.45, 0.8), y / rng.uniform(0.6, 0.95)
    radius = np.hypot(x, y) + 0.02 * _noise(rng, 5, side)
    air, brain = (0.15, 0.85) if rng.random() < 0.5 else (0.0, rng.uniform(0.25, 0.6))
    image = np.where(radius < 1, brain + 0.04 * (1 - brain) * _noise(rng, 30, side), air)
    image[np.abs(radius - 0.9) < rng.uniform(0.03, 0.07)] = 1
    for grey in (air, air, air, brain**2):
        across, down = rng.uniform(0, 0.4), rng.uniform(-0.7, 0.3)
        blob = np.hypot(np.abs(x) - across, (y - down) / rng.uniform(0.8, 2))
        if rng.random() < 0.5:
            image[blob + 0.04 * _noise(rng, 16, side) < rng.uniform(0.05, 0.22)] = grey
    return np.asarray(cv2.GaussianBlur(image, (0, 0), 0.8).clip(0, 1), np.float32)


def as_published(rng: np.random.Generator, image: Image) -> Image:
    """Sometimes write or point on an image, shrink it, or compress it as JPEG."""
    side = len(image)
    grey = (255 * image).round().astype(np.uint8)
    for _ in range(rng.integers(1, 4) if rng.random() < 0.2 else 0):
        ink, start = (int(rng.choice([0, 255])),), rng.integers(0, side, 2)
        if rng.random() < 0.5:
            text = "".join(map(chr, rng.integers(48, 123, rng.integers(1, 7))))
            cv2.putText(grey, text, start.tolist(), 0, side / 400 * rng.uniform(0.5, 1.5), ink)
        else:
            end = start + rng.integers(-side // 8, side // 8, 2)
            cv2.arrowedLine(grey, start.tolist(), end.tolist(), ink, int(rng.integers(1, 3)))
    if rng.random() < 0.4:
        small = (side * rng.uniform(0.35, 0.9, 2)).astype(int).tolist()
        shrunk = cv2.resize(grey, small, interpolation=cv2.INTER_AREA)
        file = cv2.imencode(".jpg", shrunk, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(45, 100))])
        decoded = np.asarray(cv2.imdecode(file[1], cv2.IMREAD_GRAYSCALE))
        grey = np.asarray(cv2.resize(decoded, (side, side)), np.uint8)
    return grey.astype(np.float32) / np.float32(255)


def _noise(rng: np.random.Generator, cells: int, side: int) -> Image:
    coarse = rng.standard_normal((cells, cells), dtype=np.float32)
    return np.asarray(cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC), np.float32)
