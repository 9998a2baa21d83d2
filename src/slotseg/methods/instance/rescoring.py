"""Lowers the confidence of finished masks that are truncated or unstable, which ranks them."""

import numpy as np

from slotseg.core.regions import map_labels
from slotseg.core.segmentation import Prediction
from slotseg.methods.instance.config import InferenceConfig

_MIN_CROWD_COUNT = 10
_MIN_CROWD_SIMILARITY = 0.35


def rescore_objects(
    prediction: Prediction, stabilities: np.ndarray, config: InferenceConfig
) -> Prediction:
    """Scales the part of each confidence above the default threshold, so that no object is lost.

    A crowd of similar objects is ranked by stability. Other objects are less likely to be the
    image's subjects if its border cuts them, but not less than the small ones that `best` adds.
    An object that falls below a higher `grouping.confidence` becomes background.

    Args:
        prediction: The slots of a still image, with slot 0 as the background.
        stabilities: Of each slot's outline, from 0 to 1.
        config: The weights and thresholds.
    """
    slot_map, grouping = prediction.slot_map, config.grouping
    excesses = (prediction.confidences - grouping.high_confidence_threshold).clip(0)
    excesses[0] = 0
    factors = np.ones(len(excesses))
    if _is_crowd(prediction.vectors[excesses > 0]):
        factors = stabilities**config.stability_power
    elif config.quality == "fast":
        factors[prediction.list_border_slots()] = config.border_weight
    confidences = prediction.confidences - excesses * (1 - factors)
    is_dropped = (confidences < grouping.confidence) & (excesses > 0)
    if is_dropped.any():
        slot_map = slot_map * map_labels(slot_map, ~is_dropped)
    return prediction._replace(slot_map=slot_map, confidences=confidences)


def _is_crowd(embeddings: np.ndarray) -> bool:
    """Whether the unit `embeddings` are many, and have a high mean pairwise cosine."""
    if len(embeddings) < _MIN_CROWD_COUNT:
        return False
    return float(np.square(embeddings.mean(0)).sum()) >= _MIN_CROWD_SIMILARITY
