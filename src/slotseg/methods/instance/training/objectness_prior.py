"""Fits the objectness prior: the direction from low-confidence to large, confident objects.

Along it, a small or occluded object is likelier to be a whole object than a window or a patch of
grass. Objects of other domains resemble neither end, and lie between the two.
"""

import numpy as np
import torch
from torch import Tensor

from slotseg.core.distributed import processes
from slotseg.core.hardware import Hardware
from slotseg.core.progress import track_progress
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.predictor import InstancePredictor, wrap_arrays
from slotseg.methods.training_data import TrainingData
from slotseg.runs.run import Run

_MAX_IMAGES = 1500
_HIGH_CONFIDENCE = 0.75
_LOW_CONFIDENCE = 0.3
_MIN_AREA_FRACTION = 0.04


def fit_objectness_prior(
    config: InstanceConfig, run: Run, data: TrainingData, hardware: Hardware
) -> Tensor:
    """Segments unlabelled images with one global pass each, and contrasts their embeddings.

    Args:
        config: The settings of `run`.
        run: The trained model.
        data: The images.
        hardware: The device and precision.

    Returns:
        A vector of shape (channels,), along which embeddings have a standard deviation of 1.
    """
    model_config = config.model.replace(head=config.model.head.replace(frozen_embeddings=False))
    base = config.training.labels.inference
    inference = base.replace(
        quality="fast",
        refine=False,
        scale=base.scale.replace(max_patches=1),
        grouping=base.grouping.replace(
            slots=None, confidence=0.1, calibration=(1, 1.6), alternative_weight=0, prior_weight=0
        ),
    )
    predictor = InstancePredictor(InstanceModel.from_run(run, model_config, hardware), inference)
    images = wrap_arrays(data.iterate_images(_MAX_IMAGES))
    results = processes.map_sharded(predictor.predict_images, images)
    parts = []
    for _, prediction in track_progress(results, "Fitting prior", data.count_images(_MAX_IMAGES)):
        areas = np.bincount(prediction.slot_map.ravel(), minlength=len(prediction.vectors))
        fractions = areas / prediction.slot_map.size
        parts.append((prediction.vectors[1:], prediction.confidences[1:], fractions[1:]))
    embeddings, confidences, fractions = map(np.concatenate, zip(*parts, strict=True))
    positives = embeddings[(confidences > _HIGH_CONFIDENCE) & (fractions > _MIN_AREA_FRACTION)]
    negatives = embeddings[confidences < _LOW_CONFIDENCE]
    if not (len(positives) and len(negatives)):
        return torch.zeros(embeddings.shape[1])
    direction = positives.mean(0) - negatives.mean(0)
    return torch.from_numpy(direction / (embeddings @ direction).std())
