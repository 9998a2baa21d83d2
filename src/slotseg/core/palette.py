"""Label maps as PNG images, and the color of each label in masks and reports."""

import colorsys
import io

import numpy as np
from PIL import Image, PngImagePlugin

from slotseg.core.errors import SlotsegError
from slotseg.core.types import Labels

_BASE_COLORS = (
    "000000 4f8fe8 f2792b 3fbf6b e8467c f5d32f 9b5de5 2ed3d0 b5e048 f7a1d4 a8672f d92f2f".split()
)
# The golden angle as a fraction of a turn, which spreads consecutive hues evenly.
_HUE_STEP = 0.381966
_GRAYSCALE_LABEL_LIMIT = 2**16
_RGB_LABEL_LIMIT = 2**24


def _compute_color(label: int) -> list[int]:
    if label < len(_BASE_COLORS):
        return list(bytes.fromhex(_BASE_COLORS[label]))
    hue = label * _HUE_STEP % 1
    saturation = 0.5 + label % 3 / 5
    value = 0.95 - label % 2 / 4
    return [round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, value)]


PALETTE = np.array([_compute_color(label) for label in range(256)], np.uint8)


def get_label_colors(labels: Labels | int) -> np.ndarray:
    """Returns uint8 RGB of shape (*labels.shape, 3). 0 is black, and colors repeat after 255."""
    return PALETTE[np.where(labels, (np.asarray(labels, np.int32) - 1) % 255 + 1, 0)]


def build_label_image(labels: Labels) -> Image.Image:
    """Returns a palette, 16-bit grayscale or RGB image, whichever is the first to hold `labels`.

    Args:
        labels: Segment ids of shape (height, width).

    Raises:
        SlotsegError: If an id needs more than 24 bits.
    """
    max_label = labels.max()
    if max_label >= _RGB_LABEL_LIMIT:
        raise SlotsegError(
            f"Segment id {max_label:,} exceeds the 24 bits of a PNG label map. Split the input."
        )
    if max_label >= _GRAYSCALE_LABEL_LIMIT:
        # As in COCO's panoptic masks, an id is R + 256 G + 65536 B.
        buffer = np.ascontiguousarray(labels, "<u4").data
        return Image.frombytes("RGB", labels.shape[::-1], buffer, "raw", "RGBX")
    if max_label >= len(PALETTE):
        return Image.fromarray(labels.astype(np.uint16, copy=False))
    image = Image.fromarray(labels.astype(np.uint8, copy=False))
    image.putpalette(PALETTE.tobytes())
    return image


def encode_labels(labels: Labels) -> bytes:
    """Returns the PNG file of `build_label_image(labels)`."""
    buffer = io.BytesIO()
    build_label_image(labels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def decode_labels(png: bytes) -> Labels:
    """Returns the label map, of shape (height, width), that `encode_labels` stored in `png`."""
    # Image.open would reject a very large label map as a decompression bomb.
    image = PngImagePlugin.PngImageFile(io.BytesIO(png))
    if image.mode != "RGB":
        return np.array(image)
    padded = np.frombuffer(image.tobytes("raw", "RGBX"), "<u4")
    return padded.reshape(image.height, image.width) % _RGB_LABEL_LIMIT
