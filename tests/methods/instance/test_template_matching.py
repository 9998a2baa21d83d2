"""Template matching finds rotated copies of an object."""

import numpy as np
import pytest

from slotseg.core.segmentation import compute_box, crop_to_box
from slotseg.methods.instance.template_matching import (
    TemplateMatcher,
    compute_template_stride,
    extract_template,
)


@pytest.mark.parametrize("turn_count", range(4))
def test_the_best_match_is_the_rotated_copy(turn_count):
    rng = np.random.default_rng(turn_count)
    mask = np.zeros((110, 130), bool)
    mask[30:70, 40:52] = mask[58:70, 40:72] = True
    pixels = (60 + 120 * mask[..., None] + rng.normal(0, 4, (110, 130, 3))).astype(np.uint8)
    box = compute_box(mask)
    stride = compute_template_stride(box[2:])
    matcher = TemplateMatcher(extract_template(pixels, box, crop_to_box(mask, box), stride), stride)
    rotated, expected = np.rot90(pixels // 2, turn_count).copy(), np.rot90(mask, turn_count)
    correlation = matcher.correlate_region(rotated, (10, 5, *rotated.shape[1::-1]))
    (left, top, width, height), match = next(matcher.iterate_matches(correlation, 0.5))
    actual = np.zeros_like(expected)
    actual[top : top + height, left : left + width] = match
    # Positions are whole template pixels, of 1.6 image pixels each.
    assert (actual & expected).sum() / (actual | expected).sum() > 0.8
    assert 0.9 < correlation.get_score(compute_box(expected)) <= 1.001
