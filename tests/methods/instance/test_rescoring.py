"""Truncated objects rank below whole ones, except in a crowd."""

import numpy as np
import pytest

from slotseg.core.segmentation import Prediction
from slotseg.methods.instance.config import InferenceConfig
from slotseg.methods.instance.nms import GroupingConfig
from slotseg.methods.instance.rescoring import rescore_objects


def rescore_row(object_count, confidence=0.35):
    """Rescores a row of objects at 0.85, of which only the first touches the border."""
    slot_map = np.pad(np.arange(1, object_count + 1, dtype=np.uint8)[None], ((1, 1), (0, 1)))
    slot_count = object_count + 1
    prediction = Prediction(slot_map, np.ones((slot_count, 1)), np.full(slot_count, 0.85), 0)
    config = InferenceConfig(grouping=GroupingConfig(confidence=confidence), border_weight=0.6)
    return rescore_objects(prediction, np.ones(slot_count), config)


def test_a_truncated_object_ranks_last_and_is_kept():
    result = rescore_row(3)
    assert result.confidences == pytest.approx([0.85, 0.65, 0.85, 0.85])
    assert result.list_object_slots() == [1, 2, 3]


def test_a_higher_threshold_applies_to_the_lowered_confidence():
    assert rescore_row(3, confidence=0.7).list_object_slots() == [2, 3]


def test_the_border_does_not_rank_a_crowd():
    assert rescore_row(10).confidences == pytest.approx([0.85] * 11)
