"""Class-agnostic mask AP and AR, computed by pycocotools."""

import io
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from typing import Any, NamedTuple, Self

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from slotseg.core.regions import find_windows
from slotseg.core.rle import encode_rle
from slotseg.core.segmentation import Prediction, Proposal
from slotseg.core.types import IGNORED, Labels
from slotseg.datasets.base import MAX_DETECTIONS, Annotation
from slotseg.datasets.instances import build_annotation
from slotseg.evaluation.detection import ImageMatches, match_overlaps
from slotseg.evaluation.segmentation import relabel_sequentially

_AREA_SUFFIXES = "", "_small", "_medium", "_large"
_IOU_THRESHOLD_INDICES = {"ap50": 0, "ap75": 5}


class CocoImage(NamedTuple):
    """The pycocotools annotations of one image. Predicted ones have a `score`."""

    ground_truth: list[Annotation]
    detections: list[Annotation]
    proposals: list[Annotation]
    """Low-confidence masks that count for AP and AR, and not for precision and recall."""

    @classmethod
    def from_prediction(
        cls, ground_truth: Labels | list[Annotation], prediction: Prediction
    ) -> Self:
        """Encodes a model's objects and proposals, and pairs them with `ground_truth`."""
        labels = prediction.slot_map
        detections = encode_objects(labels, get_object_confidences(prediction))
        proposals = encode_proposals(prediction.proposals, labels.shape)
        return cls.from_masks(ground_truth, detections, proposals)

    @classmethod
    def from_masks(
        cls,
        ground_truth: Labels | list[Annotation],
        detections: list[Annotation],
        proposals: list[Annotation],
    ) -> Self:
        """Pairs encoded masks with `ground_truth`.

        If that is a label map, its `IGNORED` pixels are removed from the predicted masks.
        """
        if not isinstance(ground_truth, np.ndarray):
            return cls(ground_truth, detections, proposals)
        labels = relabel_sequentially(ground_truth)
        annotations = encode_objects(labels, dict.fromkeys(range(1, labels.max() + 1), 1.0))
        is_scored = ground_truth != IGNORED
        if not is_scored.all():
            scored_rle = coco_mask.encode(np.asfortranarray(is_scored))
            detections = [_intersect_mask(mask, scored_rle) for mask in detections]
            proposals = [_intersect_mask(mask, scored_rle) for mask in proposals]
        return cls(annotations, detections, proposals)

    def match_detections(self) -> ImageMatches:
        """Matches all detections at IoU 0.5. One that matches only a crowd is ignored."""
        is_crowd = np.array([annotation["iscrowd"] for annotation in self.ground_truth], bool)
        ious = coco_mask.iou(
            [detection["segmentation"] for detection in self.detections],
            [annotation["segmentation"] for annotation in self.ground_truth],
            is_crowd.tolist(),
        )
        ious = np.reshape(ious, (len(self.detections), len(self.ground_truth))).T
        confidences = dict(enumerate(detection["score"] for detection in self.detections))
        return match_overlaps(ious[~is_crowd], confidences, ious[is_crowd])


def get_object_confidences(prediction: Prediction) -> dict[int, float]:
    """Returns the confidence of each slot of `prediction` that is not the background."""
    confidences = enumerate(prediction.confidences.tolist())
    return {slot: value for slot, value in confidences if slot != prediction.background}


def encode_objects(labels: Labels, confidences: Mapping[int, float]) -> list[Annotation]:
    """Returns an annotation for each label that is in both `labels` and `confidences`."""
    annotations = []
    for label, region in find_windows(labels).items():
        if label in confidences:
            offset = region[1].start, region[0].start
            mask = labels[region] == label
            annotations.append(_encode_crop(mask, offset, labels.shape, confidences[label]))
    return annotations


def encode_proposals(proposals: Iterable[Proposal], size: tuple[int, ...]) -> list[Annotation]:
    """Returns an annotation for each proposal, in an image of `size` (height, width)."""
    return [
        _encode_crop(proposal.mask, proposal.box[:2], size, float(proposal.confidence))
        for proposal in proposals
    ]


def score_coco(
    images: list[CocoImage], max_detections: int = MAX_DETECTIONS
) -> dict[str, float | None]:
    """Computes AP, AP50, AP75 and AR, also by object area. Ties rank the earlier image first.

    Args:
        images: The annotations of each image.
        max_detections: How many of each image's most confident masks are scored.

    Returns:
        Percentages by name, such as "ap_small". None for an area range with no ground truth.
    """
    with redirect_stdout(io.StringIO()):
        ground_truth = _build_index([image.ground_truth for image in images])
        predictions = _build_index([image.detections + image.proposals for image in images])
        evaluation: Any = COCOeval(ground_truth, predictions, "segm")
        evaluation.params.maxDets = [max_detections]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, :, 0]
    recall = evaluation.eval["recall"][..., 0, :, 0]
    tables = {name: precision[index, :, 0] for name, index in _IOU_THRESHOLD_INDICES.items()}
    for index, suffix in enumerate(_AREA_SUFFIXES):
        tables[f"ap{suffix}"] = precision[..., index]
        tables[f"ar{suffix}"] = recall[..., index]
    return {
        name: None if table.max() < 0 else 100 * float(table.mean())
        for name, table in tables.items()
    }


def _build_index(annotations_by_image: list[list[Annotation]]) -> Any:
    images, annotations = [], list[Annotation]()
    for image_id, image_annotations in enumerate(annotations_by_image):
        # Each RLE carries its own size.
        images.append({"id": image_id, "height": 0, "width": 0})
        for annotation in image_annotations:
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": 1}
            annotations.append(annotation | ids)
    index = COCO()
    index.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
    index.createIndex()
    return index


def _encode_crop(
    mask: np.ndarray, offset: tuple[int, ...], size: tuple[int, ...], confidence: float
) -> Annotation:
    rle = {"size": list(size), "counts": encode_rle(mask, offset, size)}
    return build_annotation(rle) | {"score": confidence}


def _intersect_mask(annotation: Annotation, rle: Any) -> Annotation:
    return annotation | build_annotation(coco_mask.merge([annotation["segmentation"], rle], True))
