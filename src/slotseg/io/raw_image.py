"""An image's values as its file stores them, and their conversion to 8-bit RGB."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from slotseg.core.errors import SlotsegError
from slotseg.core.measurements import Intensity, PixelSize
from slotseg.core.progress import format_count
from slotseg.core.segmentation import Box, crop_to_box
from slotseg.core.types import Pixels
from slotseg.io.bit_depth import (
    Extent,
    IntensityRange,
    compute_intensity_range,
    mask_no_data,
    measure_extent,
    scale_alpha_to_uint8,
    scale_to_uint8,
)

UPRIGHT = 1
"""The EXIF orientation of an image that needs no rotation."""
# An unnamed last axis holds channels if it is this short, and a quarter of the two before it.
_MAX_INFERRED_CHANNELS = 63
_MIN_SIZE_TO_CHANNEL_RATIO = 4
# For each EXIF orientation: whether the axes are swapped, and then the row and column steps.
_ORIENTATIONS = {
    UPRIGHT: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@dataclass(frozen=True, eq=False)
class RawImage:
    """The original values of one image, with what is needed to display and to measure them."""

    values: np.ndarray
    """Shape (height, width, channels), in the stored type and orientation, without alpha."""
    alpha: np.ndarray | None = None
    """Shape (height, width)."""
    orientation: int = UPRIGHT
    """The EXIF orientation, from 1 to 8."""
    no_data: float | None = None
    """The value that marks missing pixels."""
    pixel_size: PixelSize | None = None
    """The physical size of a pixel of the upright image."""
    has_independent_channels: bool = False
    """Whether each channel was exposed separately, and so gets its own intensity range."""
    is_inverted: bool = False
    """Whether zero is white."""
    is_premultiplied: bool = False
    """Whether `values` are multiplied by `alpha`."""
    visible_channel_count: int | None = None
    """If set, later channels, such as near infrared beside RGB, are measured but not shown."""

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        """Wraps gray or RGB values, of which a second or fourth channel is alpha.

        Args:
            array: Shape (height, width) or (height, width, channels), with 1 to 4 channels.
        """
        array = np.atleast_3d(array)
        if array.shape[2] in (2, 4):
            return cls(array[..., :-1], alpha=array[..., -1])
        return cls(array)

    @property
    def upright_values(self) -> np.ndarray:
        """A view of `values` with the orientation applied."""
        return apply_orientation(self.values, self.orientation)

    @property
    def layout(self) -> Hashable:
        """Equal for images that can share their intensity ranges."""
        return self.values.dtype, self._visible_values.shape[2], self.has_independent_channels

    @property
    def needs_scaling(self) -> bool:
        """Whether the values are of another type than uint8."""
        return self.values.dtype != np.uint8

    @property
    def is_plain_rgb(self) -> bool:
        """Whether `render_rgb` only copies the upright values."""
        is_rgb = not self.needs_scaling and self.values.shape[2] == 3
        return is_rgb and self.alpha is None and not self.is_inverted

    def select_channels(self, channels: Sequence[int]) -> Self:
        """Returns the image with only these channels, each with its own intensity range.

        Args:
            channels: Channel numbers, from 1.

        Raises:
            OSError: If the image has fewer channels, which makes it unreadable for this job.
        """
        channel_count = self.values.shape[2]
        if max(channels) > channel_count:
            raise OSError(
                f"it has {format_count(channel_count, 'channel')}, and channel {max(channels)} "
                "was requested"
            )
        return replace(
            self,
            values=self.values[..., [channel - 1 for channel in channels]],
            has_independent_channels=True,
            visible_channel_count=None,
        )

    def measure_extents(self) -> list[Extent | None]:
        """Returns one extent for each group of channels that shares an intensity range."""
        return [measure_extent(group, self.no_data) for group in self._split_channels()]

    def measure_intensity(self, box: Box, mask: np.ndarray) -> Intensity:
        """Returns the mean and the sum of each channel over an object, without no-data pixels.

        Args:
            box: The object's box in the upright image.
            mask: Booleans of shape (box height, box width).
        """
        means: list[float | None] = []
        totals: list[float] = []
        for channel in np.moveaxis(crop_to_box(self.upright_values, box), 2, 0):
            values = channel[mask]
            if self.no_data is not None or values.dtype.kind in "fc":
                values = mask_no_data(values, self.no_data)
                values = values[~np.isnan(values)]
            totals.append(float(values.sum(dtype=np.float64)))
            means.append(totals[-1] / values.size if values.size else None)
        return Intensity(tuple(means), tuple(totals))

    def render_rgb(self, ranges: Sequence[IntensityRange] | None = None) -> Pixels:
        """Converts the image to upright 8-bit RGB, composited over white.

        Args:
            ranges: One intensity range for each extent of `measure_extents`. By default they are
                computed from this image. 8-bit values are never scaled.

        Returns:
            A new uint8 array of shape (height, width, 3).
        """
        if self.is_plain_rgb:
            return self.upright_values.copy()
        channels = self._scale_channels(ranges) if self.needs_scaling else self._visible_values
        colors = _composite_channels(channels)
        if self.is_inverted:
            colors = 255 - colors
        if self.alpha is not None:
            colors = np.dstack([colors, scale_alpha_to_uint8(self.alpha)])
        image = Image.fromarray(apply_orientation(colors, self.orientation))
        if self.is_premultiplied:
            image = Image.merge(image.mode[:-1] + "a", image.split()).convert(image.mode)
        return np.array(flatten_alpha(image, "white"))

    @property
    def _visible_values(self) -> np.ndarray:
        return self.values[..., : self.visible_channel_count]

    def _split_channels(self) -> list[np.ndarray]:
        values = self._visible_values
        return np.dsplit(values, values.shape[2]) if self.has_independent_channels else [values]

    def _scale_channels(self, ranges: Sequence[IntensityRange] | None) -> np.ndarray:
        if ranges is None:
            ranges = [compute_intensity_range([extent]) for extent in self.measure_extents()]
        groups = [
            scale_to_uint8(group, intensity_range, self.no_data)
            for group, intensity_range in zip(self._split_channels(), ranges, strict=True)
        ]
        return np.dstack(groups) if len(groups) > 1 else groups[0]


def wrap_array(array: np.ndarray) -> RawImage:
    """Validates a user's array, and wraps it without copying.

    Args:
        array: Values of any numeric type with the channels last: gray, RGB, RGBA, or another
            number of channels that `has_channel_axis` accepts.

    Raises:
        SlotsegError: If the array has another shape or type.
    """
    is_gray_or_color = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if array.size == 0 or not (is_gray_or_color or has_channel_axis(array.shape)):
        raise SlotsegError(
            f"An image array has shape {array.shape}. Pass (height, width) or "
            "(height, width, 3), with the channels last."
        )
    if array.dtype.kind not in "biufc":
        raise SlotsegError(f"An image array has dtype {array.dtype}. Pass a numeric array.")
    if is_gray_or_color:
        return RawImage.from_array(array)
    return RawImage(array, has_independent_channels=True)


def has_channel_axis(shape: Sequence[int]) -> bool:
    """Returns whether a shape with unnamed axes is plausibly (height, width, channels)."""
    if len(shape) != 3:
        return False
    height, width, channel_count = shape
    max_channel_count = min(height, width) // _MIN_SIZE_TO_CHANNEL_RATIO
    return channel_count <= min(max_channel_count, _MAX_INFERRED_CHANNELS)


def parse_orientation(tag: Any) -> int:
    """Returns the EXIF orientation in a tag of any type, or `UPRIGHT` if the tag is invalid."""
    if isinstance(tag, bytes | tuple) and tag:
        tag = tag[0]
    try:
        orientation = int(tag)
    except (ArithmeticError, TypeError, ValueError):
        return UPRIGHT
    return orientation if orientation in _ORIENTATIONS else UPRIGHT


def is_transposed(orientation: int) -> bool:
    """Returns whether an EXIF orientation swaps width and height."""
    return _ORIENTATIONS[orientation][0]


def apply_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    """Returns the upright view of an array of shape (height, width, ...)."""
    swaps_axes, row_step, column_step = _ORIENTATIONS[orientation]
    if swaps_axes:
        array = array.swapaxes(0, 1)
    return array[::row_step, ::column_step]


def flatten_alpha(image: Image.Image, background_color: str) -> Image.Image:
    """Returns an 8-bit image in RGB mode, with any transparency composited over a color."""
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, background_color)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _composite_channels(channels: np.ndarray) -> np.ndarray:
    """Shows one channel as gray, and assigns several to red, green and blue in rotation."""
    channel_count = channels.shape[2]
    if channel_count == 1:
        return channels[..., 0]
    if channel_count == 3:
        return channels
    colors = np.zeros((*channels.shape[:2], 3), np.uint8)
    for primary in range(min(channel_count, 3)):
        colors[..., primary] = channels[..., primary::3].mean(2, np.float32).round()
    return colors
