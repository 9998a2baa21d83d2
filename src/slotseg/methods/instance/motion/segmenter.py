"""Segments known scenes with the moving-object detector, and others with the instance model."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from slotseg.core.concurrency import map_in_threads
from slotseg.core.hardware import Hardware
from slotseg.core.regions import find_object_windows
from slotseg.core.segmentation import Prediction
from slotseg.core.types import Labels, resize_labels, to_image_tensor
from slotseg.io.sources import SourceImage
from slotseg.methods.clip_state import Memory
from slotseg.methods.instance.config import InstanceConfig
from slotseg.methods.instance.embeddings import embed_prediction
from slotseg.methods.instance.motion.background import Alignment, warp_array
from slotseg.methods.instance.motion.cameras import CameraModel
from slotseg.methods.instance.motion.detector import DetectorOutput, group_pixels
from slotseg.methods.instance.predictor import wrap_arrays
from slotseg.methods.instance.segmenter import InstanceSegmenter
from slotseg.methods.segmenter import Predictions
from slotseg.runs.run import Run

_CHANGE_THRESHOLD = 30
_MAX_CHANGED_FRACTION = 0.5


class CameraSegmenter(InstanceSegmenter):
    """The detector finds the moving objects. Static ones are segmented once, in the background.

    Args:
        run: A run with a finished motion stage.
        config: Its settings, with any changes to the inference.
        hardware: The device and precision.
    """

    def __init__(self, run: Run, config: InstanceConfig, hardware: Hardware) -> None:
        super().__init__(run, config, hardware)
        # The detector costs about as much as propagation, and is more accurate.
        self.key_frame_interval = 1
        self._device = hardware.device
        self._cameras = CameraModel.from_run(run, config.model.detector)
        self._cameras.detector.to(hardware.device)
        self._get_static_objects = lru_cache(len(self._cameras.scenes))(self._segment_background)

    def predict(self, images: Iterable[SourceImage], memory: Memory | None = None) -> Predictions:
        """Yields each image with its prediction. A slot count or examples bypass the detector."""
        if self.config.inference.grouping.slots or self.config.inference.examples:
            yield from super().predict(images)
            return
        results = map_in_threads(self._detect_objects, images, lambda image: image.pixels.nbytes)
        group: Any
        for is_known_scene, group in groupby(results, lambda result: result[1] is not None):
            if is_known_scene:
                yield from group
            else:
                yield from super().predict(image for image, _ in group)

    @torch.inference_mode()
    def _detect_objects(self, image: SourceImage) -> tuple[SourceImage, Prediction | None]:
        if (match := self._cameras.match_scene(image.pixels)) is None:
            return image, None
        inference, frame = self.config.inference, match.frame
        output = self._cameras.detector(
            to_image_tensor(frame[None]).to(self._device),
            to_image_tensor(match.background[None]).to(self._device),
        )
        output = DetectorOutput(*(tensor.cpu() for tensor in output))
        labels, confidences = group_pixels(output, inference.grouping.confidence)
        embeddings = [self._cameras.scene_embeddings[match.scene_index]]
        for label, window in find_object_windows(labels).items():
            mask = labels[window] == label
            embeddings.append(self._cameras.estimate_embedding(frame[window], mask))
        logits = output.foreground_logits[0].numpy()
        slot_map = _upsample_labels(labels, logits, image.pixels.shape[:2])
        moving = Prediction(slot_map, np.stack(embeddings), np.insert(confidences, 0, 1), 0)
        moving = embed_prediction(self.model, inference.roi_crops, image.pixels, moving)
        moving = self._drop_unclassified(moving)
        if self.moving_only and image.clip:
            return image, moving
        differences = np.abs(frame.astype(np.int16) - match.background).max(2)
        is_changed = (labels > 0) | (differences > _CHANGE_THRESHOLD)
        static = self._get_static_objects(match.scene_index)
        return image, _add_static_objects(moving, static, match.alignment, is_changed)

    def _segment_background(self, scene_index: int) -> Prediction:
        pixels = self._cameras.scenes[scene_index].background.pixels
        ((_, prediction),) = super().predict(wrap_arrays([pixels]))
        return prediction


def _upsample_labels(labels: Labels, logits: np.ndarray, shape: tuple[int, ...]) -> Labels:
    """Resizes `labels` to `shape`, with smooth boundaries from the foreground `logits`."""
    if labels.shape == shape:
        return labels
    height, width = shape
    resized_logits = Image.fromarray(logits).resize((width, height), Image.Resampling.BILINEAR)
    dilated = np.where(labels > 0, labels, ndimage.maximum_filter(labels, 3))
    dilated = dilated.astype(np.min_scalar_type(labels.max()))
    return resize_labels(dilated, height, width) * (np.asarray(resized_logits) > 0)


def _add_static_objects(
    moving: Prediction, static: Prediction, alignment: Alignment, is_changed: np.ndarray
) -> Prediction:
    """Puts the background's objects behind the moving ones, unless they are mostly changed."""
    matrix = np.linalg.inv(alignment.matrix)
    static_map = warp_array(static.slot_map[..., None], matrix, "nearest")[..., 0]
    working_map, static_count = resize_labels(static_map, *is_changed.shape), len(static.vectors)
    areas = np.bincount(working_map.ravel(), minlength=static_count)
    changed_areas = np.bincount(working_map[is_changed], minlength=static_count)
    kept_slots = np.flatnonzero(changed_areas[1:] < _MAX_CHANGED_FRACTION * areas[1:]) + 1
    table = np.zeros(static_count, np.min_scalar_type(static_count + len(moving.vectors)))
    table[kept_slots] = len(moving.vectors) + np.arange(len(kept_slots))
    static_map = resize_labels(table[static_map], *moving.slot_map.shape)
    return Prediction(
        np.where(moving.slot_map > 0, moving.slot_map, static_map),
        np.vstack([moving.vectors, static.vectors[kept_slots]]),
        np.append(moving.confidences, static.confidences[kept_slots]),
        0,
    )
