"""Turns the predictions of a trained instance model into training examples for the next one."""

import numpy as np

from slotseg.core.distributed import processes
from slotseg.core.progress import track_progress
from slotseg.core.regions import find_object_windows
from slotseg.core.segmentation import Prediction
from slotseg.core.types import IGNORED, Labels, Pixels
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.predictor import InstancePredictor, wrap_arrays
from slotseg.methods.instance.training.examples import (
    TrainingExample,
    build_example,
    compute_window_size,
)
from slotseg.methods.training_data import TrainingData

_OBJECTS_PER_SIDE = 20


def label_with_instance_model(
    model: InstanceModel, config: InstanceConfig, data: TrainingData
) -> list[TrainingExample]:
    """Pseudo-labels up to `max_images` images.

    Args:
        model: The labelling model.
        config: The settings of the round that trained it.
        data: The unlabelled images.
    """
    labels, max_images = config.training.labels, config.training.max_images
    grouping = labels.inference.grouping.replace(
        slots=None,
        confidence=labels.ignore_threshold,
        high_confidence_threshold=labels.positive_threshold,
        alternative_weight=0,
    )
    predictor = InstancePredictor(model, labels.inference.replace(grouping=grouping))
    images = wrap_arrays(data.iterate_images(max_images))
    results = processes.map_sharded(predictor.predict_images, images)
    return [
        convert_prediction(image.pixels, prediction, config)
        for image, prediction in track_progress(results, "Labelling", data.count_images(max_images))
    ]


def convert_prediction(
    pixels: Pixels, prediction: Prediction, config: InstanceConfig
) -> TrainingExample:
    """Makes an example of `pixels` and its `prediction`, by the thresholds of `config`.

    A large image with small objects is cropped, since downscaling would erase them.
    """
    thresholds, slots = config.training.labels, np.arange(len(prediction.vectors))
    slot_labels = np.where(prediction.confidences >= thresholds.positive_threshold, slots, IGNORED)
    slot_labels[prediction.background] = 0
    window = _select_window(prediction.slot_map, slot_labels > 0)
    paste_slots = np.flatnonzero(prediction.confidences >= thresholds.paste_threshold).tolist()
    paste_embeddings = {slot: prediction.vectors[slot] for slot in paste_slots}
    labels = slot_labels.astype(np.int32)[prediction.slot_map[window]]
    return build_example(pixels[window], labels, paste_embeddings, config.model)


def _select_window(slot_map: Labels, is_object: np.ndarray) -> tuple[slice, ...]:
    """Returns a window around the largest object, sized to the typical object."""
    object_windows = [
        window for slot, window in find_object_windows(slot_map).items() if is_object[slot]
    ]
    if not object_windows:
        return (slice(None),)
    object_sizes = [max(axis.stop - axis.start for axis in window) for window in object_windows]
    size = compute_window_size(object_sizes, _OBJECTS_PER_SIDE)
    largest_window = object_windows[object_sizes.index(max(object_sizes))]
    starts = (
        max(0, min(length - size, (axis.start + axis.stop - size) // 2))
        for axis, length in zip(largest_window, slot_map.shape, strict=True)
    )
    return tuple(slice(start, start + size) for start in starts)
