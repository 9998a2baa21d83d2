"""Carries the last context frame's labels into predicted frames, by nearest-neighbour matching."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slotseg.core.types import Labels, Pixels, resize_labels, to_image_tensor
from slotseg.io.images import compute_bounded_size, resize_image

# Matching runs on frames of at most this many pixels.
_MAX_PIXELS = 160 * 120
# The largest motion between two frames, in pixels at that scale.
_SEARCH_RADIUS = 4
# The weights of a 3 x 3 patch. The centre dominates, so that labels follow object boundaries.
_PATCH_WEIGHTS = (0.5, 0.7, 0.5, 0.7, 2.0, 0.7, 0.5, 0.7, 0.5)
# In squared grey levels. A pixel moves only if that lowers its matching cost by more than this.
_MOTION_PENALTY = 1000.0


def propagate_labels(reference: Pixels, labels: Labels, frames: np.ndarray) -> np.ndarray:
    """Gives each pixel of `frames` the label of the pixel in `reference` that it came from.

    A pixel's candidate sources are its own position and its neighbours' sources in the frame
    before. Patches are always compared with `reference`, so that errors do not accumulate.

    Args:
        reference: The frame before `frames`, of shape (height, width, 3).
        labels: Its label map, of shape (height, width).
        frames: Consecutive frames of shape (time, height, width, 3).

    Returns:
        Label maps of shape (time, height, width), with the dtype of `labels`.
    """
    size = compute_bounded_size(reference, _MAX_PIXELS)
    reference_patches = _extract_patches(resize_image(reference, *size))
    sources = torch.arange(len(reference_patches)).view(size)
    label_maps = []
    for frame in frames:
        sources = _match_patches(
            _extract_patches(resize_image(frame, *size)), reference_patches, sources
        )
        label_maps.append(_read_source_labels(labels, sources.numpy()))
    return np.stack(label_maps)


def _extract_patches(pixels: Pixels) -> Tensor:
    """Returns the weighted 3 x 3 patch of each pixel, as (height * width, 27)."""
    padded = F.pad(to_image_tensor(pixels).float()[None], (1, 1, 1, 1), "replicate")
    return (F.unfold(padded, 3)[0].T * torch.tensor(_PATCH_WEIGHTS).repeat(3)).contiguous()


def _match_patches(patches: Tensor, reference_patches: Tensor, previous_sources: Tensor) -> Tensor:
    """Returns the flat index of each pixel's best source, as (height, width)."""
    height, width = previous_sources.shape
    sources = torch.arange(height * width)
    costs = (patches - reference_patches).square().sum(1) - _MOTION_PENALTY
    padded = torch.from_numpy(np.pad(previous_sources.numpy(), _SEARCH_RADIUS, "edge"))
    for top, left in np.ndindex(2 * _SEARCH_RADIUS + 1, 2 * _SEARCH_RADIUS + 1):
        candidates = padded[top : top + height, left : left + width].flatten()
        candidate_costs = (patches - reference_patches[candidates]).square().sum(1)
        sources = torch.where(candidate_costs < costs, candidates, sources)
        costs = costs.minimum(candidate_costs)
    return sources.view(height, width)


def _read_source_labels(labels: Labels, sources: np.ndarray) -> Labels:
    """Applies the displacements in the smaller map `sources` to `labels`, at its own resolution."""
    coordinates = []
    axes = zip(np.unravel_index(sources, sources.shape), np.indices(sources.shape), strict=True)
    for axis, (source_positions, positions) in enumerate(axes):
        scale = labels.shape[axis] / sources.shape[axis]
        displacement = np.rint((source_positions - positions) * scale).astype(int)
        moved = np.indices(labels.shape)[axis] + resize_labels(displacement, *labels.shape)
        coordinates.append(moved.clip(0, labels.shape[axis] - 1))
    return labels[tuple(coordinates)]
