"""Validates a round of self-training without ground truth.

A model must find the pseudo-labelled objects in one fast pass over mirrored, shrunk and noisy
copies of their images.
"""

import math

import numpy as np

from slotseg.core.types import IGNORED, resize_labels
from slotseg.evaluation.segmentation import ContingencyTable
from slotseg.io.images import compute_bounded_size, resize_image
from slotseg.io.sources import subsample_indices
from slotseg.methods.instance.config import PseudoLabelConfig
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.predictor import InstancePredictor, wrap_arrays
from slotseg.methods.instance.training.examples import TrainingExample

_VALIDATION_FRACTION = 0.25
_MAX_VALIDATION_IMAGES = 16
_DOWNSCALE_FACTOR = 0.75
_NOISE_LEVEL = 0.03


def split_examples(
    examples: list[TrainingExample],
) -> tuple[list[TrainingExample], list[TrainingExample]]:
    """Returns the training and the validation part of `examples`. A single example is in both."""
    count = min(_MAX_VALIDATION_IMAGES, math.ceil(len(examples) * _VALIDATION_FRACTION))
    indices = subsample_indices(len(examples), count)
    remaining = [example for index, example in enumerate(examples) if index not in indices]
    return remaining or examples, [examples[index] for index in indices]


def measure_inconsistency(
    model: InstanceModel, config: PseudoLabelConfig, examples: list[TrainingExample]
) -> float:
    """Scores a model against the pseudo-labels of corrupted copies of `examples`.

    Args:
        model: The model to score.
        config: The settings that the pseudo-labels were made with.
        examples: The held-out examples.

    Returns:
        One minus the panoptic quality, from 0 to 1.
    """
    grouping = config.inference.grouping.replace(slots=None, confidence=config.positive_threshold)
    inference = config.inference.replace(quality="fast", refine=False, grouping=grouping)
    rng = np.random.default_rng(0)
    copies = [_corrupt_example(example, rng) for example in examples]
    predictor = InstancePredictor(model, inference)
    results = predictor.predict_images(wrap_arrays(copy.pixels for copy in copies))
    iou_sum = denominator = 0.0
    for copy, (_, prediction) in zip(copies, results, strict=True):
        slot_map = prediction.slot_map
        _, ious, slots = ContingencyTable((copy.labels, slot_map)).compute_overlaps()
        scored_pixels = slot_map[copy.labels != IGNORED]
        # A prediction that lies mostly on ignored pixels is neither right nor wrong.
        is_scored = [
            slot != prediction.background
            and 2 * np.count_nonzero(scored_pixels == slot) > np.count_nonzero(slot_map == slot)
            for slot in slots
        ]
        ious = ious[:, is_scored]
        iou_sum += ious[ious > 0.5].sum()
        denominator += sum(ious.shape) / 2
    return float(1 - iou_sum / denominator) if denominator else 0.0


def _corrupt_example(example: TrainingExample, rng: np.random.Generator) -> TrainingExample:
    size = compute_bounded_size(example.pixels, int(_DOWNSCALE_FACTOR**2 * example.labels.size))
    pixels = resize_image(example.pixels[:, ::-1], *size)
    noise = rng.normal(0, _NOISE_LEVEL * float(np.ptp(pixels)), (*size, 1))
    labels = resize_labels(example.labels[:, ::-1], *size)
    return TrainingExample((pixels + noise).round().clip(0, 255).astype(np.uint8), labels, {})
