"""Refines a fixed number of slots with tensor operations alone, so that it can be exported."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotseg.methods.instance.nms import DROPPED_LOGIT
from slotseg.methods.instance.refiner.crops import MARGIN_FRACTION, MAX_ASPECT_RATIO, MIN_MARGIN
from slotseg.methods.instance.refiner.inference import LOGIT_THRESHOLD, MIN_AGREEMENT
from slotseg.methods.instance.refiner.network import CROP_SIZE, MaskRefiner, RefinerInputs

# The logit margin outside an object's window, and inside a coarse mask that is kept.
_OUTSIDE_MARGIN = -8.0
_COARSE_MARGIN = 1.0


def refine_slot_logits(refiner: MaskRefiner, images: Tensor, logits: Tensor) -> Tensor:
    """Does what `refine_prediction` does, with shapes that do not depend on the masks.

    Args:
        refiner: The network.
        images: Square images from 0 to 255, of shape (batch, 3, size, size).
        logits: Coarse masks of shape (batch, slots, size, size), with slot 0 as the background.

    Returns:
        Logits of the same shape, whose argmax over the slots gives the refined masks.
    """
    size, object_count = logits.shape[3], logits.shape[1] - 1
    slots = torch.arange(1, object_count + 1, device=logits.device)[:, None, None]
    masks = (logits.argmax(1, keepdim=True) == slots).float()
    starts, extents = _compute_windows(masks)

    to_crop = _build_resampling(starts, extents / CROP_SIZE, CROP_SIZE, size)
    y_weights, x_weights = to_crop.unbind(2)
    colors = y_weights[:, :, None] @ (images[:, None] / 255) @ x_weights[:, :, None].mT
    validity = y_weights.sum(3)[..., None] * x_weights.sum(3)[:, :, None]
    coarse_crops = y_weights @ masks @ x_weights.mT
    validity, coarse_inputs = (part.flatten(0, 1)[:, None] for part in (validity, coarse_crops))
    no_prompt = torch.zeros_like(validity)
    inputs = RefinerInputs(colors.flatten(0, 1), validity, coarse_inputs, no_prompt, no_prompt)
    margins = refiner(inputs).reshape(-1, object_count, CROP_SIZE, CROP_SIZE) - LOGIT_THRESHOLD

    before, after = (coarse_crops > 0.5).float(), (margins > 0).float()
    intersections = (before * after).sum((2, 3), True)
    is_accepted = intersections > MIN_AGREEMENT * before.maximum(after).sum((2, 3), True)
    steps = CROP_SIZE / extents
    y_weights, x_weights = _build_resampling(-starts * steps, steps, size, CROP_SIZE).unbind(2)
    restored = y_weights @ (margins - _OUTSIDE_MARGIN) @ x_weights.mT + _OUTSIDE_MARGIN
    coarse_margins = torch.where(masks > 0, _COARSE_MARGIN, DROPPED_LOGIT)
    return F.pad(torch.where(is_accepted, restored, coarse_margins), (0, 0, 0, 0, 1, 0))


def _compute_windows(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the start and the extent of each mask's `CropWindow`, as (batch, objects, (y, x))."""
    size = masks.shape[3]
    positions = torch.arange(size, dtype=masks.dtype, device=masks.device)
    is_used = torch.stack([masks.amax(3), masks.amax(2)], 2)
    starts = size - (is_used * (size - positions)).amax(3)
    extents = ((is_used * (positions + 1)).amax(3) - starts).clamp_min(1)
    margins = MARGIN_FRACTION * extents.maximum(extents.amax(2, True) / MAX_ASPECT_RATIO)
    margins = margins.clamp_min(MIN_MARGIN)
    return starts - margins, extents + 2 * margins


def _build_resampling(starts: Tensor, steps: Tensor, output_size: int, input_size: int) -> Tensor:
    """Returns weights of shape (..., output_size, input_size) that interpolate or average.

    Output cell 0 begins at the input position `starts`, and each is `steps` input cells wide.
    """
    outputs, inputs = (
        torch.arange(size, dtype=starts.dtype, device=starts.device)
        for size in (output_size, input_size)
    )
    centers = (starts[..., None] + steps[..., None] * (outputs + 0.5))[..., None]
    widths = steps.clamp_min(1)[..., None, None]
    overlaps = (centers + widths / 2).minimum(inputs + 1) - (centers - widths / 2).maximum(inputs)
    return overlaps.relu() / widths
