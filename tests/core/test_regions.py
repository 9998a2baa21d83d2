"""The operations on runs agree with SciPy's and NumPy's on pixels."""

import numpy as np
import pytest
from scipy import ndimage

from slotseg.core.regions import count_label_pixels, find_object_windows, find_windows, map_labels


@pytest.mark.parametrize("seed", range(30))
def test_windows_areas_and_lookups_match_those_of_the_pixels(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 12, rng.integers(1, 7, 2), rng.choice([np.uint8, np.int32]))
    labels = labels.repeat(rng.integers(1, 4), 0).repeat(rng.integers(1, 4), 1)
    labels = labels.T if seed % 2 else labels
    windows = enumerate(ndimage.find_objects(labels + 1))
    assert find_windows(labels) == {label: window for label, window in windows if window}
    assert np.array_equal(count_label_pixels(labels, 12), np.bincount(labels.ravel(), minlength=12))
    table = rng.permutation(12)
    assert np.array_equal(map_labels(labels, table), table[labels])


def test_object_windows_omit_the_background_and_ignored_pixels_whatever_the_ids():
    labels = np.array([[0, -1, 2**30], [0, 0, 2**30]])
    assert find_object_windows(labels) == {2**30: (slice(0, 2), slice(2, 3))}
