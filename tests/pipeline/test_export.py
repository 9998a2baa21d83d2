"""The result files, checked with the libraries that users read them with."""

import csv
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from skimage.measure import regionprops

from tests.helpers.blobs import generate_blobs, write_blobs
from tests.helpers.video import write_video


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def results(segment, out, tmp_path):
    return segment(write_blobs(tmp_path / "in", range(6)), out, kinds=4)


def test_label_map_has_zero_background_and_objects_by_descending_area(results, out):
    for index, result in enumerate(results):
        labels = np.array(Image.open(out / f"masks/{index}.png"))
        assert np.array_equal(labels == 0, generate_blobs([0, index]).max(2) == 0)
        assert np.array_equal(labels, result.labels)
        assert (result.background, result.ids) == (0, [0, 1, 2, 3])
        areas = [region.area for region in regionprops(labels)]
        assert areas == sorted(areas, reverse=True) == [item.area for item in result.objects]


@pytest.mark.parametrize("moving", [False, True])
def test_tracked_label_maps_have_zero_background(segment, out, moving):
    frames = [generate_blobs(0) for _ in range(12)]
    for shift, frame in enumerate(frames):
        frame[:12] = generate_blobs(0, shift)[:12]
    results = segment(frames, out, track=True, moving=moving)
    for index, (frame, result) in enumerate(zip(frames, results, strict=True)):
        expected_foreground = frame.max(2) > 0
        if moving:
            expected_foreground[12:] = False
        labels = np.array(Image.open(out / f"masks/{index:06}.png"))
        assert np.array_equal(labels > 0, expected_foreground)
        assert result.segments[0].area == (labels == 0).sum()
    with (out / "tracks.csv").open(newline="") as file:
        track_ids = [int(row["id"]) for row in csv.DictReader(file)]
    assert track_ids == [item.id for item in results[-1].objects]
    assert len(track_ids) == (1 if moving else 3)


def test_coco_annotations_match_the_objects(results, out):
    coco, vectors = COCO(out / "annotations.json"), np.load(out / "vectors.npy")
    assert [category["id"] for category in coco.dataset["categories"]] == [1, 2, 3, 4]
    assert coco.dataset["info"]["settings"]["grouping.confidence"] == 0.5
    for image, result in zip(coco.dataset["images"], results, strict=True):
        assert image["background"] == 0
        for annotation, expected in zip(coco.imgToAnns[image["id"]], result.objects, strict=True):
            assert np.array_equal(coco.annToMask(annotation), result.labels == expected.id)
            assert annotation["bbox"] == coco_mask.toBbox(annotation["segmentation"]).tolist()
            assert (annotation["label"], annotation["category_id"]) == (expected.id, expected.kind)
            assert annotation["score"] == pytest.approx(expected.confidence, abs=1e-6)
            assert np.array_equal(vectors[annotation["vector_row"]], expected.vector)


def test_pycocotools_scores_the_annotations(results, out):
    coco = COCO(out / "annotations.json")
    evaluation = COCOeval(coco, coco.loadRes(coco.dataset["annotations"]), "segm")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


def test_image_without_objects_has_empty_outputs(segment, out):
    segment(np.zeros((40, 40), np.uint8), out, yolo=True)
    assert not np.array(Image.open(out / "masks/000000.png")).any()
    assert json.loads((out / "annotations.json").read_text())["annotations"] == []
    assert (out / "yolo/labels/train/000000.txt").read_text() == ""
    assert (out / "objects.csv").read_text().startswith("file,frame,time,id,class,class_id,")


def test_object_table_holds_the_rows_of_every_result(segment, out, tmp_path):
    photos = tmp_path / "in"
    photos.mkdir()
    Image.fromarray(generate_blobs(0)).save(photos / "=1+1, a.png")
    write_video(photos / "clip.mp4", [generate_blobs(1, shift) for shift in range(2)])
    results = segment(photos, out, kinds=2)
    with (out / "objects.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    expected = [
        {column: "" if value is None else str(value) for column, value in row.items()}
        for result in results
        for row in result.table()
    ]
    assert rows == [row | {"file": "'=1+1, a.png"} for row in expected[:3]] + expected[3:]
    assert (len(rows), rows[-1]["frame"], rows[-1]["time"]) == (9, "1", "0.1")
    assert {(row["class"], row["class_id"]) for row in rows} == {("kind-1", "1"), ("kind-2", "2")}


@pytest.mark.parametrize("pixels", [generate_blobs(0), np.zeros((36, 48, 3), np.uint8)])
def test_proposals_appear_only_in_coco(segment, tmp_path, pixels):
    (default_result,) = segment(pixels, tmp_path / "default", yolo=True, kinds=2)
    (result,) = segment(pixels, tmp_path / "low", yolo=True, kinds=2, conf=0.01)
    for name in "masks/000000.png", "objects.csv", "yolo/labels/train/000000.txt", "vectors.npy":
        assert (tmp_path / "default" / name).read_bytes() == (tmp_path / "low" / name).read_bytes()

    coco = COCO(tmp_path / "low/annotations.json")
    annotations = coco.dataset["annotations"][len(default_result.objects) :]
    assert len(annotations) == len(result.proposals) == 2
    assert not default_result.proposals
    expected_mask = np.zeros((36, 48), bool)
    expected_mask[2:5, 1:6] = np.tri(3, 5)
    class_id = next((item.kind for item in result.objects if item.box[1] == 26), 1)
    for annotation, proposal in zip(annotations, result.proposals, strict=True):
        assert np.array_equal(coco.annToMask(annotation), expected_mask)
        assert np.array_equal(proposal.mask, expected_mask[2:5, 1:6])
        assert proposal.box == (1, 2, 5, 3)
        assert [annotation[key] for key in ("score", "area", "category_id")] == [0.125, 6, class_id]


@pytest.mark.slow
def test_clip_with_a_thousand_objects_is_exported(segment, out):
    cells = np.pad(np.full((25, 40, 3, 3), 255, np.uint8), ((0, 0), (0, 0), (3, 2), (3, 2)))
    frame = cells.swapaxes(1, 2).reshape(200, 320)
    first, second = segment([frame, frame], out, yolo=True, track=True, kinds=1)
    assert first.ids == second.ids == list(range(1001))
    assert np.array_equal(Image.open(out / "masks/000001.png"), second.labels)
    annotations = json.loads((out / "annotations.json").read_text())["annotations"]
    assert np.array_equal(coco_mask.decode(annotations[-1]["segmentation"]), second.labels == 1000)
    assert len(annotations) == len((out / "objects.csv").read_text().splitlines()) - 1 == 2000
    assert len((out / "yolo/labels/train/000001.txt").read_text().splitlines()) == 1000
    assert (out / "report.html").stat().st_size < 300_000
