"""A generated chest with the anatomy that tells up from down and left from right."""

import numpy as np


def whole_chest(seed=0, shape=(24, 96, 96), noise=12):
    """int16 HU from the neck to the liver, laid out as `read_scan` returns them."""
    rng = np.random.default_rng(seed)
    axes = np.linspace(0, 1, shape[0]), *(np.linspace(-1, 1, n) for n in shape[1:])
    z, y, x = np.meshgrid(*axes, indexing="ij")
    x, y = x / rng.uniform(0.85, 1), y / rng.uniform(0.85, 1)

    def within(across, down, half_width, half_depth):
        return ((x - across) / half_width) ** 2 + ((y - down) / half_depth) ** 2 < 1

    growth = 0.4 + 0.6 * np.sqrt(np.clip((z - 0.05) / 0.7, 0, 1))
    lungs = within(0, 0, 0.76 * growth, 0.55 * growth) & (z > 0.05)
    lungs &= (x < -0.12) | (x > np.where(z < 0.45, 0.2, 0.12))  # the aortic arch
    lungs &= ~(within(0.12, -0.22, 0.34, 0.3) & (z > 0.45))  # the heart
    lungs &= z < np.where(x < 0, 0.78, 0.86) + 0.15 * y  # the diaphragm
    hu = np.full(shape, -1000.0)
    hu[within(0, 0, 0.94, 0.72)] = -100
    hu[within(0, 0, 0.88, 0.66)] = 40
    hu[lungs] = np.where(rng.random(shape) < 0.1, rng.uniform(-800, 0, shape), -850)[lungs]
    hu[within(-0.02, -0.03, 0.05, 0.05) & (z < 0.4)] = -1000  # the trachea
    spine = within(0, 0.36, 0.11, 0.13)
    hu[spine] = 200 + rng.exponential(150, spine.sum())
    return (hu + rng.normal(0, noise, shape)).round().clip(min=-1024).astype(np.int16)
