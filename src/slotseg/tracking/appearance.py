"""Color histograms, by which the tracker distinguishes objects of one class."""

import numpy as np

from slotseg.core.types import Pixels

_BINS_PER_CHANNEL = 6
_MAX_SAMPLED_PIXELS = 400
_REGION_COUNT = 2

HISTOGRAM_SIZE = _REGION_COUNT * _BINS_PER_CHANNEL**3


def compute_color_histogram(pixels: Pixels, mask: np.ndarray) -> np.ndarray:
    """Computes soft-binned RGB histograms of the upper and lower half of an object.

    Args:
        pixels: The object's box, of shape (height, width, 3).
        mask: Booleans of shape (height, width), not all false.

    Returns:
        Values of shape (HISTOGRAM_SIZE,) that sum to 1.
    """
    indices = np.flatnonzero(mask)
    # An odd stride avoids aliasing with even mask widths.
    stride = (1 + len(indices) // _MAX_SAMPLED_PIXELS) | 1
    rows, columns = np.divmod(indices[::stride], mask.shape[1])
    # The square root gives dark colors as many bins as bright ones.
    levels = np.sqrt(pixels[rows, columns].T / np.float32(255)) * (_BINS_PER_CHANNEL - 1)
    red, green, blue = (1 - np.abs(levels[..., None] - np.arange(_BINS_PER_CHANNEL))).clip(0)
    lower_weights = ((rows + 0.5) / len(mask) * 3 - 1).clip(0, 1)
    region_weights = np.stack([1 - lower_weights, lower_weights], 1)
    region_red = (region_weights[:, :, None] * red[:, None]).reshape(len(rows), -1)
    green_blue = (green[:, :, None] * blue[:, None]).reshape(len(rows), -1)
    return ((region_red.T @ green_blue).ravel() / len(rows)).astype(np.float32)


def compute_histogram_similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Computes pairwise Bhattacharyya coefficients.

    Args:
        first: Histograms of shape (m, HISTOGRAM_SIZE).
        second: Histograms of shape (n, HISTOGRAM_SIZE).

    Returns:
        Similarities from 0 to 1, of shape (m, n).
    """
    return np.sqrt(first) @ np.sqrt(second).T
