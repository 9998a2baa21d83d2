"""Segment ids, and the encodings of masks and label maps."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from skimage.measure import regionprops

from slotseg.core.palette import decode_labels, encode_labels
from slotseg.core.rle import encode_label_runs, encode_rle
from slotseg.core.segmentation import Prediction


def build_prediction(slot_map, background=None):
    slot_map = np.array(slot_map, np.uint8)
    slot_count = slot_map.max() + 1
    return Prediction(slot_map, np.eye(slot_count), np.ones(slot_count), background)


def test_background_gets_zero_even_if_an_object_is_larger():
    result = build_prediction([[2, 2, 2], [2, 0, 1], [2, 1, 1]], background=0).to_segmentation("")
    assert result.labels.tolist() == [[1, 1, 1], [1, 0, 2], [1, 2, 2]]
    assert [segment.background for segment in result.segments] == [True, False, False]


def test_slot_model_background_is_the_slot_with_most_of_the_border():
    slot_map = np.full((10, 10), 2)
    slot_map[1:9, 1:9] = 0
    slot_map[:2, :2] = 3
    prediction = build_prediction(slot_map)
    assert prediction.assign_labels() == {2: 0, 0: 1, 3: 2}
    assert [item.area for item in prediction.to_segmentation("").objects] == [63, 4]


def test_selecting_objects_creates_a_background_if_none_was_visible():
    result = build_prediction([[1, 1, 2]], background=0).to_segmentation("")
    assert (result.ids, result.background) == ([1, 2], 0)
    selection = result.select_objects({1})
    assert selection.labels.tolist() == [[1, 1, 0]]
    assert selection.segments[0][:3] == (0, 1, (2, 0, 1, 1))


def test_track_ids_may_exceed_16_bits():
    result = build_prediction([[0, 1, 2]], background=0).to_segmentation("", {0: 0, 1: 10**6, 2: 7})
    assert result.labels.tolist() == [[0, 10**6, 7]]
    assert [item.box for item in result.objects] == [(2, 0, 1, 1), (1, 0, 1, 1)]


@pytest.mark.parametrize("seed", range(10))
def test_boxes_and_areas_match_scikit_image(seed):
    rng = np.random.default_rng(seed)
    result = build_prediction(rng.integers(0, 12, (5, 7))).to_segmentation("")
    regions = regionprops(result.labels + 1)
    for segment, region in zip(result.segments, regions, strict=True):
        top, left, bottom, right = region.bbox
        assert segment[:3] == (
            region.label - 1,
            region.area,
            (left, top, right - left, bottom - top),
        )


@pytest.mark.parametrize("seed", range(20))
def test_rle_of_a_cropped_mask_matches_pycocotools(seed):
    rng = np.random.default_rng(seed)
    left, top = rng.integers(0, 2, 2)
    mask = rng.random(rng.integers(1, 5, 2)) < 0.7
    full_mask = np.pad(mask, ((top, rng.integers(2)), (left, rng.integers(2))))
    expected = coco_mask.encode(np.asfortranarray(full_mask, np.uint8))["counts"].decode()
    assert encode_rle(mask, (left, top, *mask.shape[::-1]), full_mask.shape) == expected


def test_label_runs_are_row_major():
    values, lengths = encode_label_runs(np.array([[0, 5], [0, 5], [5, 7]], np.uint8).T)
    assert (values.tolist(), lengths.tolist()) == ([0, 5, 7], [2, 3, 1])


@pytest.mark.parametrize("max_label", [255, 256, 65_535, 65_536, 2**24 - 1])
def test_png_round_trip_preserves_ids(max_label):
    labels = np.array([[0, max_label], [max_label // 2, 2]], np.uint32)
    assert np.array_equal(decode_labels(encode_labels(labels.T)), labels.T)
