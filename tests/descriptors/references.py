"""What each descriptor must equal, for one ``(H, W)`` array at a time.

The benchmark times these too, so SFTA and NHr are ordinary NumPy, neither tuned nor slowed.
"""

import cv2
import numpy as np
from skimage import feature


def hu(image):
    return cv2.HuMoments(cv2.moments(image)).ravel()


def log_hu(image):
    floors = np.array([1e-4, 1e-8, 1e-8, 1e-8, 1e-16, 1e-12, 1e-16])
    return np.arcsinh(hu(image) / floors) / np.log(10)


def hog(image, orientations=9, pixels_per_cell=(14, 14), cells_per_block=(2, 2)):
    return feature.hog(image, orientations, pixels_per_cell, cells_per_block)


def grey_levels(image):
    return np.rint(image * 255).clip(0, 255).astype(np.uint8)


def lbp(image, points=8, radius=1, white=255):
    levels = np.rint(image * white).astype(np.int32)
    codes = feature.local_binary_pattern(levels, points, radius, "nri_uniform").astype(int)
    return np.bincount(codes.ravel(), minlength=points * (points - 1) + 3) / codes.size


def daisy(image, **options):
    return feature.daisy(image, **options).ravel()


def daisy_pair(image):
    """DAISY at the middles of the image's left and right halves."""
    height, width = image.shape
    radius = 15
    dense = feature.daisy(image, step=1, radius=radius)
    return dense[height // 2 - radius, [width // 4 - radius, 3 * width // 4 - radius]].ravel()


def otsu(counts, thresholds):
    """The last level of each class but the brightest, maximising the sum of size * mean²."""
    size, total = np.cumsum(counts), np.cumsum(counts * np.arange(len(counts))).astype(float)
    # gain[i, j] is that of the class of levels i + 1 to j.
    gain = (total - total[:, None]) ** 2 / np.maximum(size - size[:, None], 1)
    gain[np.tril_indices(len(counts), -1)] = -np.inf
    best, choices = total**2 / np.maximum(size, 1), []
    for _ in range(thresholds):
        candidates = best[:, None] + gain
        best = candidates.max(axis=0)
        choices.append(candidates.argmax(axis=0))
    cuts = [len(counts) - 1]
    for choice in reversed(choices):
        cuts.insert(0, choice[cuts[0]])
    return cuts[:-1]


def border(region):
    height, width = region.shape
    padded = np.pad(region, 1, constant_values=True)
    around = [padded[i : i + height, j : j + width] for i in range(3) for j in range(3)]
    return region & ~np.all(around, axis=0)


def box_dimension(pixels):
    if not pixels.any():
        return 0.0
    sizes = 2 ** np.arange(int(np.ceil(np.log2(max(pixels.shape)))) + 1)
    side = sizes[-1]
    square = np.pad(pixels, [(0, side - length) for length in pixels.shape])
    counts = [square.reshape(side // s, s, side // s, s).any(axis=(1, 3)).sum() for s in sizes]
    return np.polyfit(np.log(1 / sizes), np.log(counts), 1)[0]


def sfta(image, thresholds=4):
    levels = grey_levels(image)
    cuts = otsu(np.bincount(levels.ravel(), minlength=256), thresholds)
    regions = [levels > cut for cut in cuts]
    regions += [(levels > cuts[i]) & (levels <= cuts[i + 1]) for i in range(thresholds - 1)]
    features = []
    for region in regions:
        mean = levels[region].mean() / 255 if region.any() else 0.0
        features += [box_dimension(border(region)), mean, region.mean()]
    return np.array(features)


def resample_rows(image, size):
    length = image.shape[1]
    positions = (np.arange(size) + 0.5) * length / size - 0.5
    return np.array([np.interp(positions, np.arange(length), row) for row in image])


def nhr(image, size=128):
    ratios = np.zeros(size)
    for i, row in enumerate(resample_rows(resample_rows(image, size).T, size).T):
        if row.var() <= 1e-10:
            continue
        centred = row - row.mean()
        lags = np.correlate(centred, centred, "full")[size - 1 :]
        rises = np.flatnonzero(np.diff(lags) > 0)
        peak = lags[rises[0] :].max() / lags[0] if rises.size else 0.0
        peak = max(peak, 0.01)
        ratios[i] = (1 - peak) / peak
    return ratios
