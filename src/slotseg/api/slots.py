"""`Model.encode` and `Model.decode`: a slot model's raw tensors."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from slotseg.core.errors import SlotsegError, UnreadableError
from slotseg.core.types import Images, Masks, Slots, to_image_tensor
from slotseg.io.images import resize_image
from slotseg.io.sources import Source
from slotseg.methods.segmenter import Segmenter
from slotseg.methods.slots.composer import require_image_decoder
from slotseg.methods.slots.segmenter import SlotSegmenter
from slotseg.pretrained import format_run_name

# Generated or augmented images may leave [0, 1] by this much.
_RANGE_TOLERANCE = 0.5


class DecodedSlots(NamedTuple):
    """The result of `Model.decode`.

    Attributes:
        images: uint8 of shape (batch, 3, height, width).
        masks: Soft masks of shape (batch, slots, height, width), which sum to 1 over the slots.
        pixels: `images` before clipping and rounding, as differentiable floats from 0 to 1.
    """

    images: Images
    masks: Masks
    pixels: Float[Tensor, "batch 3 height width"]


def encode_images(segmenter: Segmenter, images: Any) -> Slots:
    """Implements `Model.encode`, which documents the arguments."""
    if not isinstance(segmenter, SlotSegmenter):
        raise SlotsegError(
            f"model={format_run_name(segmenter.run.directory)!r} is no slot model, so it has no "
            "slots to encode. Load slots-scenes, or a slot run."
        )
    size = segmenter.input_size
    if isinstance(images, Tensor):
        batch = _convert_tensor(images, size)
    else:
        source = Source(images, on_error=_raise_error)
        batch = to_image_tensor(np.stack([resize_image(i.pixels, size, size) for i in source]))
    return segmenter.encode(batch.to(segmenter.hardware.device))


def decode_slots(segmenter: Segmenter, slots: Slots | Tensor) -> DecodedSlots:
    """Implements `Model.decode`, which documents the arguments."""
    require_image_decoder(segmenter)
    assert isinstance(segmenter, SlotSegmenter)
    pixels, masks = segmenter.decode(_validate_slots(segmenter, slots))
    if masks.shape[2:] != pixels.shape[2:]:
        masks = F.interpolate(masks, pixels.shape[2:], mode="bilinear")
    images = pixels.detach().round().clamp(0, 255).to(torch.uint8)
    return DecodedSlots(images, masks, pixels / 255)


def _raise_error(name: str, error: UnreadableError) -> None:
    raise UnreadableError(name, error.cause)


def _convert_tensor(images: Tensor, size: int) -> Tensor:
    """Returns shape (batch, 3, size, size) on the scale of [0, 255], keeping gradients."""
    batch = images[None] if images.ndim == 3 else images
    if batch.ndim != 4 or batch.shape[1] != 3 or not batch.numel():
        raise SlotsegError(
            f"images has shape {tuple(images.shape)}; expected (batch, 3, height, width)."
        )
    if batch.is_floating_point():
        low, high = map(float, batch.detach().aminmax())
        if not -_RANGE_TOLERANCE <= low <= high <= 1 + _RANGE_TOLERANCE:
            raise SlotsegError(
                f"images runs from {low:g} to {high:g}; expected floats from 0 to 1, or uint8."
            )
        batch = 255 * batch.float()
    elif batch.dtype != torch.uint8:
        raise SlotsegError(f"images has dtype {batch.dtype}; expected uint8 or a float type.")
    if batch.shape[2:] == (size, size):
        return batch
    return F.interpolate(batch.float(), size, mode="bicubic", antialias=True).clamp(0, 255)


def _validate_slots(segmenter: SlotSegmenter, slots: object) -> Slots:
    if isinstance(slots, Tensor):
        slots = Slots(slots, slots.new_zeros(*slots.shape[:2], 1, 1))
    if not isinstance(slots, Slots):
        raise SlotsegError(f"slots is a {type(slots).__name__}; expected the result of encode.")
    shape = tuple(slots.vectors.shape)
    width = segmenter.slot_width
    if len(shape) != 3 or shape[2] != width or not slots.vectors.numel():
        raise SlotsegError(f"slots.vectors has shape {shape}; expected (batch, slots, {width}).")
    if not segmenter.config.model.grouping.has_pose:
        return slots
    if slots.pose is None:
        raise SlotsegError("slots.pose is None, but this model renders each slot at its pose.")
    for name, values in slots.pose._asdict().items():
        if values.shape != (*shape[:2], 2):
            raise SlotsegError(
                f"slots.pose.{name} has shape {tuple(values.shape)}; expected {(*shape[:2], 2)}."
            )
    return slots
