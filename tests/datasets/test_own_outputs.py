"""Results of slotseg are never taken for ground truth."""

import json
import shutil

import numpy as np
import pytest

import slotseg
from slotseg import SlotsegError
from slotseg.datasets import open_dataset
from tests.helpers.annotations import (
    build_coco,
    draw_image,
    draw_labels,
    list_image_indices,
    save_image,
    save_text,
    write_split,
)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """The results for another image that is also called 00.png."""
    directory = tmp_path_factory.mktemp("results")
    save_image(directory / "00.png", draw_image(boxes=[(14, 6, 20, 20)]))
    slotseg.segment(directory / "00.png", directory / "out", yolo=True)
    return directory / "out"


@pytest.mark.slow
@pytest.mark.parametrize(
    "location", ["", "out", "masks", "masks/run", "labels", "annotations", "val"]
)
@pytest.mark.parametrize("layout", ["coco", "coco-in-root", "yolo", "none"])
def test_results_inside_a_data_set_are_skipped(tmp_path, output_directory, layout, location):
    write_split(tmp_path, layout, "", [0])
    if layout == "coco-in-root":
        save_text(tmp_path / "instances.json", json.dumps(build_coco(["00.png"])))
    shutil.copytree(output_directory, tmp_path / location, dirs_exist_ok=True)
    if layout == "none":
        with pytest.raises(SlotsegError, match="No annotations"):
            open_dataset(tmp_path)
    else:
        (sample,) = open_dataset(tmp_path).samples
        assert np.array_equal(sample.read_ground_truth(), draw_labels())


@pytest.mark.slow
def test_data_set_inside_an_output_directory_is_ground_truth(tmp_path, output_directory):
    shutil.copytree(output_directory, tmp_path, dirs_exist_ok=True)
    (sample,) = open_dataset(write_split(tmp_path / "mine", "yolo", "", [0])).samples
    assert np.array_equal(sample.read_ground_truth(), draw_labels())


@pytest.mark.slow
def test_segmenting_into_a_data_set_keeps_its_scores(tmp_path, blob_run):
    write_split(tmp_path, "coco", "", [0])
    save_image(tmp_path / "images/00.png", draw_image(boxes=[(14, 6, 20, 20)]))
    before = slotseg.eval(blob_run, tmp_path)
    slotseg.segment(tmp_path / "images", tmp_path, model=blob_run, yolo=True)
    assert slotseg.eval(blob_run, tmp_path) == before
    assert before.recall == 0
    with pytest.raises(SlotsegError, match="No annotations"):
        open_dataset(tmp_path / "yolo")
    assert slotseg.eval(blob_run, tmp_path / "annotations.json", protocol="coco").recall == 100


def test_directory_named_like_the_marker_file_has_no_effect(tmp_path):
    (tmp_path / ".slotseg").mkdir()
    assert list_image_indices(open_dataset(write_split(tmp_path, "masks", "", [7]))) == [7]
