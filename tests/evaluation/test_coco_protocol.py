"""The coco protocol, against pycocotools on the original files."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import slotseg
from slotseg.core.files import write_json
from slotseg.core.segmentation import Prediction, Proposal
from slotseg.core.types import IGNORED
from slotseg.datasets import open_dataset
from slotseg.datasets.base import Dataset, Sample
from slotseg.methods.mask_scores import score_masks
from tests.helpers.annotations import (
    convert_to_polygon,
    draw_labels,
    encode_mask,
    save_image,
    write_split,
)

SIZE = 150, 200
IMAGE_COUNT = 6
STAT_NAMES = "ap ap50 ap75 ap_small ap_medium ap_large _ _ ar ar_small ar_medium ar_large".split()


class StoredSegmenter:
    """Returns the prediction that is stored under each image's name."""

    mask_type = "stored"

    def __init__(self, predictions):
        self.predictions = predictions

    def predict_mask_types(self, images, memory):
        for image in images:
            yield self.predictions[image.name], {self.mask_type: self.predictions[image.name]}


def score_label_map(ground_truth, slot_map, protocol, **dataset_fields):
    slot_count, pixels = int(slot_map.max()) + 1, np.zeros((*ground_truth.shape, 3), np.uint8)
    prediction = Prediction(slot_map, np.ones((slot_count, 1)), np.linspace(1, 0.1, slot_count), 0)
    sample = Sample("a", lambda: pixels, lambda: ground_truth, None)
    dataset = Dataset([sample], protocol, **dataset_fields)
    return score_masks(StoredSegmenter({"a": prediction}), dataset)


def fill_box(box):
    return draw_labels([box], SIZE) > 0


def jitter_box(box, rng):
    left, top, width, height = np.maximum(box + rng.integers(-4, 5, 4), [0, 0, 1, 1]).tolist()
    return left, top, min(width, SIZE[1] - left), min(height, SIZE[0] - top)


def generate_annotation(box, rng):
    is_crowd = rng.random() < 0.2
    return {
        "category_id": int(rng.integers(2)),
        "area": box[2] * box[3] * rng.uniform(0.5, 1.5),
        "iscrowd": int(is_crowd),
        "segmentation": encode_mask(fill_box(box)) if is_crowd else [convert_to_polygon(box)],
    }


def generate_prediction(object_boxes, proposal_boxes, rng):
    slot_map = draw_labels([jitter_box(box, rng) for box in object_boxes], SIZE)
    proposals = []
    for box in proposal_boxes:
        box = jitter_box(box, rng)
        proposals.append(Proposal(box, np.ones((box[3], box[2]), bool), rng.random(), None))
    return Prediction(slot_map, None, rng.random(len(object_boxes) + 1).round(1), 0, proposals)


def write_random_case(directory, rng):
    """Has crowds, overlaps, declared areas, tied confidences and over 100 masks in an image.

    Returns:
        The predictions by image name, and their objects and proposals in COCO's results format.
    """
    images, annotations, predictions, detections, proposals = [], [], {}, [], []
    for image_id in rng.permutation(IMAGE_COUNT).tolist():
        name = f"{image_id}.png"
        save_image(directory / name, np.zeros(SIZE, np.uint8))
        images.append({"id": image_id, "file_name": name, "height": SIZE[0], "width": SIZE[1]})
        corners, sizes = rng.integers(0, 90, (8, 2)), rng.choice([14, 40, 110, 150], (8, 1))
        boxes = [jitter_box(box, rng) for box in np.hstack([corners, sizes, sizes])]
        boxes = [(30, 0, 50, SIZE[0]), *sorted(boxes, key=lambda box: -box[2])]
        for box in boxes if image_id != 0 else []:
            ids = {"id": len(annotations) + 1, "image_id": image_id}
            annotations.append(ids | generate_annotation(box, rng))
        proposal_boxes = boxes * [1, 0, 13][image_id % 3]
        prediction = generate_prediction(boxes if image_id != 1 else [], proposal_boxes, rng)
        predictions[name], ids = prediction, {"image_id": image_id, "category_id": 0}
        for slot in np.setdiff1d(prediction.slot_map, [0]):
            rle = encode_mask(prediction.slot_map == slot)
            detections.append(ids | {"segmentation": rle, "score": prediction.confidences[slot]})
        for proposal in prediction.proposals:
            rle = encode_mask(fill_box(proposal.box))
            proposals.append(ids | {"segmentation": rle, "score": proposal.confidence})
    content = {"info": {}, "categories": [{"id": 0}, {"id": 1}], "annotations": annotations}
    write_json(directory / "instances.json", content | {"images": images})
    return predictions, detections, proposals


def run_pycocotools(path, results):
    ground_truth = COCO(path)
    oracle = COCOeval(ground_truth, ground_truth.loadRes(list(map(dict, results))), "segm")
    oracle.params.useCats = 0
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    return oracle


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_pycocotools(tmp_path, seed, capsys):
    predictions, detections, proposals = write_random_case(tmp_path, np.random.default_rng(seed))
    dataset = open_dataset(tmp_path)._replace(protocol="coco")
    model_scores = score_masks(StoredSegmenter(predictions), dataset)
    write_json(tmp_path / "results.json", detections + proposals)
    file_scores = slotseg.eval(tmp_path / "results.json", tmp_path, protocol="coco")
    assert capsys.readouterr().out == ""

    stats = run_pycocotools(tmp_path / "instances.json", detections + proposals).stats
    expected = dict(zip(STAT_NAMES, 100 * stats, strict=True))
    del expected["_"]
    for scores in model_scores, file_scores:
        assert {name: getattr(scores, name) for name in expected} == pytest.approx(expected)
    assert 0 < model_scores.ap < model_scores.ap50 < 100

    rows = run_pycocotools(tmp_path / "instances.json", detections).evalImgs[:IMAGE_COUNT]
    is_match = np.concatenate([row["dtMatches"][0][~row["dtIgnore"][0]] > 0 for row in rows])
    object_count = sum((row["gtIgnore"] == 0).sum() for row in rows)
    assert model_scores.precision == pytest.approx(100 * is_match.mean())
    assert model_scores.recall == pytest.approx(100 * is_match.sum() / object_count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protocol", "max_detections", "expected_ar"),
    [("whole-image", 100, None), ("coco", 100, 50), ("coco", 120, 60)],
)
def test_only_ap_and_ar_are_capped(protocol, max_detections, expected_ar):
    ground_truth = np.kron(np.arange(1, 201).reshape(10, 20), np.ones((3, 3), np.int32))
    slot_map = np.where(ground_truth > 150, 0, ground_truth).astype(np.uint16)
    slot_map[-1, :10] = np.arange(151, 161)
    scores = score_label_map(ground_truth, slot_map, protocol, max_detections=max_detections)
    assert (scores.precision, scores.recall) == (100 * 150 / 160, 75)
    assert scores.ar == pytest.approx(expected_ar)


def test_ignored_pixels_are_removed_from_detections():
    ground_truth = np.array([[0, 70_000, IGNORED, IGNORED, IGNORED]])
    scores = score_label_map(ground_truth, np.array([[0, 255, 255, 255, 255]], np.uint8), "coco")
    assert (scores.ap, scores.ar_small, scores.ap_large) == (pytest.approx(100), 100, None)
    scores = score_label_map(ground_truth, np.zeros((1, 5), np.uint8), "coco")
    assert (scores.ap, scores.ar, scores.precision, scores.recall) == (0, 0, 0, 0)


def test_command_prints_only_the_scores(blob_run, run_command, tmp_path):
    arguments = "eval", blob_run, write_split(tmp_path, "coco", "val", [0]), "--protocol", "coco"
    scores, text = json.loads(run_command(*arguments, "--json")[1]), run_command(*arguments)[1]
    assert (scores["protocol"], scores["ap"]) == ("coco", pytest.approx(100))
    assert "AP 100.0   AP50 100.0   AP75 100.0   AR 100.0   precision 100.0" in text
    assert "AR small 100.0" in text
