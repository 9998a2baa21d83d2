"""The labelled image that every kind of training of the instance model starts from."""

from statistics import median
from typing import NamedTuple

import numpy as np

from slotseg.core.progress import track_progress
from slotseg.core.types import Labels, Pixels, resize_labels
from slotseg.io.cache import hash_array, hash_value
from slotseg.io.images import compute_bounded_size, resize_image
from slotseg.methods.instance.config import InstanceConfig, ModelConfig
from slotseg.methods.training_data import TrainingData

_PIXELS_PER_PATCH = 800
_MIN_WINDOW_SIZE = 224


class TrainingExample(NamedTuple):
    """An image with instance labels."""

    pixels: Pixels
    labels: Labels
    """0 is the background, objects count from 1, and `IGNORED` marks unknown pixels."""
    paste_embeddings: dict[int, np.ndarray]
    """The unit embedding of each label that copy-paste augmentation may use."""


def downscale_for_training(pixels: Pixels, config: ModelConfig) -> Pixels:
    """Shrinks `pixels` to the largest resolution that training a model of `config` can use."""
    max_pixel_count = _PIXELS_PER_PATCH * config.teacher.patches
    return resize_image(pixels, *compute_bounded_size(pixels, max_pixel_count))


def build_example(
    pixels: Pixels, labels: Labels, paste_embeddings: dict[int, np.ndarray], config: ModelConfig
) -> TrainingExample:
    """Downscales a labelled image, and renumbers the objects that are still visible.

    Args:
        pixels: The image, of shape (height, width, 3).
        labels: Its labels, of shape (height, width).
        paste_embeddings: The embedding of each label that may be pasted.
        config: The model, which decides the resolution.
    """
    pixels = downscale_for_training(pixels, config)
    labels = resize_labels(labels, *pixels.shape[:2])
    visible_labels = np.unique(labels[labels > 0])
    labels = np.where(labels > 0, np.searchsorted(visible_labels, labels) + 1, labels)
    paste_embeddings = {
        new_label: paste_embeddings[old_label]
        for new_label, old_label in enumerate(visible_labels.tolist(), 1)
        if old_label in paste_embeddings
    }
    return TrainingExample(pixels, labels.astype(np.int16), paste_embeddings)


def compute_window_size(object_sizes: list[float], objects_per_side: float) -> int:
    """Returns the side of a crop that spans `objects_per_side` median objects and the largest."""
    median_span = objects_per_side * median(object_sizes)
    return int(max(_MIN_WINDOW_SIZE, median_span, 1.2 * max(object_sizes)))


def hash_training_data(config: InstanceConfig, data: TrainingData) -> str:
    """Returns the digest of those images of `data` that a run with `config` trains on."""
    max_images = config.training.max_images
    images = track_progress(
        data.iterate_images(max_images), "Reading", data.count_images(max_images)
    )
    return hash_value([hash_array(downscale_for_training(image, config.model)) for image in images])
