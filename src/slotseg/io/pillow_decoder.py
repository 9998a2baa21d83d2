"""Decodes still images and animations with Pillow, keeping every bit of 16-bit files."""

import io
import math
import struct
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pillow_heif
import tifffile
from PIL import ExifTags, Image, UnidentifiedImageError

from slotseg.io.decoding import (
    MAX_PIXELS,
    TOO_LARGE,
    check_frame_count,
    check_pixel_count,
    raise_pillow_limit,
)
from slotseg.io.raw_image import UPRIGHT, RawImage, parse_orientation
from slotseg.io.reader import LazyFrame
from slotseg.io.tiff_metadata import NO_DATA_TAG, parse_no_data

EncodedImage = Path | bytes
"""A file, or its content."""

DEFAULT_FRAME_RATE = Fraction(10)
# The further images in a JPEG or HEIC file are previews, depth maps and the like.
_ANIMATED_FORMATS = ("AVIF", "GIF", "PNG", "WEBP")
_GRAY_MODES = ("1", "L", "LA")
_AVIF_PADDING = 128
_JPEG_2000_SIZE_MARKER = b"\xff\x4f\xff\x51"
_JPEG_2000_DEPTH_OFFSET = 42
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def to_file(source: EncodedImage) -> Path | io.BytesIO:
    """Returns `source` in a form that Pillow and tifffile open."""
    return source if isinstance(source, Path) else io.BytesIO(source)


@contextmanager
def open_image(source: EncodedImage, page_index: int = 0) -> Iterator[Image.Image]:
    """Opens one page lazily, with Pillow's pixel limit raised as far as that page needs.

    Raises:
        OSError: If the format is unknown, or the page exceeds `MAX_PIXELS`.
    """
    with open_image_header(source, page_index) as image, allow_image_size(image):
        yield image


def open_image_header(source: EncodedImage, page_index: int = 0) -> Image.Image:
    """Reads only the header of one page. Decoding a large one needs `allow_image_size`.

    Raises:
        OSError: If the format is unknown, or the page exceeds `MAX_PIXELS`.
    """
    try:
        return _open_page(source, page_index)
    except Image.DecompressionBombError:
        try:
            with raise_pillow_limit(MAX_PIXELS):
                return _open_page(source, page_index)
        except Image.DecompressionBombError:
            raise OSError(TOO_LARGE) from None


def allow_image_size(image: Image.Image) -> AbstractContextManager[None]:
    """Returns a context in which Pillow's pixel limit admits `image`."""
    if image.format == "AVIF":
        # Pillow's limit for AVIF is a quarter of the usual one, and counts the codec's padding.
        padded_area = (image.width + _AVIF_PADDING) * (image.height + _AVIF_PADDING)
        return raise_pillow_limit(4 * padded_area)
    return raise_pillow_limit(image.width * image.height)


def load_raw_image(image: Image.Image) -> RawImage:
    """Copies the current frame of `image`, at its full bit depth."""
    values = read_high_bit_depth(image)
    if values is None:
        upright = load_upright(image)
        mode = "L" if upright.mode in _GRAY_MODES else "RGB"
        if upright.has_transparency_data:
            mode += "A"
        converted = upright if upright.mode == mode else upright.convert(mode)
        return RawImage.from_array(np.asarray(converted))
    tags = getattr(image, "tag_v2", {})
    photometric = tags.get(ExifTags.Base.PhotometricInterpretation)
    return replace(
        RawImage.from_array(values),
        orientation=read_orientation(image),
        no_data=parse_no_data(tags.get(NO_DATA_TAG)),
        is_inverted=photometric == tifffile.PHOTOMETRIC.MINISWHITE,
    )


def load_upright(image: Image.Image) -> Image.Image:
    """Decodes `image`, and applies its EXIF orientation.

    Pillow's `exif_transpose` also rewrites the other tags, and fails on a mistyped one.
    """
    # Loading a TIFF applies its orientation and drops the tag, so the tag is read afterwards.
    image.load()
    orientation = read_orientation(image)
    return image if orientation == UPRIGHT else image.transpose(_TRANSPOSITIONS[orientation])


def read_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation of `image`, from 1 to 8."""
    try:
        return parse_orientation(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:
        # Viewers show an image with corrupt EXIF data as it is stored.
        return UPRIGHT


def read_high_bit_depth(image: Any) -> np.ndarray | None:
    """Decodes an image of more than 8 bits a channel.

    Pillow keeps only the top 8 of 16 bits of color, which would leave a 12-bit image black.

    Args:
        image: A Pillow image that has not been loaded yet.

    Returns:
        Values of shape (height, width) or (height, width, channels), or None for 8 bits.
    """
    tile = image.tile[0] if getattr(image, "tile", None) else None
    if tile and tile.codec_name == "ppm" and tile.args[1] > 255:
        image.fp.seek(tile.offset)
        shape = (image.height, image.width, len(image.getbands()))
        return np.frombuffer(image.fp.read(), ">u2", math.prod(shape)).reshape(shape)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    if not tile or image.mode not in ("LA", "RGB", "RGBA"):
        return None
    if is_16_bit_png(image) and not image.tell():
        image.fp.seek(0)
        return imagecodecs.png_decode(image.fp.read())
    if image.format == "JPEG2000":
        image.fp.seek(0)
        content = image.fp.read()
        depth_offset = content.index(_JPEG_2000_SIZE_MARKER) + _JPEG_2000_DEPTH_OFFSET
        bit_count = content[depth_offset] % 128 + 1
        return imagecodecs.jpeg2k_decode(content) if bit_count > 8 else None
    if image.format == "TIFF" and image.tag_v2[ExifTags.Base.BitsPerSample][0] > 8:
        with tifffile.TiffFile(image.fp, offset=0) as file:
            page = file.pages[image.tell()]
            return np.moveaxis(page.asarray(), page.axes.index("S"), 2)[..., : len(image.mode)]
    return None


def is_16_bit_png(image: Any) -> bool:
    """Returns whether a Pillow image that has not been loaded yet is a 16-bit PNG."""
    return image.format == "PNG" and bool(image.tile) and ";16" in image.tile[0].args


def is_animated_png(path: Path) -> bool:
    """Scans the chunks before the pixel data, which is far faster than opening the image."""
    try:
        with path.open("rb") as file:
            if file.read(8)[1:4] != b"PNG":
                return False
            while True:
                length, chunk_type = struct.unpack(">I4s", file.read(8))
                if chunk_type in (b"acTL", b"IDAT") or not chunk_type.isalpha():
                    return chunk_type == b"acTL"
                file.seek(length + 4, io.SEEK_CUR)
    except (OSError, struct.error):
        # Reading it as a still image reports the cause.
        return False


def list_animation_pages(image: Any) -> range:
    """Returns the page indices of a Pillow image's frames, without a PNG's fallback image.

    Raises:
        OSError: If there are more than `MAX_FRAMES`.
    """
    page_count = image.n_frames if image.format in _ANIMATED_FORMATS else 1
    has_fallback = page_count > 1 and image.info.get("default_image", False)
    pages = range(1 if has_fallback else 0, page_count)
    check_frame_count(len(pages))
    return pages


def decode_animation(image: Image.Image) -> Generator[LazyFrame]:
    """Yields the frames of an image from `open_image_header`. A still image has one."""

    def load_frame() -> RawImage:
        with allow_image_size(image):
            return load_raw_image(image)

    pages = list_animation_pages(image)
    if len(pages) == 1:
        yield LazyFrame(load_frame)
        return
    time = Fraction(0)
    has_timestamps = False
    for page_index in pages:
        with allow_image_size(image):
            image.seek(page_index)
            check_pixel_count(image.width * image.height)
            # WebP and AVIF report a frame's duration only once it is decoded.
            image.load()
        duration = Fraction(image.info.get("duration") or 0).limit_denominator(10_000) / 1000
        if page_index == pages[0]:
            has_timestamps = duration > 0
        yield LazyFrame(load_frame, time if has_timestamps else None)
        time += duration or 1 / DEFAULT_FRAME_RATE


def _open_page(source: EncodedImage, page_index: int) -> Image.Image:
    try:
        image = Image.open(to_file(source))
    except UnidentifiedImageError as error:
        # Registering this plugin would change what Pillow opens for the whole process.
        try:
            image = pillow_heif.HeifImageFile(to_file(source))
        except SyntaxError:
            raise error from None
    try:
        if page_index:
            image.seek(page_index)
        check_pixel_count(image.width * image.height)
    except BaseException:
        image.close()
        raise
    return image
