"""`slotseg.SegmentationDataset`."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from slotseg import SegmentationDataset, SlotsegError
from tests.helpers.annotations import draw_image, draw_labels, write_split


@pytest.mark.parametrize("layout", ["coco", "yolo", "masks"])
def test_items_hold_the_image_and_its_labels(tmp_path, layout):
    write_split(tmp_path, layout, "train", range(3))
    write_split(tmp_path, layout, "val", [3])
    (example,) = SegmentationDataset(tmp_path, protocol="whole-image")
    assert np.array_equal(example["image"].permute(1, 2, 0), draw_image(3))
    assert np.array_equal(example["labels"], draw_labels())
    assert example["name"].endswith("03.png")


def test_loader_batches_a_pickled_copy(tmp_path):
    dataset = SegmentationDataset(write_split(tmp_path, "coco", "train", range(3)), size=16)
    (batch,) = DataLoader(pickle.loads(pickle.dumps(dataset)), batch_size=3)
    assert (batch["image"].shape, batch["image"].dtype) == ((3, 3, 16, 16), torch.uint8)
    assert batch["image"][:, 0, -1, 0].tolist() == [0, 1, 2]
    assert batch["labels"].dtype == torch.int64
    assert np.array_equal(batch["labels"][0], draw_labels()[1::2, 9:40:2])


def test_invalid_size_is_named(tmp_path):
    with pytest.raises(SlotsegError, match="`size` must be a positive integer, got 0"):
        SegmentationDataset(tmp_path, size=0)
