"""The training targets and losses of the patch proposals."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slotseg.core.types import IGNORED, Labels, resize_labels
from slotseg.methods.instance.head import CELLS_PER_PATCH, PatchProposals, compute_box_iou

SMALL_DIAMETER = 2.0
"""The diameter in patches below which an object counts as small."""
_ANCHOR_COUNT = 32
_TYPICAL_PATCH_COUNT = 20
_MIN_DIAMETER = 0.4
_MIN_AREA_FRACTION = 0.25
# The IoU head's target rises linearly from 0 to 1 between these two IoUs.
_LOW_IOU = 0.4
_HIGH_IOU = 0.8


class Targets(NamedTuple):
    """Arrays for one image, or tensors with a batch axis. Labels are as in `TrainingExample`."""

    cell_labels: Any
    """At the resolution of the mask logits: (height, width)."""
    patch_labels: Any
    """The object that each patch must propose: (patches,)."""
    patch_counts: Any
    """How many patches share each patch's label: (patches,)."""
    diameters: Any
    """Of the objects that each patch touches, in patches; 0 for none, -1 if unknown: (patches,)."""


def build_targets(labels: Labels, grid_size: int) -> Targets:
    """Converts a square label map into targets for `grid_size` x `grid_size` patches."""
    samples_per_side = 2 * CELLS_PER_PATCH
    fine_size = samples_per_side * grid_size
    fine_labels = resize_labels(labels, fine_size, fine_size).astype(np.intp)
    tiled_labels = fine_labels.reshape(grid_size, samples_per_side, grid_size, -1)
    blocks = tiled_labels.swapaxes(1, 2).reshape(grid_size**2, -1)
    object_blocks = blocks.clip(0)
    areas = np.bincount(object_blocks.ravel())
    diameters = 2 * np.sqrt(areas.clip(1) / np.pi) / samples_per_side

    # An object that the image border truncates may have any size.
    border = [fine_labels[0], fine_labels[-1], fine_labels[:, 0], fine_labels[:, -1]]
    is_truncated = np.isin(np.arange(len(areas)), border)
    has_size = (object_blocks > 0) & ~(is_truncated & (diameters < SMALL_DIAMETER))[object_blocks]
    log_sums = (np.log(diameters)[object_blocks] * has_size).sum(1)
    mean_diameters = np.exp(log_sums / has_size.sum(1).clip(1))
    patch_diameters = np.where(has_size.any(1), mean_diameters, np.where(blocks.any(1), -1, 0))

    # An object that covers no patch centre still needs a patch to propose it.
    centers = slice(CELLS_PER_PATCH, None, samples_per_side)
    patch_labels = fine_labels[centers, centers].flatten()
    pair_codes = np.arange(grid_size**2)[:, None] * len(areas) + object_blocks
    unique_codes, overlaps = np.unique(pair_codes[object_blocks > 0], return_counts=True)
    patches, objects = np.divmod(unique_codes, len(areas))
    is_assigned = (patch_labels[patches] == 0) & (overlaps >= _MIN_AREA_FRACTION * areas[objects])
    patch_labels[patches[is_assigned]] = objects[is_assigned]
    patch_labels[(patch_labels > 0) & (diameters[patch_labels.clip(0)] < _MIN_DIAMETER)] = IGNORED

    mask_size = CELLS_PER_PATCH * grid_size
    patch_counts = np.bincount(patch_labels.clip(0))[patch_labels.clip(0)].clip(1)
    return Targets(
        cell_labels=resize_labels(labels, mask_size, mask_size).astype(np.int32),
        patch_labels=patch_labels,
        patch_counts=patch_counts.astype(np.float32),
        diameters=patch_diameters.astype(np.float32),
    )


def compute_proposal_losses(proposals: PatchProposals, targets: Targets) -> dict[str, Tensor]:
    """Computes the losses on a random sample of anchor patches, which favours small objects.

    Args:
        proposals: The head's output for a batch.
        targets: Tensors with the same batch axis.

    Returns:
        Weighted scalar losses by name.
    """
    cell_labels, patch_labels, patch_counts, diameters = targets
    is_object = patch_labels > 0
    sampling_weights = is_object * patch_counts**-0.7 + 1e-12
    anchors = torch.multinomial(sampling_weights, _ANCHOR_COUNT, replacement=True)
    anchor_labels, is_valid = patch_labels.gather(1, anchors), is_object.gather(1, anchors)
    target_masks = (cell_labels[:, None] == anchor_labels[..., None, None]).float()
    kernels = proposals.kernels.take_along_dim(anchors[..., None], 1)
    boxes = proposals.boxes.take_along_dim(anchors[..., None], 1)
    affinities = proposals.compute_affinities(anchors)
    target_affinities = (patch_labels[:, None] == anchor_labels[..., None]).float()
    logits = proposals.decode_masks(affinities, kernels).flatten(2)
    flat_targets = target_masks.flatten(2)
    object_weights = 2 * (_TYPICAL_PATCH_COUNT / patch_counts.clamp_min(4)) ** 0.4
    patch_weights = torch.where(is_object, object_weights, patch_labels == 0)
    losses = {
        "masks": (_compute_mask_loss(logits, flat_targets) * is_valid).mean(),
        "affinities": (_compute_mask_loss(affinities, target_affinities) * is_valid).mean() / 2,
        "boxes": ((1 - compute_box_iou(boxes, _compute_boxes(target_masks))) * is_valid).mean() / 2,
        "objectness": F.binary_cross_entropy_with_logits(
            proposals.objectness, is_object.float(), patch_weights
        ),
    }
    if proposals.auxiliary is None:
        return losses

    iou_logits, small_logits, log_diameters = proposals.auxiliary
    predicted_masks = (logits > 0).float()
    unions = predicted_masks.maximum(flat_targets).sum(2).clamp_min(1)
    ious = (predicted_masks * flat_targets).sum(2) / unions
    iou_targets = ((ious - _LOW_IOU) / (_HIGH_IOU - _LOW_IOU)).clamp(0, 1)
    iou_loss = F.binary_cross_entropy_with_logits(
        iou_logits.gather(1, anchors), iou_targets, is_valid.float()
    )
    has_size_target = (diameters > 0) & (diameters < 2 * SMALL_DIAMETER)
    is_small = has_size_target & (diameters < SMALL_DIAMETER)
    return losses | {
        "quality": iou_loss / 2,
        "small": F.binary_cross_entropy_with_logits(
            small_logits, is_small.float(), (diameters >= 0).float()
        ),
        "size": ((log_diameters - diameters.clamp_min(0.1).log()).abs() * has_size_target).mean(),
    }


def _compute_mask_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Returns the Dice loss plus twice the cross-entropy, over the last axis."""
    probabilities = logits.sigmoid()
    dice = (2 * (probabilities * targets).sum(2) + 1) / (probabilities.sum(2) + targets.sum(2) + 1)
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return 1 - dice + 2 * cross_entropy.mean(2)


def _compute_boxes(masks: Tensor) -> Tensor:
    projections = masks.amax(2), masks.amax(3)
    starts = [projection.argmax(2) for projection in projections]
    ends = [projection.shape[2] - projection.flip(2).argmax(2) for projection in projections]
    return torch.stack(starts + ends, 2) / CELLS_PER_PATCH
