"""Scores against a user's labels, which have classes and may be boxes."""

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from slotseg.core.segmentation import Prediction
from slotseg.datasets.base import LabelledObject
from slotseg.datasets.instances import build_annotation, encode_box
from slotseg.evaluation.coco import CocoImage, score_coco
from slotseg.evaluation.detection import MATCH_IOU, score_detections
from slotseg.io.listing import normalize_name


class LabelScores(NamedTuple):
    """Percentages. All but the last are class-agnostic."""

    ap50: float | None = None
    ap: float | None = None
    precision: float | None = None
    recall: float | None = None
    named_rightly: float | None = None
    """The classification accuracy on the labelled objects that were detected."""


def match_objects_to_slots(
    objects: Sequence[LabelledObject], prediction: Prediction
) -> dict[int, int]:
    """Returns the best slot for the index of each object that is detected at IoU 0.5."""
    image, slots = _build_coco_image(objects, prediction), prediction.list_object_slots()
    if not (image.detections and image.ground_truth):
        return {}
    ious = coco_mask.iou(
        [detection["segmentation"] for detection in image.detections],
        [annotation["segmentation"] for annotation in image.ground_truth],
        [0] * len(objects),
    )
    return {
        index: slots[row]
        for index, row in enumerate(ious.argmax(0).tolist())
        if ious[row, index] >= MATCH_IOU and not objects[index].is_crowd
    }


def score_labels(
    images: Iterable[tuple[Sequence[LabelledObject], Prediction, Sequence[str] | None]],
) -> LabelScores:
    """Scores predictions with no cap on detections. Those on images without objects are false.

    Args:
        images: For each image, its labelled objects, the prediction, and the class name of each
            slot if the model has classes.
    """
    coco_images, is_correct = [], []
    for objects, prediction, slot_names in images:
        coco_images.append(_build_coco_image(objects, prediction))
        if slot_names:
            for index, slot in match_objects_to_slots(objects, prediction).items():
                expected_name = normalize_name(objects[index].name)
                is_correct.append(normalize_name(slot_names[slot]) == expected_name)
    coco_scores = score_coco(coco_images, sys.maxsize)
    detection_scores = score_detections([image.match_detections() for image in coco_images])
    return LabelScores(
        ap50=coco_scores["ap50"],
        ap=coco_scores["ap"],
        precision=detection_scores.precision,
        recall=detection_scores.recall,
        named_rightly=100 * float(np.mean(is_correct)) if is_correct else None,
    )


def _build_coco_image(objects: Sequence[LabelledObject], prediction: Prediction) -> CocoImage:
    """Compares masks, or the boxes of both sides if any label is only a box."""
    image, size = CocoImage.from_prediction([], prediction), prediction.slot_map.shape
    if all(label.rle for label in objects):
        ground_truth = [build_annotation(label.rle, label.is_crowd) for label in objects]
        return image._replace(ground_truth=ground_truth)
    detections = []
    for detection in image.detections:
        box = coco_mask.toBbox(detection["segmentation"])
        detections.append(detection | build_annotation(encode_box(box, size)))
    boxes = [build_annotation(encode_box(label.box, size), label.is_crowd) for label in objects]
    return CocoImage(boxes, detections, [])
