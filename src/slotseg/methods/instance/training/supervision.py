"""Turns a user's annotations into labels, and finds the regions that they leave unknown."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask
from scipy import ndimage

from slotseg.core.segmentation import Prediction
from slotseg.core.types import IGNORED, Labels, Pixels
from slotseg.datasets.base import LabelledObject
from slotseg.evaluation.labelled import match_objects_to_slots
from slotseg.postprocess.classifier import ClassExamples

_MAX_UNLABELLED_RATIO = 0.25
_MIN_LABELLED_FRACTION = 0.3


class AnnotatedImage(NamedTuple):
    """An image with its annotations. One without any is a negative example."""

    pixels: Pixels
    objects: list[LabelledObject]

    def render_labels(self) -> Labels:
        """Returns a label map in which object `n` has label `n + 1`, and covers larger objects."""
        labels = np.zeros(self.pixels.shape[:2], np.int32)
        areas = [float(coco_mask.area(annotation.rle)) for annotation in self.objects]
        for index in np.argsort(areas)[::-1].tolist():
            annotation = self.objects[index]
            mask = coco_mask.decode(annotation.rle) > 0
            labels[mask] = IGNORED if annotation.is_crowd else index + 1
        return labels


def find_unlabelled_slots(labels: Labels, prediction: Prediction) -> np.ndarray:
    """Returns a boolean for each slot of `prediction`: whether it is an object off `labels`."""
    slot_count = len(prediction.vectors)
    areas = np.bincount(prediction.slot_map.ravel(), minlength=slot_count)
    labelled_areas = np.bincount(prediction.slot_map[labels != 0], minlength=slot_count)
    is_object = np.arange(slot_count) != prediction.background
    return is_object & (labelled_areas < _MIN_LABELLED_FRACTION * areas)


def is_partly_labelled(labelled_count: int, unlabelled_count: int) -> bool:
    """Whether an image with `labelled_count` annotations omits too many confident objects.

    An image without annotations is a negative example, and so is never partly labelled.
    """
    return labelled_count > 0 and unlabelled_count > _MAX_UNLABELLED_RATIO * labelled_count


def mark_unlabelled_regions(
    images: Iterable[tuple[AnnotatedImage, Prediction]], confidence_threshold: float
) -> list[list[LabelledObject]]:
    """Adds a crowd region over the unlabelled predictions of each partly labelled image.

    Only predictions that resemble the annotated objects count as evidence of missing labels. The
    others are false positives, which training should remove.

    Args:
        images: Each image, whose annotations all have masks, with the prediction of the model
            before training, low-confidence objects included.
        confidence_threshold: Predictions from this confidence on can count as evidence.

    Returns:
        The annotations of each image.
    """
    labelled_embeddings: list[np.ndarray] = []
    summaries = []
    for image, prediction in images:
        labels = image.render_labels()
        matched_slots = list(match_objects_to_slots(image.objects, prediction).values())
        labelled_embeddings.extend(prediction.vectors[matched_slots])
        is_confident = prediction.confidences >= confidence_threshold
        candidates = prediction.vectors[find_unlabelled_slots(labels, prediction) & is_confident]
        is_near_prediction = ndimage.maximum_filter(prediction.slot_map != prediction.background, 5)
        is_unknown = is_near_prediction & ~ndimage.maximum_filter(labels > 0, 3)
        rle = coco_mask.encode(np.asfortranarray(is_unknown))
        summaries.append((image.objects, candidates, LabelledObject.from_rle("", rle, True)))
    if not labelled_embeddings:
        return [objects for objects, _, _ in summaries]
    references = ClassExamples.from_image(0, labelled_embeddings, [""] * len(labelled_embeddings))
    return [
        [*objects, region]
        if is_partly_labelled(len(objects), int(references.has_near_neighbor(candidates).sum()))
        else objects
        for objects, candidates, region in summaries
    ]
