"""Reads still images as upright 8-bit RGB or as label maps, and resizes them."""

from collections.abc import Generator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from tifffile import PHOTOMETRIC

from slotseg.core.types import Labels, Pixels
from slotseg.io.decoding import guard_decoding
from slotseg.io.pillow_decoder import (
    EncodedImage,
    list_animation_pages,
    load_raw_image,
    load_upright,
    open_image,
    read_high_bit_depth,
    read_orientation,
)
from slotseg.io.raw_image import UPRIGHT, RawImage, apply_orientation, flatten_alpha, wrap_array
from slotseg.io.reader import FrameReader, LazyFrame
from slotseg.io.tiff import TIFF_SUFFIXES, decode_tiff, is_tiff, open_tiff

IMAGE_SUFFIXES = TIFF_SUFFIXES | {
    f".{name}"
    for name in "apng avif bmp gif heic heif jfif jp2 jpe jpeg jpg pgm png ppm webp".split()
}


def read_image(path: Path) -> Pixels:
    """Reads an image file, or the first frame of a file that has several.

    Returns:
        Upright uint8 RGB of shape (height, width, 3).

    Raises:
        UnreadableError: If the file is missing, corrupt or past a limit.
    """
    return create_image_reader(path, str(path)).read_pixels()


def decode_image(content: bytes, name: str) -> Pixels:
    """Does what `read_image` does, for the `content` of a file that errors call `name`."""
    return create_image_reader(bytes(content), name).read_pixels()


def create_image_reader(source: EncodedImage, name: str) -> FrameReader:
    """Returns a reader whose frame 0 is the first image in `source`. Errors call it `name`."""
    return FrameReader(name, partial(_decode_still, source))


def convert_array_to_rgb(array: np.ndarray) -> Pixels:
    """Converts gray, RGB or RGBA values of any numeric type, with the channels last.

    Returns:
        A new uint8 array of shape (height, width, 3).

    Raises:
        SlotsegError: If the array has another shape or type.
    """
    return wrap_array(array).render_rgb()


def read_label_map(path: Path, frame_index: int = 0) -> Labels:
    """Reads the ids in a palette, gray or color mask. Each color is one id, and black is 0.

    Args:
        path: The mask file.
        frame_index: Which plane of a stack or animation to read, as `read_frames` counts them.

    Returns:
        Upright int32 ids of shape (height, width).

    Raises:
        UnreadableError: If the file is corrupt, lacks that frame, or holds non-integer values.
    """
    with guard_decoding(path):
        if not is_tiff(path):
            with open_image(path) as image:
                pages = list_animation_pages(image)
                _check_frame_index(frame_index, len(pages))
                if len(pages) > 1:
                    image.seek(pages[frame_index])
                return _read_pillow_ids(image)
        with open_tiff(path) as planes:
            _check_frame_index(frame_index, len(planes))
            plane = planes[frame_index]
            series = plane.stack.series
            is_8_bit_color = series.dtype == np.uint8 and series.keyframe.samplesperpixel > 1
            # A palette's indices are the ids, and ImageJ stores them in stacks of one page.
            holds_ids = not plane.needs_pillow or series.keyframe.photometric == PHOTOMETRIC.PALETTE
            if holds_ids and not is_8_bit_color:
                return _convert_to_ids(plane.read_values(), plane.stack.orientation)
            page_index = plane.first_page.index
        with open_image(path, page_index) as image:
            return _read_pillow_ids(image)


def resize_image(pixels: Pixels, height: int, width: int) -> Pixels:
    """Resizes uint8 pixels of shape (height, width[, 3]) with an antialiased bicubic filter."""
    image = Image.fromarray(pixels)
    return np.array(image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3))


def compute_bounded_size(pixels: np.ndarray, max_pixel_count: int) -> tuple[int, int]:
    """Returns the (height, width) at which `pixels` has at most about `max_pixel_count` pixels."""
    height, width = pixels.shape[:2]
    scale = min(1.0, (max_pixel_count / (height * width)) ** 0.5)
    return max(1, round(height * scale)), max(1, round(width * scale))


def crop_center_square(array: np.ndarray, fraction: float = 1.0) -> np.ndarray:
    """Returns a view of the central square whose size is `fraction` of the shorter side.

    Args:
        array: Shape (height, width, ...).
        fraction: From 0 to 1.
    """
    height, width = array.shape[:2]
    size = max(1, round(fraction * min(height, width)))
    top = (height - size) // 2
    left = (width - size) // 2
    return array[top : top + size, left : left + size]


def _decode_still(source: EncodedImage) -> Generator[LazyFrame]:
    if is_tiff(source):
        yield from decode_tiff(source)
    else:
        yield LazyFrame(partial(_load_first_page, source))


def _load_first_page(source: EncodedImage) -> RawImage:
    with open_image(source) as image:
        return load_raw_image(image)


def _check_frame_index(frame_index: int, frame_count: int) -> None:
    if not 0 <= frame_index < frame_count:
        raise OSError(f"it has no frame {frame_index}")


def _read_pillow_ids(image: Image.Image) -> Labels:
    values = read_high_bit_depth(image)
    if values is not None:
        return _convert_to_ids(values, read_orientation(image))
    upright = load_upright(image)
    if len(upright.getbands()) > 1:
        upright = flatten_alpha(upright, "black")
    return _convert_to_ids(np.asarray(upright))


def _convert_to_ids(values: np.ndarray, orientation: int = UPRIGHT) -> Labels:
    values = np.atleast_3d(values)
    values = _pack_colors(values[..., :3]) if values.shape[2] >= 3 else values[..., 0]
    ids = values.astype(np.int32)
    if not np.can_cast(values.dtype, np.int32) and not np.array_equal(ids, values):
        raise OSError("its values are not integers of up to 31 bits, as ids must be")
    return np.ascontiguousarray(apply_orientation(ids, orientation))


def _pack_colors(colors: np.ndarray) -> np.ndarray:
    """Returns one integer for each RGB color, with 0 for black."""
    if colors.max() < 256:
        red, green, blue = np.moveaxis(colors.astype(np.int32), 2, 0)
        return red << 16 | green << 8 | blue
    # Three 16-bit channels do not fit in an id, so the colors are enumerated.
    red, green, blue = np.moveaxis(colors.astype(np.int64), 2, 0)
    packed = red << 32 | green << 16 | blue
    return np.searchsorted(np.union1d(packed, [0]), packed)
