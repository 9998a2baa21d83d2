"""The COCO reader, on published files, tool exports and invalid files."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import slotseg
from slotseg import SlotsegError
from slotseg.core.types import IGNORED
from slotseg.datasets import find_labelled_splits, open_dataset
from slotseg.datasets.coco_schema import parse_rle
from tests.helpers.annotations import (
    BOXES,
    HEIGHT,
    WIDTH,
    build_coco,
    draw_image,
    draw_labels,
    encode_mask,
    label_bright_regions,
    list_image_indices,
    save_coco,
    save_image,
    save_text,
)

TINY_IMAGE = np.zeros((4, 6, 3), np.uint8)


def write_tiny_dataset(root, annotations, file_name="a.jpg", encoding="utf-8", path="result.json"):
    save_image(root / "images/a.jpg", TINY_IMAGE)
    content = {
        "images": [{"id": 0, "file_name": file_name, "width": 6, "height": 4}],
        "annotations": [annotation | {"image_id": 0} for annotation in annotations],
    }
    save_text(root / path, json.dumps(content), encoding)


def write_images(root, names):
    for index, name in enumerate(names):
        save_image(root / name, draw_image(index))


@pytest.fixture
def content(tmp_path):
    """Valid annotations for two images that are already in `tmp_path`."""
    write_images(tmp_path, ["images/0.png", "images/1.png"])
    return build_coco(["0.png", "1.png"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_overlaps_are_ignored_and_crowds_are_background(tmp_path, encoding):
    corner = np.zeros((4, 6), bool)
    corner[3, 4:] = True
    annotations = [
        {"segmentation": [[0, 0, "2", 0, 2, 2, 0, 2], []]},
        {"segmentation": {"size": [4, 6], "counts": [5, 7, 12]}},
        {"segmentation": encode_mask(corner)},
        {"segmentation": {"size": [4, 6], "counts": [0, 24]}, "iscrowd": 1},
        {"segmentation": []},
    ]
    write_tiny_dataset(tmp_path, annotations, "C:\\export\\a.jpg", encoding)
    assert open_dataset(tmp_path).samples[0].read_ground_truth().tolist() == [
        [1, 1, 2, 0, 0, 0],
        [1, IGNORED, 2, 0, 0, 0],
        [0, 2, 2, 0, 0, 0],
        [0, 2, 2, 0, 3, 3],
    ]


@pytest.mark.parametrize("path", ["result.json", "annotations/instances_default.json"])
def test_reads_label_studio_and_cvat_exports(tmp_path, path):
    annotation = {
        "segmentation": {"size": [4, 6], "counts": [20, 4]},
        "iscrowd": 1,
        "attributes": {"occluded": False},
    }
    write_tiny_dataset(tmp_path, [annotation], "..\\upload\\4\\a.jpg", path=path)
    labels = open_dataset(tmp_path).samples[0].read_ground_truth()
    assert labels.tolist() == [[0, 0, 0, 0, 0, 1]] * 4


def test_accepts_numbers_as_floats_and_strings(tmp_path):
    segmentation = {"size": [4.0, "6"], "counts": ["20", 4.0]}
    write_tiny_dataset(tmp_path, [{"segmentation": segmentation, "area": float("nan")}])
    (sample,) = open_dataset(tmp_path).samples
    assert sample.read_ground_truth().tolist() == [[0, 0, 0, 0, 0, 1]] * 4
    assert sample.read_annotations()[0]["area"] == 4


@pytest.mark.parametrize("spelling", [1.0, "1"])
def test_ids_match_by_value(tmp_path, content, spelling):
    for annotation in content["annotations"][2:]:
        annotation |= {"image_id": spelling, "category_id": spelling}
    save_coco(tmp_path, content)
    objects = open_dataset(tmp_path).samples[1].list_objects()
    assert [(entry.name, tuple(entry.box)) for entry in objects] == [("tile", box) for box in BOXES]


@pytest.mark.parametrize("size", [None, 0, ""])
def test_missing_sizes_come_from_the_images(tmp_path, content, size):
    for image in content["images"]:
        image |= {"height": size, "width": size}
    save_coco(tmp_path, content)
    sample = open_dataset(tmp_path).samples[0]
    assert np.array_equal(sample.read_ground_truth(), draw_labels())
    assert [annotation["area"] for annotation in sample.read_annotations()] == [64, 100]


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        ("images", {"id": 0}, "image id 0 is listed 2 times"),
        ("images", {"file_name": ""}, r"images\[1\].file_name"),
        ("images", {"file_name": "0.png"}, "only match for both"),
        ("images", {"width": 60_000, "height": 60_000}, "60000x60000 is past the limit"),
        ("annotations", {"image_id": 7}, "image_id 7"),
        ("annotations", {"image_id": 0.5}, "got 0.5"),
        ("annotations", {"segmentation": [[None, 0, 2, 0, 2, 2]]}, "id 2.*not a finite number"),
        ("annotations", {"segmentation": [[0, 0, 2, 0, 2]]}, "id 2.*x, y pairs"),
        ("annotations", {"segmentation": [], "bbox": [0, 0, -1, 4]}, "id 2.*negative"),
        (
            "annotations",
            {"segmentation": {"size": [HEIGHT, WIDTH], "counts": "55"}},
            "id 2.*covers 10 of 1,536 pixels",
        ),
        (
            "annotations",
            {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [-4, 1540]}},
            "negative run -4",
        ),
        (
            "annotations",
            {"segmentation": {"size": [60_000, 60_000], "counts": "55"}},
            "60000x60000 is past the limit",
        ),
    ],
)
def test_invalid_entry_fails_on_opening(tmp_path, content, section, changes, message):
    content[section][1] |= changes
    save_coco(tmp_path, content)
    for open_splits in open_dataset, find_labelled_splits:
        with pytest.raises(SlotsegError, match=rf"instances_val\.json.*{message}"):
            open_splits(tmp_path)


def test_duplicate_category_id_fails_on_opening(tmp_path, content):
    content["categories"].append({"id": 1.0, "name": "cube"})
    save_coco(tmp_path, content)
    with pytest.raises(SlotsegError, match="category id 1 is listed 2 times"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "not in the COCO instances format"),
        ("[" * 500_000 + "]" * 500_000, "nested"),
    ],
    ids=["syntax", "type", "depth"],
)
def test_invalid_json_names_the_file(tmp_path, text, message):
    save_text(tmp_path / "annotations.json", text)
    with pytest.raises(SlotsegError, match=rf"annotations\.json.*{message}"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        ("images", {"width": 15_000, "height": 15_000}, "48x32 when upright.*15000x15000"),
        (
            "annotations",
            {"segmentation": {"size": [15_000, 15_000], "counts": [15_000**2]}},
            "48x32 when upright.*15000x15000",
        ),
        ("annotations", {"segmentation": [[1e9, 0, 2, 0, 2, 2]]}, "far outside"),
        ("annotations", {"segmentation": [[0, 0, 400, 400] * 6000]}, "4,800,000 pixels long"),
    ],
)
def test_sizes_are_checked_before_rasterizing(tmp_path, content, section, changes, message):
    content[section][0] |= changes
    save_coco(tmp_path, content)
    sample = open_dataset(tmp_path).samples[0]
    for read in sample.read_ground_truth, sample.list_objects, sample.read_annotations:
        with pytest.raises(SlotsegError, match=rf"0\.png.*{message}"):
            read()


@pytest.mark.parametrize("seed", range(10))
def test_rle_parser_agrees_with_pycocotools(seed):
    rng = np.random.default_rng(seed)
    mask = np.kron(rng.random((9, 7)) < rng.random(), np.ones(rng.integers(1, 40, 2), bool))
    assert np.array_equal(coco_mask.decode(parse_rle(encode_mask(mask))), mask)


@pytest.mark.parametrize("prefix", ["", "/labelling/project/", "D:\\project\\"])
def test_longest_path_suffix_selects_the_image(tmp_path, prefix):
    write_images(tmp_path, ["images/a/0.png", "images/b/0.png"])
    save_coco(tmp_path, build_coco([f"{prefix}b/0.png", f"{prefix}A/0.PNG"]))
    assert list_image_indices(open_dataset(tmp_path)) == [1, 0]


@pytest.mark.parametrize(
    ("files", "file_names"),
    [
        (["images/0.png"], ["gone.png"]),
        (["images/a/0.png"], ["a/0.png", "b/0.png"]),
        (["images/a/0.png", "images/a/1.png"], ["a/1.png", "b/0.png"]),
        (["images/a/0.png", "images/b/1.png"], ["/project/b/0.png"]),
        (["train/0.png", "val/1.png"], ["1.png", "0.png"]),
    ],
)
def test_missing_image_is_not_replaced_by_a_namesake(tmp_path, files, file_names):
    write_images(tmp_path, files)
    save_coco(tmp_path, build_coco(file_names))
    with pytest.raises(SlotsegError, match=f"names {file_names[-1]}, which is missing"):
        open_dataset(tmp_path)


def test_each_split_uses_its_own_directory(tmp_path):
    write_images(tmp_path, ["train/a.png", "val/a.png"])
    for split in "train", "val":
        save_coco(tmp_path, build_coco(["a.png"]), split)
    assert open_dataset(tmp_path).samples[0].name == "val/a.png"
    assert open_dataset(tmp_path, "train").samples[0].name == "train/a.png"
    with pytest.raises(SlotsegError, match="no single split named 'test'"):
        open_dataset(tmp_path, "test")


@pytest.mark.parametrize("protocol", ["whole-image", "coco", "square-128"])
def test_detection_in_a_box_only_annotation_is_no_false_positive(tmp_path, protocol):
    boxes = [*BOXES, (14, 2, 6, 6)]
    save_image(tmp_path / "images/0.png", draw_image(boxes=boxes))
    content = build_coco(["0.png"])
    content["annotations"][0]["segmentation"] = []
    save_coco(tmp_path, content)
    scores = slotseg.eval(label_bright_regions, tmp_path, protocol=protocol)
    # The unlabelled third square is the only false positive.
    assert (scores.precision, scores.recall, scores.mbo) == (50, 100, 100)


def test_boxes_alone_cannot_be_scored(tmp_path, content):
    for annotation in content["annotations"]:
        del annotation["segmentation"]
    save_coco(tmp_path, content)
    with pytest.raises(SlotsegError, match=r"No annotation in .* has a `segmentation`"):
        slotseg.eval(label_bright_regions, tmp_path)


def test_box_that_repeats_a_polygon_is_dropped(tmp_path, content):
    content["annotations"].append(content["annotations"][0] | {"segmentation": []})
    save_coco(tmp_path, content)
    assert len(open_dataset(tmp_path).samples[0].list_objects()) == 2


@pytest.mark.parametrize(
    ("degrees", "expected"),
    [(90, [20, 6, 8, 20]), (180, [14, 12, 20, 8]), (45, [14.1, 6.1, 19.8, 19.8])],
)
def test_cvat_rotation_is_applied_to_boxes(tmp_path, content, degrees, expected):
    content["annotations"] = [
        content["annotations"][0]
        | {"segmentation": [], "bbox": [14, 12, 20, 8], "attributes": {"rotation": degrees}}
    ]
    save_coco(tmp_path, content)
    (labelled_object,) = open_dataset(tmp_path).samples[0].list_objects()
    assert labelled_object.box == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_real_coco_agrees_with_pycocotools(shared_data):
    oracle = COCO(shared_data / "coco/annotations/instances_val2017.json")
    samples = open_dataset(shared_data / "coco").samples
    for sample, image in list(zip(samples, oracle.dataset["images"], strict=True))[::10]:
        annotations = [entry for entry in oracle.imgToAnns[image["id"]] if not entry["iscrowd"]]
        coverage = sum(map(oracle.annToMask, annotations))
        labels = sample.read_ground_truth()
        assert ((labels > 0) == (coverage == 1)).all()
        assert ((labels == IGNORED) == (coverage > 1)).all()
