"""Box IoU and mask NMS."""

import numpy as np
import pytest
import torch
from torchvision import ops

from slotseg.methods.instance.head import compute_box_iou
from slotseg.methods.instance.nms import GroupingConfig, ViewProposals, select_objects
from tests.helpers.proposals import build_exact_proposals, generate_square_labels


@pytest.mark.parametrize("object_count", [0, 1, 6, 12])
def test_exact_proposals_of_mirrored_views_give_one_slot_per_object(object_count):
    labels = generate_square_labels(object_count, seed=object_count)
    views = [
        ViewProposals(build_exact_proposals(labels[:, ::-1]), is_mirrored=True),
        ViewProposals(build_exact_proposals(labels), is_mirrored=False),
    ]
    slot_map = select_objects(views, GroupingConfig()).logits[0].argmax(0)[2::4, 2::4].numpy()
    assert np.array_equal(slot_map > 0, labels > 0)
    pairs = set(zip(slot_map.flat, labels.flat, strict=True))
    assert len(pairs) == len(np.unique(slot_map)) == object_count + 1


def test_box_iou_matches_torchvision():
    boxes = torch.rand(30, 2, 2, generator=torch.Generator().manual_seed(0)).cumsum(1).flatten(1)
    ious = compute_box_iou(boxes[:, None], boxes[None])
    torch.testing.assert_close(ious, ops.box_iou(boxes, boxes))
