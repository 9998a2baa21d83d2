"""The training task of the moving-object detector."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slotseg.core.types import IGNORED, Images, to_image_tensor
from slotseg.methods.instance.motion.augmentation import MotionCrop, MotionCropSampler
from slotseg.methods.instance.motion.dataset import MotionDataset
from slotseg.methods.instance.motion.detector import (
    OBJECT_SIZE,
    OUTPUT_STRIDE,
    Detector,
    DetectorConfig,
)
from slotseg.training.task import Task

_RELATIVE_HEATMAP_SIGMA = 0.11
_HEATMAP_THRESHOLD = 0.05
_IGNORE_WINDOW = 11


class MotionBatch(NamedTuple):
    """Crops with their targets, whose shapes are those of `DetectorOutput`."""

    frames: Images
    backgrounds: Images
    labels: Tensor
    heatmaps: Tensor
    offsets: Tensor


class MotionTask(Task):
    """Trains a `Detector` on augmented crops.

    Args:
        config: The detector's architecture.
        dataset: The pseudo-labelled frames.
    """

    model: Detector
    label = "Learning from motion"
    is_slow_to_load = True

    def __init__(self, config: DetectorConfig, dataset: MotionDataset) -> None:
        super().__init__()
        self.model = Detector(config)
        self.example_count = len(dataset.observations)
        self._sampler = MotionCropSampler(dataset)

    def load_batch(self, indices: list[int], generator: torch.Generator) -> MotionBatch:
        """Draws one crop for each of the observations at `indices`."""
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        crops = [self._sampler.sample_crop(index, rng) for index in indices]
        rows = [(crop.frame, crop.background, crop.labels, *_build_targets(crop)) for crop in crops]
        frames, backgrounds, *targets = map(np.stack, zip(*rows, strict=True))
        return MotionBatch(
            to_image_tensor(frames), to_image_tensor(backgrounds), *map(torch.from_numpy, targets)
        )

    def forward(self, batch: MotionBatch, progress: Tensor) -> dict[str, Tensor]:
        """Returns the losses of `batch`. They do not depend on `progress`."""
        foreground_logits, center_logits, offsets = self.model(batch.frames, batch.backgrounds)
        cell_labels = batch.labels[:, ::OUTPUT_STRIDE, ::OUTPUT_STRIDE]
        is_object = cell_labels > 0
        # The centre of an ignored, fragmented object may lie on its occluder.
        is_ignored = (cell_labels == IGNORED).float()
        near_ignored = F.max_pool2d(is_ignored, _IGNORE_WINDOW, 1, _IGNORE_WINDOW // 2)
        is_supervised = (near_ignored == 0) | is_object | (batch.heatmaps > _HEATMAP_THRESHOLD)
        # The quality focal loss (Li et al. 2020).
        focal_weights = (center_logits.sigmoid() - batch.heatmaps).square() * is_supervised
        center_losses = F.binary_cross_entropy_with_logits(
            center_logits, batch.heatmaps, reduction="none"
        )
        offset_errors = (offsets - batch.offsets).abs().sum(1) * is_object
        mask_loss = F.binary_cross_entropy_with_logits(
            foreground_logits, (batch.labels > 0).float(), (batch.labels != IGNORED).float()
        )
        center_loss = 2 * (focal_weights * center_losses).sum() / batch.heatmaps.sum().clamp_min(1)
        return {
            "masks": 4 * mask_loss,
            "centres": center_loss,
            "votes": offset_errors.sum() / is_object.sum().clamp_min(1),
        }


def _build_targets(crop: MotionCrop) -> tuple[np.ndarray, np.ndarray]:
    """Returns the heatmap and offsets of amodal centres, so that an occluded object stays one."""
    cell_labels = crop.labels[::OUTPUT_STRIDE, ::OUTPUT_STRIDE]
    coordinates = np.indices(cell_labels.shape, np.float32)
    heatmap = np.zeros(cell_labels.shape, np.float32)
    target_offsets = np.zeros(coordinates.shape, np.float32)
    for label, amodal_mask in crop.amodal_masks.items():
        is_visible = cell_labels == label
        if not is_visible.any():
            continue
        points = coordinates[:, amodal_mask[::OUTPUT_STRIDE, ::OUTPUT_STRIDE]]
        offsets = points.mean(1)[:, None, None] - coordinates
        sigmas = (_RELATIVE_HEATMAP_SIGMA * (np.ptp(points, axis=1) + 1)).clip(1)
        square_distances = np.square(offsets / sigmas[:, None, None]).sum(0)
        heatmap = np.maximum(heatmap, np.exp(-square_distances.clip(max=60) / 2))
        target_offsets[:, is_visible] = offsets[:, is_visible] * (OUTPUT_STRIDE / OBJECT_SIZE)
    return heatmap, target_offsets
