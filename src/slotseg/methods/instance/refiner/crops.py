"""The window around one object, and resampling between the image and the refiner's crop."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image

from slotseg.core.segmentation import Box
from slotseg.methods.instance.refiner.network import CROP_SIZE, RefinerInputs

MARGIN_FRACTION = 0.17
MIN_MARGIN = 3
MAX_ASPECT_RATIO = 3
_POINT_STD = 4
# A much larger window is subsampled to about this size, which bounds the cost of a crop.
_MIN_SUBSAMPLED_SIZE = 8 * CROP_SIZE


class CropWindow(NamedTuple):
    """A region in image pixels that is stretched to a square. It may extend beyond the image."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def from_box(cls, box: Sequence[float]) -> Self:
        """Adds a margin to an object's `box` (left, top, width, height)."""
        left, top, width, height = box
        margin_x, margin_y = (
            max(MIN_MARGIN, MARGIN_FRACTION * max(extent, max(width, height) / MAX_ASPECT_RATIO))
            for extent in (width, height)
        )
        corners = left - margin_x, top - margin_y, left + width + margin_x, top + height + margin_y
        return cls(*map(round, corners))

    @property
    def size(self) -> tuple[int, int]:
        """Its width and height."""
        return self.right - self.left, self.bottom - self.top

    def clip_to_image(self, image_shape: Sequence[int]) -> Box:
        """Returns the left, top, width and height of its part within an image of `image_shape`."""
        left, top = max(0, self.left), max(0, self.top)
        right, bottom = min(self.right, image_shape[1]), min(self.bottom, image_shape[0])
        return left, top, right - left, bottom - top

    def crop_array(self, array: np.ndarray, origin: Sequence[int] = (0, 0)) -> np.ndarray:
        """Resamples a uint8 `array`, whose corner is at `origin` (x, y), with zeros around it.

        Returns:
            uint8 of shape (CROP_SIZE, CROP_SIZE), with the channel axis of `array` if it has one.
        """
        left, top = self.left - origin[0], self.top - origin[1]
        width, height = self.size
        region = array[max(0, top) : max(0, top + height), max(0, left) : max(0, left + width)]
        step = max(1, min(width, height) // _MIN_SUBSAMPLED_SIZE)
        canvas = Image.new("RGB" if array.ndim == 3 else "L", (width // step, height // step))
        if region.size:
            corner = max(0, -left) // step, max(0, -top) // step
            canvas.paste(Image.fromarray(region[::step, ::step]), corner)
        return np.asarray(canvas.resize((CROP_SIZE, CROP_SIZE), Image.Resampling.BILINEAR))

    def render_box(self, box: Sequence[float]) -> np.ndarray:
        """Returns the fraction of each crop pixel within `box` (left, top, width, height)."""
        starts = self._convert_to_crop(box[0], box[1])
        ends = self._convert_to_crop(box[0] + box[2], box[1] + box[3])
        edges = np.arange(CROP_SIZE + 1, dtype=np.float32)
        x, y = (np.diff(edges.clip(start, end)) for start, end in zip(starts, ends, strict=True))
        return y[:, None] * x

    def render_point(self, x: float, y: float) -> np.ndarray:
        """Returns a Gaussian around the image pixel (x, y), of shape (CROP_SIZE, CROP_SIZE)."""
        centers = np.arange(CROP_SIZE, dtype=np.float32) + 0.5
        columns, rows = (
            np.exp(-(((centers - position) / _POINT_STD) ** 2).clip(max=50) / 2)
            for position in self._convert_to_crop(x + 0.5, y + 0.5)
        )
        return rows[:, None] * columns

    def restore_logits(self, logits: np.ndarray, box: Box) -> np.ndarray:
        """Resamples the crop's `logits` to the image pixels of `box`, which lies in the window."""
        left, top, width, height = box
        corners = self._convert_to_crop(left, top) + self._convert_to_crop(
            left + width, top + height
        )
        image = Image.fromarray(logits).resize((width, height), Image.Resampling.BILINEAR, corners)
        return np.asarray(image)

    def _convert_to_crop(self, x: float, y: float) -> tuple[float, float]:
        width, height = self.size
        return float(x - self.left) * CROP_SIZE / width, float(y - self.top) * CROP_SIZE / height


def build_input_array(
    pixels: np.ndarray,
    window: CropWindow,
    coarse_mask: np.ndarray,
    box: Sequence[float] | None = None,
    point: Sequence[float] | None = None,
) -> np.ndarray:
    """Stacks the fields of `RefinerInputs` for one object.

    Args:
        pixels: The image, of shape (height, width, 3).
        window: The region around the object.
        coarse_mask: The result of `window.crop_array`, with 255 inside the object.
        box: A box prompt, as left, top, width and height.
        point: A point prompt, as x and y.

    Returns:
        Floats of shape (7, CROP_SIZE, CROP_SIZE).
    """
    array = np.zeros((7, CROP_SIZE, CROP_SIZE), np.float32)
    array[:3] = window.crop_array(pixels).transpose(2, 0, 1) / np.float32(255)
    array[3] = window.render_box((0, 0, pixels.shape[1], len(pixels)))
    array[4] = coarse_mask / np.float32(255)
    if box is not None:
        array[5] = window.render_box(box)
    if point is not None:
        array[6] = window.render_point(*point)
    return array


def split_inputs(arrays: torch.Tensor) -> RefinerInputs:
    """Names the channels of stacked results of `build_input_array`: (batch, 7, size, size)."""
    return RefinerInputs(*arrays.split([3, 1, 1, 1, 1], 1))
