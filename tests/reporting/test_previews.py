"""The previews and crops of the page."""

import numpy as np

from slotseg.core.segmentation import Segment
from slotseg.reporting.previews import render_object_crop, trace_outlines


def test_a_dim_object_is_brightened_and_its_surround_is_darker():
    labels = np.zeros((20, 20), np.uint8)
    labels[5:11, 5:11] = 1
    pixels = np.repeat(np.where(labels, 40, 10).astype(np.uint8)[..., None], 3, 2)
    segment = Segment(1, 36, (5, 5, 6, 6), 1.0, False, np.ones(1))
    crop = np.asarray(render_object_crop(pixels, labels, segment))
    assert (crop[6, 6, 0], crop[0, 0, 0]) == (160, 16)


def test_outlines_follow_pixel_edges_for_any_id():
    labels = np.zeros((4, 6), np.uint32)
    labels[1:3, 2:5] = 70_000
    assert trace_outlines(labels) == {70_000: "M2 1h3v2h-3z"}
