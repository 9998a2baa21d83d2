"""Object embeddings from ROI crops, which separate classes whatever the objects' size."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from slotseg.core.regions import find_object_windows
from slotseg.core.segmentation import Box, Prediction, crop_to_box
from slotseg.core.types import Pixels, to_image_tensor
from slotseg.io.images import resize_image
from slotseg.methods.instance.config import RoiCrop
from slotseg.methods.instance.model import InstanceModel

# This crop shows an object at about the size that it has in a tiled pass.
_TILE_LIKE_CROP = RoiCrop(context=5, scale=0.93)


class ImageCrop(NamedTuple):
    """A region of an image, with the position of its top left corner."""

    left: int
    top: int
    pixels: Pixels

    @classmethod
    def from_box(cls, pixels: Pixels, box: Sequence[float], context: float) -> Self:
        """Crops `context` times the extent of `box` (left, top, width, height) from `pixels`."""
        ranges = []
        for start, extent, length in zip(box[:2], box[2:], pixels.shape[1::-1], strict=True):
            size = min(length, round(context * max(extent, max(box[2:]) / 2, 4)))
            offset = max(0, min(length - size, round(start + (extent - size) / 2)))
            ranges.append(slice(offset, offset + size))
        columns, rows = ranges
        return cls(columns.start, rows.start, pixels[rows, columns])


@torch.inference_mode()
def embed_object(
    model: InstanceModel, roi_crops: Sequence[RoiCrop], pixels: Pixels, box: Box, mask: np.ndarray
) -> np.ndarray:
    """Pools backbone features over one object's mask.

    Args:
        model: The model whose backbone is used.
        roi_crops: The crops to average. With none, the result is comparable to a slot's embedding.
        pixels: The image, of shape (height, width, 3).
        box: The object's left, top, width and height.
        mask: Booleans that fill `box`.

    Returns:
        A unit vector of shape (channels,), or (2 * channels,) with `roi_crops`.
    """
    pooled_features = []
    for context, scale in roi_crops or [_TILE_LIKE_CROP]:
        crop = ImageCrop.from_box(pixels, box, context)
        height, width = crop.pixels.shape[:2]
        crop_mask = np.zeros((height, width), bool)
        crop_to_box(crop_mask, (box[0] - crop.left, box[1] - crop.top, *box[2:]))[:] = mask
        input_size = model.backbone.compute_input_size(height, width, scale)
        images = to_image_tensor(resize_image(crop.pixels, *input_size)[None])
        if roi_crops:
            features = _extract_frozen_features(model, images)
        else:
            features = model.propose_masks(images).features
        weights = F.adaptive_avg_pool2d(
            torch.tensor(crop_mask)[None].float(), model.backbone.compute_grid_size(images)
        )
        pooled = (weights.flatten() + 1e-9) @ features.float().cpu()
        pooled_features.append(F.normalize(pooled, dim=1))
    layer_embeddings = F.normalize(torch.stack(pooled_features).sum(0), dim=1)
    return F.normalize(layer_embeddings.flatten(), dim=0).numpy()


def embed_mask(
    model: InstanceModel, roi_crops: Sequence[RoiCrop], pixels: Pixels, mask: np.ndarray
) -> np.ndarray:
    """Calls `embed_object` for a boolean `mask` of the whole image, of shape (height, width)."""
    left, top, right, bottom = Image.fromarray(mask).getbbox() or (0, 0, 1, 1)
    box = left, top, right - left, bottom - top
    return embed_object(model, roi_crops, pixels, box, crop_to_box(mask, box))


def embed_prediction(
    model: InstanceModel, roi_crops: Sequence[RoiCrop], pixels: Pixels, prediction: Prediction
) -> Prediction:
    """Replaces the embeddings of `prediction` by those of `embed_object`, if there are `roi_crops`.

    The background's embedding is repeated, so that it has the same length.
    """
    if not roi_crops:
        return prediction
    embeddings = np.tile(prediction.vectors, 2) / np.float32(2**0.5)
    for slot, window in find_object_windows(prediction.slot_map).items():
        mask = prediction.slot_map[window] == slot
        box = window[1].start, window[0].start, mask.shape[1], len(mask)
        embeddings[slot] = embed_object(model, roi_crops, pixels, box, mask)
    proposals = [
        proposal._replace(
            vector=embed_object(model, roi_crops, pixels, proposal.box, proposal.mask)
        )
        for proposal in prediction.proposals
    ]
    return prediction._replace(vectors=embeddings, proposals=proposals)


def _extract_frozen_features(model: InstanceModel, images: Tensor) -> Tensor:
    """Returns the patch tokens before the tuned blocks and at the backbone's own output."""
    backbone, head = model.backbone, model.head
    row_count, column_count = backbone.compute_grid_size(images)
    intermediate, final = (
        tokens[0, -row_count * column_count :].float()
        for tokens in backbone.compute_final_states(images, head.depths[-1])
    )
    intermediate = F.layer_norm(intermediate, intermediate.shape[1:])
    return torch.stack([(intermediate - head.feature_mean[-2]) / head.feature_std[-2], final])
