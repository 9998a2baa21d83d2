"""The YOLO reader: label rows, declared splits and limits."""

import numpy as np
import pytest

import slotseg
from slotseg import SlotsegError
from slotseg.datasets import find_labelled_splits, find_training_split, open_dataset
from tests.helpers.annotations import (
    draw_image,
    draw_labels,
    format_yolo_polygons,
    label_bright_regions,
    list_image_indices,
    save_image,
    save_text,
    write_split,
)


@pytest.mark.parametrize("layout", ["{}", "{}/val", "valid/{}"])
def test_reads_polygons_in_each_layout(tmp_path, layout):
    for name in "abc":
        image_path = tmp_path / layout.format("images") / f"{name}.jpg"
        save_image(image_path, np.zeros((4, 6, 3), np.uint8))
    text = "0 0 0 .5 0 .5 .5 0 .5 \r\n\r\n7\t0.5 0.75 1 0.75 1 1 5e-1 1\r\n3\r\n"
    save_text(tmp_path / layout.format("labels") / "a.txt", text, "utf-8-sig")
    save_text(tmp_path / layout.format("labels") / "b.txt", "")
    labelled, negative, unlabelled = samples = open_dataset(tmp_path).samples
    expected = [[1, 1, 1, 0, 0, 0]] * 2 + [[0] * 6, [0, 0, 0, 2, 2, 2]]
    assert labelled.read_ground_truth().tolist() == expected
    assert [entry.name for entry in labelled.list_objects()] == ["class-0", "class-7"]
    assert negative.list_objects() == unlabelled.list_objects() == []
    assert [sample.is_annotated for sample in samples] == [True, True, False]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 0 0 6 0 6 4", "coordinate 6"),
        ("0 0,5 0 1 0 1 1", "x y pairs"),
        ("0 .5 .5 .2 .2 .5 .5 1", "kpt_shape"),
        ("0.5 .5 .5 .2 .2", "class 0.5"),
        ("0 nan .5 .2 .2", "coordinate nan"),
    ],
)
def test_invalid_row_fails_on_opening(tmp_path, row, message):
    write_split(tmp_path, "yolo", "", [0])
    save_text(tmp_path / "labels/00.txt", f"\n{row}")
    with pytest.raises(SlotsegError, match=f"Line 2 of .*{message}"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("description", "row", "message"),
    [
        ("", "0 .5 .5 .25 .5", "is a box"),
        ("kpt_shape: [2, 2]", "0 .5 .5 .25 .5 .4 .5 .6 .5", "kpt_shape"),
        ("kpt_shape: [1, 3]", "0 .5 .5 .25 .5 .4 .5 2", "kpt_shape"),
    ],
)
def test_boxes_and_poses_give_boxes_and_cannot_be_scored(tmp_path, description, row, message):
    write_split(tmp_path, "yolo", "", [0])
    save_text(tmp_path / "labels/00.txt", row)
    save_text(tmp_path / "data.yaml", f"{description}\nnames: [no]")
    (labelled_object,) = open_dataset(tmp_path).samples[0].list_objects()
    assert labelled_object == ("no", [18, 8, 12, 16], None, False)
    with pytest.raises(SlotsegError, match=message):
        slotseg.eval(label_bright_regions, tmp_path)


@pytest.mark.parametrize("protocol", ["whole-image", "coco"])
def test_box_among_polygons_is_no_false_positive(tmp_path, protocol):
    write_split(tmp_path, "yolo", "", [0])
    polygon_row = format_yolo_polygons().splitlines()[1]
    save_text(tmp_path / "labels/00.txt", f"0 {8 / 48} 0.25 {8 / 48} 0.25\n{polygon_row}")
    scores = slotseg.eval(label_bright_regions, tmp_path, protocol=protocol)
    assert (scores.precision, scores.recall) == (100, 100)


@pytest.mark.parametrize("prefix", ["./", "", "data/", "/other/machine/", "C:\\sets\\"])
def test_splits_as_text_files(tmp_path, prefix):
    write_split(tmp_path, "yolo", "", range(10))
    save_text(tmp_path / "data.yaml", "train: train.txt\nval: val.txt\nnames: [tile]\n")
    for split, indices in ("val", range(3)), ("train", range(2, 10)):
        rows = (f"{prefix}images/{index:02}.png\r\n" for index in indices)
        save_text(tmp_path / f"{split}.txt", "".join(rows))
    assert list_image_indices(open_dataset(tmp_path, "val")) == [0, 1, 2]
    assert list_image_indices(find_training_split(tmp_path)) == [*range(3, 10)]
    training, validation = find_labelled_splits(tmp_path / "data.yaml")
    assert (len(training.samples), len(validation.samples)) == (7, 3)
    assert np.array_equal(validation.samples[0].read_ground_truth(), draw_labels())


@pytest.mark.parametrize(
    "description",
    [
        "train: [day/images, night/images]\nval: dusk/images",
        "train: [../day/images, ../night/images]\nval: ../dusk/images\ntest: ../test/images",
        "path: /other/machine\ntrain:\n  - day/images\n  - night/images\nval: [dusk/images]\ntest:",
        "path: day\ntrain: [images, ../night/images]\nval: ../dusk/images/03.png",
    ],
)
def test_splits_as_directories(tmp_path, description):
    for directory, indices in {"day": [0, 1], "night": [2], "dusk": [3]}.items():
        write_split(tmp_path, "yolo", directory, indices)
    save_text(tmp_path / "data.yaml", description)
    assert list_image_indices(find_training_split(tmp_path)) == [0, 1, 2]
    (sample,) = open_dataset(tmp_path).samples
    assert np.array_equal(sample.read_image(), draw_image(3))
    assert np.array_equal(sample.read_ground_truth(), draw_labels())


def test_declared_splits_override_directory_names(tmp_path):
    write_split(tmp_path, "yolo", "train", [0])
    write_split(tmp_path, "yolo", "val", [1])
    save_text(tmp_path / "data.yaml", "train: val/images\nval: train/images")
    assert list_image_indices(open_dataset(tmp_path)) == [0]


def test_missing_image_in_a_list_is_named(tmp_path):
    write_split(tmp_path, "yolo", "", [0])
    save_text(tmp_path / "data.yaml", "val: val.txt")
    save_text(tmp_path / "val.txt", "images/00.png\nimages/gone.png")
    with pytest.raises(SlotsegError, match=r"Line 2 of .*val\.txt names images/gone\.png"):
        open_dataset(tmp_path)


def test_missing_training_split_is_not_replaced_by_the_validation_split(tmp_path):
    write_split(tmp_path, "yolo", "", [0])
    save_text(tmp_path / "data.yaml", "train: train.txt\nval: images")
    assert list_image_indices(open_dataset(tmp_path)) == [0]
    with pytest.raises(SlotsegError, match=r"names train\.txt, which is missing"):
        find_labelled_splits(tmp_path)


ALIAS_ROWS = [f"a{level}: &a{level} [{f'*a{level - 1},' * 10}]" for level in range(1, 11)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names: " + "[" * 2000 + "]" * 2000, "nested"),
        ("\n".join(["a0: &a0 x", *ALIAS_ROWS, "names: [*a10]"]), "names"),
        ("\n".join(["a0: &a0 x", *ALIAS_ROWS, "train: *a10"]), "train"),
        ("names: [" + "a," * 200_000 + "]", "past the limit"),
        ("names: [a", "not valid YAML"),
        ("", "not in the YOLO data set format"),
    ],
    ids=["depth", "aliased-names", "aliased-split", "size", "syntax", "empty"],
)
def test_invalid_yaml_gives_one_short_line(tmp_path, text, message):
    write_split(tmp_path, "yolo", "", [0])
    save_text(tmp_path / "data.yaml", text)
    with pytest.raises(SlotsegError, match=rf"data\.yaml.*{message}") as error:
        find_labelled_splits(tmp_path)
    assert "\n" not in str(error.value)
    assert len(str(error.value)) < 600


def test_unrelated_yaml_beside_images_is_no_data_set(tmp_path):
    write_split(tmp_path, "none", "", [0])
    save_text(tmp_path / "camera.yaml", "[")
    assert find_training_split(tmp_path) is None
