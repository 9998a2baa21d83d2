"""The head's proposals on one tile, for prompts and examples to be answered from."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only

from slotseg.core.segmentation import Box
from slotseg.core.types import Pixels, to_image_tensor
from slotseg.io.images import resize_image
from slotseg.methods.instance.head import CELLS_PER_PATCH, PatchProposals
from slotseg.methods.instance.model import InstanceModel
from slotseg.methods.instance.tiling import Tile


class EncodedTile:
    """Runs one forward pass, and converts between its patches and the image's pixels.

    Args:
        model: A model that was loaded for inference.
        pixels: The whole image, of shape (height, width, 3).
        tile: The region to encode.

    Attributes:
        proposals: The head's output, on the CPU, as a batch of one.
    """

    def __init__(self, model: InstanceModel, pixels: Pixels, tile: Tile) -> None:
        self.tile = tile
        height, width = (count * model.backbone.patch_size for count in tile.grid_size)
        images = to_image_tensor(resize_image(tile.crop_array(pixels), height, width)[None])
        proposals = model.propose_masks(images)._replace(prior=None)
        self.proposals: PatchProposals = tree_map_only(Tensor, Tensor.cpu, proposals)

    def convert_to_patches(self, box: Sequence[float]) -> np.ndarray:
        """Returns `box` (left, top, width, height) as left, top, right and bottom in patches."""
        (left, top, right, bottom), (row_count, column_count) = self.tile
        corners = np.array([box[:2], np.add(box[:2], box[2:])]) - (left, top)
        return (corners * (column_count, row_count) / (right - left, bottom - top)).ravel()

    def clip_box(self, box: Box) -> Box:
        """Returns the part of `box` (left, top, width, height) that lies in the tile."""
        left, top = max(box[0], self.tile.box[0]), max(box[1], self.tile.box[1])
        right = min(box[0] + box[2], self.tile.box[2])
        bottom = min(box[1] + box[3], self.tile.box[3])
        return left, top, right - left, bottom - top

    def is_cut(self, box: Box, image_shape: Sequence[int]) -> bool:
        """Whether `box` reaches a boundary of the tile that lies in an image of `image_shape`."""
        left, top, right, bottom = self.tile.box
        return (
            (left > 0 and box[0] <= left)
            or (top > 0 and box[1] <= top)
            or (right < image_shape[1] and box[0] + box[2] >= right)
            or (bottom < image_shape[0] and box[1] + box[3] >= bottom)
        )

    def resize_logits(self, logits: Tensor, box: Box, step: int = 1) -> np.ndarray:
        """Resamples the tile's mask `logits` to `box` within it, at `step` image pixels a value."""
        source_box = (CELLS_PER_PATCH * self.convert_to_patches(box)).tolist()
        image = Image.fromarray(logits.numpy())
        size = math.ceil(box[2] / step), math.ceil(box[3] / step)
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR, source_box))

    def embed_mask(self, box: Box, mask: np.ndarray) -> Tensor:
        """Returns the unit mean of the patch features under the boolean `mask` that fills `box`."""
        edges, memberships = self.convert_to_patches(box), []
        for axis, patch_count in enumerate(self.tile.grid_size[::-1]):
            fractions = (np.arange(box[axis + 2]) + 0.5) / box[axis + 2]
            positions = edges[axis] + fractions * (edges[axis + 2] - edges[axis])
            indices = positions.astype(int).clip(0, patch_count - 1)
            memberships.append((indices == np.arange(patch_count)[:, None]).astype(np.float32))
        weights = torch.from_numpy(memberships[1] @ mask @ memberships[0].T).flatten()
        return F.normalize(weights @ self.proposals.features[0].float(), dim=0)
