"""Every input to an annotation parser gives a result or a `SlotsegError`."""

import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import slotseg
from slotseg import SlotsegError
from slotseg.datasets import open_dataset
from slotseg.datasets.mot import read_mot_ground_truth
from slotseg.evaluation.tracks import score_tracks
from tests.helpers.annotations import (
    HEIGHT,
    WIDTH,
    build_coco,
    draw_labels,
    encode_mask,
    label_bright_regions,
    write_split,
)

pytestmark = pytest.mark.slow
fuzz = settings(
    max_examples=200,
    deadline=None,
    derandomize=True,
    database=None,
    # Each example overwrites the one file that it varies.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

NUMBERS = st.integers(-2, 50) | st.integers() | st.floats() | st.just(10**400)
TEXTS = st.text(max_size=12) | st.sampled_from(["1", "00.png", "..", "/", "\0", "9" * 5000])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda values: st.lists(values, max_size=8) | st.dictionaries(TEXTS, values, max_size=2),
    max_leaves=12,
)
RLE_STRINGS = st.text(st.characters(min_codepoint=47, max_codepoint=112), max_size=20)
ODD_TOKENS = st.sampled_from(["", "nan", "-inf", "1e308", '"', "#", "\0", "0,5"]) | TEXTS


def list_locations(value):
    """Returns the container and key of every value nested in `value`."""
    if not isinstance(value, dict | list):
        return []
    keys = list(value) if isinstance(value, dict) else range(len(value))
    nested = [location for key in keys for location in list_locations(value[key])]
    return [(value, key) for key in keys] + nested


@st.composite
def mutate_content(draw, content, values=JSON_VALUES):
    """Replaces or deletes up to three values of valid `content`, so that deep code is reached."""
    content = json.loads(json.dumps(content))
    for _ in range(draw(st.integers(1, 3))):
        locations = list_locations(content)
        container, key = locations[draw(st.integers(0, len(locations) - 1))]
        if draw(st.integers(0, 4)):
            container[key] = draw(values)
        else:
            del container[key]
    return content


def generate_tables(rows, delimiter):
    """Returns a strategy for text files: mutations of `rows`, or arbitrary bytes."""

    def format_row(row):
        return delimiter.join(map(str, row)) if isinstance(row, list) else str(row)

    tables = mutate_content(rows, NUMBERS | st.floats(0, 1) | ODD_TOKENS)
    return tables.map(lambda table: "\n".join(map(format_row, table)).encode()) | st.binary()


def build_varied_coco():
    content = build_coco(["00.png"])
    polygon, box = content["annotations"]
    content["annotations"] = [
        polygon | {"area": 64, "iscrowd": 0, "score": 0.5},
        box | {"segmentation": [], "attributes": {"occluded": False, "rotation": 30}},
        polygon | {"segmentation": encode_mask(draw_labels() == 2), "label": 1},
        polygon | {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [1, HEIGHT * WIDTH - 1]}},
    ]
    return content


def check_dataset(root):
    with suppress(SlotsegError):
        assert 0 <= slotseg.eval(label_bright_regions, root, protocol="coco").precision <= 100
    with suppress(SlotsegError):
        dataset = open_dataset(root)
        assert all(dataset.read_classes())
        for sample in dataset.samples:
            assert all(min(entry.box[2:]) > 0 for entry in sample.list_objects())


@fuzz
@given(content=mutate_content(build_varied_coco(), JSON_VALUES | RLE_STRINGS) | JSON_VALUES)
def test_coco_parser(tmp_path, content):
    data = write_split(tmp_path / "data", "coco", "val", [0])
    (tmp_path / "predictions.json").write_text(json.dumps(content))
    with suppress(SlotsegError):
        assert slotseg.eval(tmp_path / "predictions.json", data, protocol="coco").images == 1
    (data / "annotations/instances_val.json").write_text(json.dumps(content))
    check_dataset(data)


@fuzz
@given(text=generate_tables([[0, 0.1, 0.1, 0.5, 0.1, 0.5, 0.5], [1, 0.5, 0.5, 0.2, 0.2]] * 2, " "))
def test_yolo_label_parser(tmp_path, text):
    write_split(tmp_path, "yolo", "", [0])
    (tmp_path / "labels/00.txt").write_bytes(text)
    check_dataset(tmp_path)


DESCRIPTION = {
    "path": ".",
    "train": ["images"],
    "val": "val.txt",
    "names": {"0": "tile"},
    "kpt_shape": [2, 2],
}


@fuzz
@given(
    description=mutate_content(DESCRIPTION).map(yaml.safe_dump).map(str.encode) | st.binary(),
    image_list=st.just(b"./images/00.png") | generate_tables([["images", "00.png"]] * 4, "/"),
)
def test_yolo_description_parser(tmp_path, description, image_list):
    write_split(tmp_path, "yolo", "", [0])
    # A path such as "/" is valid, but listing it would take minutes.
    (tmp_path / "data.yaml").write_bytes(description.replace(b"/", b"_").replace(b"..", b"_"))
    (tmp_path / "val.txt").write_bytes(image_list)
    check_dataset(tmp_path)


@fuzz
@given(text=generate_tables([[frame, 1, 5, 5, 8, 8, 1, 1, 1] for frame in range(1, 5)], ","))
def test_mot_parser(tmp_path, text):
    (tmp_path / "gt.txt").write_bytes(text)
    with suppress(SlotsegError):
        ground_truth = read_mot_ground_truth(tmp_path / "gt.txt")
        assert ground_truth.boxes.frames.min() >= 1
        assert 0 <= score_tracks([(ground_truth, ground_truth.boxes, 1)]).hota <= 100
