"""Detection scores, checked against pycocotools."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import ndimage

from slotseg.evaluation.detection import match_segments, score_detections
from slotseg.evaluation.segmentation import ContingencyTable


def build_annotations(image_id, labels):
    """Returns a COCO annotation for each object of `labels`, by label."""
    annotations = {}
    for label in np.unique(labels[labels > 0]).tolist():
        rle = coco_mask.encode(np.asfortranarray(labels == label, np.uint8))
        annotations[label] = {"image_id": image_id, "category_id": 1, "segmentation": rle}
    return annotations


@pytest.mark.parametrize("seed", range(4))
def test_ap50_and_recall_match_pycocotools(seed):
    rng = np.random.default_rng(seed)
    matches, annotations, detections = [], [], []
    for image_id in range(8):
        ground_truth = ndimage.zoom(rng.integers(0, 5, (3, 3)), 7, order=0) * (image_id > 0)
        is_noise = rng.random(ground_truth.shape) < 0.35
        prediction = np.where(is_noise, rng.integers(0, 7, ground_truth.shape), ground_truth)
        confidences = dict(enumerate(rng.random(6).tolist(), 1))
        matches.append(match_segments(ContingencyTable((ground_truth, prediction)), confidences))
        for annotation in build_annotations(image_id, ground_truth).values():
            annotations.append(annotation | {"id": len(annotations) + 1, "area": 1, "iscrowd": 0})
        for label, detection in build_annotations(image_id, prediction).items():
            detections.append(detection | {"score": confidences[label]})

    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": image_id, "height": 21, "width": 21} for image_id in range(8)],
        "categories": [{"id": 1}],
        "annotations": annotations,
    }
    coco.createIndex()
    oracle = COCOeval(coco, coco.loadRes(detections), "segm")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    scores = score_detections(matches)
    assert 0 < scores.ap50 == pytest.approx(100 * oracle.stats[1])
    assert scores.recall == pytest.approx(100 * oracle.eval["recall"][0, 0, 0, -1])
