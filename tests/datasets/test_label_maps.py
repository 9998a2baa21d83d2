"""Directories of images or videos beside label maps, and PASCAL VOC."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import slotseg
from slotseg import SlotsegError
from slotseg.core.palette import build_label_image
from slotseg.core.types import IGNORED
from slotseg.datasets import find_training_split, open_dataset, open_validation_split
from tests.helpers.annotations import (
    draw_image,
    draw_labels,
    label_bright_regions,
    list_image_indices,
    save_image,
    save_text,
    write_split,
)
from tests.helpers.video import write_video


def write_masks(root, masks):
    for index, mask in enumerate(masks):
        save_image(root / f"images/{index}.png", draw_image(index))
        save_image(root / f"masks/{index}.png", mask)


def write_stack(path, planes):
    path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, np.array(planes, np.uint8), imagej=True, metadata={"axes": "ZYX"})


@pytest.mark.parametrize(
    "mask",
    [
        np.array([[0, 255, 255, 7]], np.uint8),
        np.array([[0, 300, 300, 44]], np.uint16),
        np.array([[[0, 0, 0], [9, 0, 0], [9, 0, 0], [0, 9, 0]]], np.uint8),
    ],
)
def test_each_value_or_color_is_one_object(tmp_path, mask):
    save_image(tmp_path / "images/day/a.jpg", draw_image())
    save_image(tmp_path / "masks/day/a.png", mask)
    (sample,) = open_dataset(tmp_path).samples
    background, first, first_again, second = sample.read_ground_truth()[0]
    assert background == 0 < first == first_again != second > 0
    with pytest.raises(SlotsegError, match="is 48x32 when upright, but its annotation is 4x1"):
        sample.read_checked_ground_truth(sample.read_image().shape)


@pytest.mark.parametrize(
    "foreground",
    [np.uint8(255), np.uint8(1), np.uint16(65535), np.uint8([255] * 3), np.uint8([128, 0, 0])],
)
def test_binary_masks_are_split_into_components(tmp_path, capsys, foreground):
    write_masks(tmp_path, [np.multiply.outer(draw_labels() > 0, foreground)] * 2)
    scores = slotseg.eval(label_bright_regions, tmp_path, protocol="whole-image")
    assert (scores.precision, scores.recall, scores.mbo) == (100, 100, 100)
    assert capsys.readouterr().err.count("each connected component is one object") == 1


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("resampling", [Image.Resampling.BOX, Image.Resampling.LANCZOS])
def test_anti_aliased_mask_is_thresholded(tmp_path, mode, resampling):
    rows, columns = np.mgrid[:128, :192]
    discs = np.hypot(rows - 64, columns % 96 - 48) < 35
    mask = np.array(Image.fromarray(discs).convert(mode).resize((48, 32), resampling))
    assert len(np.unique(mask)) > 8
    write_masks(tmp_path, [mask])
    _, *areas = np.bincount(open_dataset(tmp_path).samples[0].read_ground_truth().ravel())
    assert areas == pytest.approx([discs.sum() / 32] * 2, rel=0.05)


def test_instance_maps_are_not_split(tmp_path):
    occluded_object = (draw_labels() > 0).astype(np.uint8)
    many_objects = np.kron(np.arange(256).reshape(16, 16), np.ones((2, 3))).astype(np.uint8)
    masks = [occluded_object, many_objects, np.uint8([0, 100, 255])[draw_labels()]]
    write_masks(tmp_path, masks)
    for sample, mask in zip(open_dataset(tmp_path).samples, masks, strict=True):
        assert np.array_equal(sample.read_ground_truth(), mask)


def test_binary_video_masks_give_no_whole_clip_score(tmp_path):
    (tmp_path / "videos").mkdir()
    write_video(tmp_path / "videos/a.mp4", [draw_image(0), draw_image(1)])
    for index in range(2):
        save_image(tmp_path / f"masks/a/{index}.png", draw_labels() > 0)
    dataset = open_dataset(tmp_path)
    assert np.array_equal(dataset.samples[1].read_ground_truth(), draw_labels())
    assert not dataset.has_track_ids


def test_every_slice_of_a_stack_is_a_sample(tmp_path):
    labels = [draw_labels([(3 * index, 2, 5, 5), (30, 20, 6, 6)]) for index in range(12)]
    write_stack(tmp_path / "images/stack.tif", [(plane > 0) * 180 + 30 for plane in labels])
    write_stack(tmp_path / "masks/stack.tif", labels)
    scores = slotseg.eval(label_bright_regions, tmp_path, protocol="whole-image")
    assert (scores.images, scores.mbo, scores.whole_clip) == (12, 100, None)
    assert len(find_training_split(tmp_path).samples) == 12, "a stack is never divided"
    write_stack(tmp_path / "masks/stack.tif", labels[:5])
    with pytest.raises(SlotsegError, match=r"has 12 slices, and .*stack\.tif has 5"):
        open_dataset(tmp_path)


def test_images_without_masks_are_trained_on_and_not_scored(tmp_path):
    write_split(tmp_path, "masks", "", range(10))
    write_split(tmp_path, "none", "", [10, 11])
    assert list_image_indices(open_validation_split(tmp_path)) == [9]
    assert list_image_indices(find_training_split(tmp_path)) == [*range(9), 10, 11]


def test_split_directories_inside_images_and_masks(tmp_path):
    for index, split in enumerate(["a_val", "train", "train"]):
        save_image(tmp_path / f"images/{split}/{index}.png", draw_image(index))
        save_image(tmp_path / f"masks/{split}/{index}.png", draw_labels())
    assert list_image_indices(open_dataset(tmp_path)) == [0]
    assert list_image_indices(find_training_split(tmp_path)) == [1, 2]


def test_voc_reads_palette_indices_and_ignores_void(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    (root / "SegmentationObject").mkdir(parents=True)
    for name in "ab":
        save_image(root / f"JPEGImages/{name}.jpg", draw_image())
        build_label_image(np.array([[0, 1, 255, 2]])).save(root / f"SegmentationObject/{name}.png")
    for split, names in {"train": "a\n", "trainval": "a\nb\n", "val": "\ufeffb\r\n\r\n"}.items():
        save_text(root / f"ImageSets/Segmentation/{split}.txt", names)
    (sample,) = open_dataset(tmp_path).samples
    assert sample.name == "JPEGImages/b.jpg"
    assert sample.read_ground_truth().tolist() == [[0, 1, IGNORED, 2]]
