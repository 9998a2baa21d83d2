"""The first pseudo-labels: picks objects out of a slot model's segments.

Background regions ("stuff") tend to reach the border of a photo, and objects tend not to. A linear
probe learns from the whole data set which features lie in segments that stay inside. A connected
component is an object if it outscores its surroundings on that probe, and contrasts with them.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from slotseg.core.progress import track_progress
from slotseg.core.types import Labels, compute_cell_centers, resize_labels
from slotseg.io.sources import SourceImage
from slotseg.methods.instance.training.examples import TrainingExample
from slotseg.methods.slots.segmenter import SlotSegmenter

_OBJECT_FRACTION = 0.2
_MIN_IMAGE_FRACTION = 0.003
_MIN_SEGMENT_FRACTION = 0.08
_MAX_GAP_PIXELS = 5
_FREQUENCY_COUNT = 5
_PATCH_STRIDE = 11
_RIDGE_PENALTY = 2e-4
# Of the probe, its margin over the surroundings, the contrast with them, and the log area.
_CUE_WEIGHTS = torch.tensor([1, 1.5, 1, 0.7])


class ComponentStatistics(NamedTuple):
    """Rows are patch features, followed by a Fourier encoding of their position."""

    mean_features: Tensor
    """Of each component."""
    surrounding_features: Tensor
    """Of a ring around each component."""
    areas: Tensor
    """Of each component, as fractions of the image."""
    patch_features: Tensor
    """Of a sample of the patches."""
    patch_targets: Tensor
    """For each of those, minus how much of the image border its segment covers per area."""


def label_with_slot_model(
    segmenter: SlotSegmenter, images: Iterable[SourceImage], image_count: int
) -> list[TrainingExample]:
    """Pseudo-labels images with the best-scoring components of a slot model's segments.

    Args:
        segmenter: A slot model that reads a frozen teacher's features.
        images: The images. All are scored together.
        image_count: Their number, for the progress bar.
    """
    component_maps, statistics = [], []
    for image, batch in track_progress(segmenter.iterate_batches(images), "Labelling", image_count):
        assert batch.teacher is not None
        slot_map = segmenter.predict_batch(image, batch).slot_map
        components = _label_components(slot_map)
        component_maps.append((image.pixels, components))
        statistics.append(measure_components(slot_map, components, batch.teacher.features[0].cpu()))
    scores, embeddings = score_components(statistics)
    is_object = scipy.stats.rankdata(scores) > (1 - _OBJECT_FRACTION) * len(scores)
    examples, offset = [], 0
    for (pixels, components), image_statistics in zip(component_maps, statistics, strict=True):
        count = len(image_statistics.areas)
        indices = np.flatnonzero(is_object[offset : offset + count])
        labels = np.zeros(count + 1, np.int16)
        labels[indices + 1] = np.arange(1, len(indices) + 1)
        paste_embeddings = dict(enumerate(embeddings[offset + indices], 1))
        examples.append(TrainingExample(pixels, labels[components], paste_embeddings))
        offset += count
    return examples


def _label_components(slot_map: Labels) -> Labels:
    """Numbers each slot's connected components from 1. Tiny components get 0."""
    components, count = np.zeros(slot_map.shape, np.uint8), 0
    for slot in np.flatnonzero(np.bincount(slot_map.ravel())):
        mask = slot_map == slot
        labels = ndimage.label(ndimage.maximum_filter(mask, _MAX_GAP_PIXELS))[0][mask]
        areas = np.bincount(labels)
        is_kept = areas >= max(_MIN_IMAGE_FRACTION * mask.size, _MIN_SEGMENT_FRACTION * areas.max())
        components[mask] = (is_kept * (count + is_kept.cumsum()))[labels]
        count += is_kept.sum()
    return components


def measure_components(
    slot_map: Labels, components: Labels, features: Tensor
) -> ComponentStatistics:
    """Pools features within and around each component of one image.

    Args:
        slot_map: The slot of each pixel, of shape (height, width).
        components: The component of each pixel, counted from 1; of the same shape.
        features: Of shape (rows, columns, channels).
    """
    row_count, column_count, _ = features.shape

    def compute_coverage(labels: Labels, first_label: int) -> Tensor:
        resized_labels = resize_labels(labels, 4 * row_count, 4 * column_count)
        masks = resized_labels == np.arange(first_label, int(labels.max()) + 1)[:, None, None]
        return F.avg_pool2d(torch.from_numpy(masks).float(), 4)

    centers = compute_cell_centers(row_count, column_count, features.device)
    angles = (centers[..., None] + 1) * torch.arange(_FREQUENCY_COUNT)
    x_encoding, y_encoding = (angles * torch.pi / 2).cos().unbind(2)
    position_encoding = (x_encoding[..., None] * y_encoding[:, :, None]).flatten(2)
    patch_features = torch.cat([features, position_encoding], 2).flatten(0, 1)

    slot_masks, masks = compute_coverage(slot_map, 0), compute_coverage(components, 1)
    sides = slot_masks[:, 0], slot_masks[:, -1], slot_masks[..., 0], slot_masks[..., -1]
    border_ratios = sum(side.mean(1) for side in sides) / 4 / (slot_masks.mean((1, 2)) + 1e-3)
    patch_targets = -border_ratios.clamp_max(1.5) @ slot_masks.flatten(1)
    rings = F.max_pool2d(masks, 5, 1, 2) * (1 - (F.max_pool2d(masks, 3, 1, 1) + masks) / 2)
    return ComponentStatistics(
        mean_features=F.normalize(masks.flatten(1), p=1, dim=1) @ patch_features,
        surrounding_features=F.normalize(rings.flatten(1), p=1, dim=1) @ patch_features,
        areas=masks.mean((1, 2)),
        patch_features=patch_features[::_PATCH_STRIDE].clone(),
        patch_targets=patch_targets[::_PATCH_STRIDE].clone(),
    )


def score_components(image_statistics: list[ComponentStatistics]) -> tuple[np.ndarray, np.ndarray]:
    """Fits the probe on all images.

    Args:
        image_statistics: The result of `measure_components` for each image.

    Returns:
        Each component's objectness (components,) and unit embedding (components, channels).
    """
    statistics = ComponentStatistics(*map(torch.cat, zip(*image_statistics, strict=True)))
    channels = statistics.patch_features.shape[1] - _FREQUENCY_COUNT**2
    features, position_encoding = statistics.patch_features.tensor_split([channels], 1)
    # Features encode their position, so without this regression the probe would prefer the centre.
    position_weights = _fit_ridge(position_encoding, features)
    probe = _fit_ridge(features - position_encoding @ position_weights, statistics.patch_targets)
    probe = torch.cat([probe, -position_weights @ probe])
    inner, outer = statistics.mean_features, statistics.surrounding_features
    embeddings = inner[:, :channels]
    cues = torch.stack(
        [
            inner @ probe,
            (inner - outer) @ probe,
            (embeddings * (embeddings - outer[:, :channels])).sum(1),
            statistics.areas.clamp_min(1e-4).log(),
        ],
        1,
    )
    scores = cues / cues.std(0, correction=0).clamp_min(1e-6) @ _CUE_WEIGHTS
    return scores.numpy(), F.normalize(embeddings, dim=1).numpy()


def _fit_ridge(inputs: Tensor, targets: Tensor) -> Tensor:
    gram = inputs.T @ inputs + _RIDGE_PENALTY * len(inputs) * torch.eye(inputs.shape[1])
    return torch.linalg.solve(gram, inputs.T @ targets)
