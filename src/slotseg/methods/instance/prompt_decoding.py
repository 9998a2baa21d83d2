"""Decodes the head's coarse mask for a box or point prompt from its patch proposals."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slotseg.methods.instance.head import (
    CELLS_PER_PATCH,
    PatchProposals,
    compute_box_iou,
    compute_patch_centers,
)

_BOX_IOU_POWER = 3
_CONTAINMENT_SMOOTHING = 0.05


class DecodedPrompt(NamedTuple):
    """A weighted mean of the proposals of one image."""

    weights: Tensor
    """Of shape (patches,), with a sum of 1."""
    logits: Tensor
    """The mask, at the resolution of the mask features."""


def decode_box(proposals: PatchProposals, patch_box: Tensor) -> DecodedPrompt:
    """Averages the proposals whose predicted boxes match a prompt, which replaces those boxes.

    Args:
        proposals: Those of one image, on the CPU.
        patch_box: The prompt's left, top, right and bottom in patches, of shape (4,).
    """
    centers = compute_patch_centers(*proposals.grid_size, patch_box.device)
    cell_boxes = torch.cat([centers - 0.5, centers + 0.5], 1)
    anchors = compute_box_iou(cell_boxes, patch_box).nonzero()[:, 0]
    box_ious = compute_box_iou(proposals.boxes[0, anchors], patch_box)
    weights = box_ious**_BOX_IOU_POWER * proposals.objectness[0, anchors].sigmoid()
    weights = F.normalize(weights + 1e-12, p=1, dim=0, eps=1e-30)
    anchor_boxes = patch_box.expand(1, len(anchors), 4)
    affinities = weights @ proposals.compute_affinities(anchors[None], anchor_boxes)[0]
    kernel = weights @ proposals.kernels[0, anchors]
    logits = proposals.decode_masks(affinities[None, None], kernel[None, None])[0, 0]
    return DecodedPrompt(torch.zeros(len(centers)).index_copy(0, anchors, weights), logits)


def compute_containment_logits(proposals: PatchProposals, patch_box: Tensor) -> Tensor:
    """Returns the log odds that each patch's own proposal lies within a box prompt.

    They are low on occluders and on the background, which continue outside the box.

    Args:
        proposals: Those of one image, on the CPU.
        patch_box: The prompt's left, top, right and bottom in patches, of shape (4,).

    Returns:
        Logits at the resolution of the mask features.
    """
    centers = compute_patch_centers(*proposals.grid_size, patch_box.device)
    extents = (centers + 0.5).minimum(patch_box[2:]) - (centers - 0.5).maximum(patch_box[:2])
    coverage, masks = extents.relu().prod(1), proposals.compute_affinities()[0].sigmoid()
    inside, outside = (masks @ part + _CONTAINMENT_SMOOTHING for part in (coverage, 1 - coverage))
    logits = (inside / outside).log().view(1, 1, *proposals.grid_size)
    return F.interpolate(logits, scale_factor=CELLS_PER_PATCH, mode="bilinear")[0, 0]


def decode_point(proposals: PatchProposals, scores: Tensor, patch_index: int) -> DecodedPrompt:
    """Averages the proposals that cover a patch and that its own proposal covers.

    Args:
        proposals: Those of one image, on the CPU.
        scores: Their scores, of shape (patches,).
        patch_index: The patch under the prompt.
    """
    affinities = proposals.compute_affinities()[0]
    weights = affinities[:, patch_index].sigmoid() * affinities[patch_index].sigmoid()
    weights = F.normalize(weights * (scores + 1e-6), p=1, dim=0, eps=1e-30)[None, None]
    logits = proposals.decode_masks(weights @ affinities, weights @ proposals.kernels)
    return DecodedPrompt(weights[0, 0], logits[0, 0])
