"""Masks for what a user points at, with a box or with a whole photo."""

import numpy as np
from pycocotools import mask as coco_mask

from slotseg.core.rle import encode_rle
from slotseg.core.types import Pixels
from slotseg.datasets.base import LabelledObject
from slotseg.datasets.instances import encode_box
from slotseg.methods.instance.config import InferenceConfig
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.predictor import InstancePredictor, wrap_arrays
from slotseg.methods.instance.prompts import EncodedImage

_MIN_SUBJECT_SCORE = 0.1
_MIN_RELATIVE_SUBJECT_SCORE = 0.6


def build_global_predictor(model: InstanceModel, base: InferenceConfig) -> InstancePredictor:
    """Returns a predictor of `model` that runs one pass like `base`'s, with a low threshold."""
    config = base.replace(
        quality="fast",
        roi_crops=(),
        grouping=base.grouping.replace(slots=None, confidence=0.05),
        scale=base.scale.replace(size=None, typical_diameter=None, max_patches=1),
    )
    return InstancePredictor(model, config)


def add_box_masks(
    predictor: InstancePredictor, pixels: Pixels, objects: list[LabelledObject]
) -> list[LabelledObject]:
    """Gives each box-only annotation the mask of its box prompt. A crowd fills its box.

    Args:
        predictor: From `build_global_predictor`.
        pixels: The image, of shape (height, width, 3).
        objects: Its annotations.
    """
    image, shape = EncodedImage(predictor.model, predictor.config, pixels), pixels.shape[:2]

    def add_mask(annotation: LabelledObject) -> LabelledObject:
        rle = encode_box(annotation.box, shape)
        if annotation.is_crowd or coco_mask.area(rle) == 0:
            return annotation._replace(rle=rle)
        (proposal,) = image.predict(boxes=[annotation.box])
        counts = encode_rle(proposal.mask, proposal.box, shape)
        return annotation._replace(rle={"size": list(shape), "counts": counts})

    return [annotation if annotation.rle else add_mask(annotation) for annotation in objects]


def segment_subject(predictor: InstancePredictor, pixels: Pixels) -> np.ndarray:
    """Returns the mask of a photo's large central objects, or else of its central ellipse.

    Args:
        predictor: From `build_global_predictor`.
        pixels: The photo, of shape (height, width, 3).
    """
    ((_, prediction),) = predictor.predict_images(wrap_arrays([pixels]))
    ellipse = _draw_inscribed_ellipse(*pixels.shape[:2])
    areas = np.bincount(prediction.slot_map[ellipse], minlength=len(prediction.vectors))
    scores = np.sqrt(areas / ellipse.sum()) * prediction.confidences
    scores[0] = 0
    if scores.max() < _MIN_SUBJECT_SCORE:
        return ellipse
    return (scores >= _MIN_RELATIVE_SUBJECT_SCORE * scores.max())[prediction.slot_map]


def _draw_inscribed_ellipse(height: int, width: int) -> np.ndarray:
    x, y = ((2 * np.arange(length) + 1) / length - 1 for length in (width, height))
    return np.hypot(x, y[:, None]) <= 1
