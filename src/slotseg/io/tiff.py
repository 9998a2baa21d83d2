"""Reads the images in a TIFF by the series and axes that the file declares."""

import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import groupby, product
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile

from slotseg.core.measurements import PixelSize
from slotseg.io.decoding import (
    MAX_PIXELS,
    check_frame_count,
    check_pixel_count,
    is_within_pixel_limit,
)
from slotseg.io.pillow_decoder import EncodedImage, load_raw_image, open_image, to_file
from slotseg.io.raw_image import RawImage, is_transposed, parse_orientation
from slotseg.io.reader import LazyFrame
from slotseg.io.tiff_metadata import (
    NO_DATA_TAG,
    check_channel_count,
    check_declared_sizes,
    has_spurious_alpha,
    infer_axes,
    parse_no_data,
    read_pixel_size,
    read_timestamps,
)

TIFF_SUFFIXES = frozenset(
    {".btf", ".lsm", ".ndpi", ".qptiff", ".scn", ".stk", ".svs", ".tf2", ".tf8", ".tif", ".tiff"}
)
_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_INTENSITY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_SENSOR_PHOTOMETRICS = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
_ALPHA_SAMPLES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_AUXILIARY_SERIES_NAMES = ("thumbnail", "label", "macro", "label image", "macro image")
_MAX_PLANE_VALUES = 8 * MAX_PIXELS
_TRUNCATED = "it is truncated, or its page list is corrupt"


class Stack:
    """One series of a TIFF, at one pyramid level."""

    def __init__(self, series: Any, is_downscaled: bool = False) -> None:
        """Wraps a tifffile series. `is_downscaled` marks a level that replaces a larger one."""
        self.series = series
        self.is_downscaled = is_downscaled
        self.axes = infer_axes(series)
        self.sizes = dict(zip(self.axes, series.shape, strict=True))
        # Channels that are each in color are separate images.
        self._plane_axes = "YXS" if self.sizes.get("S", 1) > 1 else "YXSC"
        element_counts = [math.prod(series.shape[axis:]) for axis in range(series.ndim + 1)]
        # The leading axes enumerate pages, and the others lie within a page.
        self.page_axis_count = element_counts.index(series.keyframe.size)

    @property
    def plane_count(self) -> int:
        """The number of images that the axes declare."""
        axis_sizes = zip(self.axes, self.series.shape, strict=True)
        return math.prod(size for axis, size in axis_sizes if axis not in self._plane_axes)

    @property
    def pixel_count(self) -> int:
        """The height times the width of a plane."""
        return self.sizes.get("Y", 1) * self.sizes.get("X", 1)

    @property
    def channel_count(self) -> int:
        """The number of values for each pixel of a plane."""
        return math.prod(self.sizes.get(axis, 1) for axis in self._plane_axes[2:])

    @property
    def needs_pillow(self) -> bool:
        """Whether its pages hold codes that tifffile leaves as they are: a palette, CMYK, bits."""
        page = self.series.keyframe
        if page.photometric in _SENSOR_PHOTOMETRICS:
            return False
        if _is_slide_jpeg(page):
            return False
        is_intensity = page.photometric in _INTENSITY_PHOTOMETRICS and page.bitspersample >= 8
        return not is_intensity or page.compression == COMPRESSION.OJPEG

    @cached_property
    def page_indices(self) -> np.ndarray:
        """The index of each page within the series, in the shape of the leading axes."""
        shape = self.series.shape[: self.page_axis_count]
        return np.arange(math.prod(shape)).reshape(shape)

    @cached_property
    def timestamps(self) -> list[Fraction] | None:
        """Seconds for each step of the T axis, if the file states them."""
        return read_timestamps(self.series)

    @cached_property
    def orientation(self) -> int:
        """The EXIF orientation."""
        return parse_orientation(self.series.keyframe.tags.valueof(ExifTags.Base.Orientation))

    @cached_property
    def pixel_size(self) -> PixelSize | None:
        """The physical size of a pixel of the upright image."""
        size = read_pixel_size(self.series)
        if size is not None and is_transposed(self.orientation):
            return size._replace(width=size.height, height=size.width)
        return size

    def check_limits(self) -> None:
        """Raises OSError if a plane is too large to decode, or the file lacks its data."""
        check_pixel_count(self.pixel_count)
        check_channel_count(self.channel_count)
        if self.pixel_count * self.channel_count > _MAX_PLANE_VALUES:
            raise OSError(f"its channels exceed the limit of {_MAX_PLANE_VALUES:,} values in all")
        if self.series.is_truncated and self.series.nbytes > self.series.parent.filehandle.size:
            raise OSError(_TRUNCATED)

    def list_planes(self) -> list["Plane"]:
        """Returns the planes that have data. Time varies fastest, so a clip is contiguous."""
        steps: list[Any] = [
            [slice(None)] if axis in self._plane_axes else range(size)
            for axis, size in zip(self.axes, self.series.shape, strict=True)
        ]
        indices = list(product(*steps))
        if "T" in self.axes:
            time_axis = self.axes.index("T")
            indices.sort(key=lambda index: index[:time_axis] + index[time_axis + 1 :])
        if not self.series.is_truncated:
            is_present = np.array([page is not None for page in self.series])
            if not is_present.all():
                has_data = is_present[self.page_indices]
                indices = [i for i in indices if has_data[i[: self.page_axis_count]].any()]
        return [Plane(self, index) for index in indices]

    def read_page(self, page_index: int) -> np.ndarray:
        """Decodes one page of the series. A missing page is all zeros.

        Raises:
            OSError: If the page's data lie past the end of the file.
        """
        series, keyframe = self.series, self.series.keyframe
        if series.is_truncated:
            # ImageJ lists only the first page of a large stack.
            file = series.parent
            offset = series.dataoffset + page_index * keyframe.nbytes
            dtype = file.byteorder + series.dtype.char
            return file.filehandle.read_array(dtype, keyframe.size, offset)
        page = series[page_index]
        if page is None:
            return np.zeros(keyframe.shape, series.dtype)
        if keyframe.is_contiguous:
            end_offset = page.dataoffsets[0] + keyframe.nbytes
        else:
            segments = zip(page.dataoffsets, page.databytecounts, strict=False)
            end_offset = max((offset + length for offset, length in segments), default=0)
        if end_offset > page.parent.filehandle.size:
            raise OSError(_TRUNCATED)
        return page.asarray()


class Plane(NamedTuple):
    """One image with all its channels, which may be spread over several pages."""

    stack: Stack
    position: tuple[Any, ...]
    """For each axis of the stack, an index, or a full slice if the axis lies within the plane."""

    @property
    def page_indices(self) -> np.ndarray:
        """The indices of its pages within the series."""
        return np.asarray(self.stack.page_indices[self.position[: self.stack.page_axis_count]])

    @property
    def first_page(self) -> Any:
        """The first of its tifffile pages that is present."""
        pages = (self.stack.series[int(index)] for index in self.page_indices.flat)
        return next(page for page in pages if page is not None)

    @property
    def needs_pillow(self) -> bool:
        """Whether it is a single page that only Pillow converts to colors."""
        return self.stack.needs_pillow and self.page_indices.size == 1

    @property
    def time(self) -> Fraction | None:
        """Seconds since the first time step, if the file states them."""
        timestamps = self.stack.timestamps
        return timestamps[self.position[self.stack.axes.index("T")]] if timestamps else None

    def read_values(self) -> np.ndarray:
        """Returns the stored values, of shape (height, width, channels)."""
        stack, page_indices = self.stack, self.page_indices
        pages = [stack.read_page(int(index)) for index in page_indices.flat]
        values = np.stack(pages) if len(pages) > 1 else pages[0]
        values = values.reshape(*page_indices.shape, *stack.series.shape[stack.page_axis_count :])
        values = values[(..., *self.position[stack.page_axis_count :])]
        axes = [
            axis
            for axis, index in zip(stack.axes, self.position, strict=True)
            if isinstance(index, slice)
        ]
        values = np.moveaxis(values, [axes.index("Y"), axes.index("X")], [0, 1])
        return values.reshape(*values.shape[:2], -1)

    def load_raw_image(self, source: EncodedImage) -> RawImage:
        """Decodes the plane. `source` is its file, which Pillow opens for some color models."""
        stack, page = self.stack, self.stack.series.keyframe
        if self.needs_pillow:
            with open_image(source, self.first_page.index) as pillow_image:
                return replace(load_raw_image(pillow_image), pixel_size=stack.pixel_size)
        image = RawImage(
            self.read_values(),
            orientation=stack.orientation,
            # tifffile's own `nodata` is zero for a file that declares none.
            no_data=parse_no_data(page.tags.valueof(NO_DATA_TAG)),
            pixel_size=stack.pixel_size,
            is_inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
        )
        if stack.sizes.get("S", 1) == 1:
            return replace(image, has_independent_channels=True)
        if has_spurious_alpha(stack.series):
            # A constant fourth plane shows nothing, whether it is a channel or true alpha.
            if np.ptp(image.values[..., -1]) == 0:
                return replace(image, visible_channel_count=3)
            return replace(image, has_independent_channels=True)
        return _split_extra_samples(image, page)


class TimeSeries(NamedTuple):
    """The frames of a file that follow one another in time."""

    frame_indices: range
    label: str
    """Tells it from the file's other time series, as in `s1-z3`. Empty if there are no others."""


def is_tiff(source: EncodedImage) -> bool:
    """Returns whether `source` starts with a TIFF or BigTIFF signature."""
    if isinstance(source, bytes):
        return source.startswith(_SIGNATURES)
    try:
        with source.open("rb", buffering=0) as file:
            return file.read(4) in _SIGNATURES
    except OSError:
        # Opening it as any other image reports the cause.
        return False


@contextmanager
def open_tiff(source: EncodedImage) -> Iterator[list[Plane]]:
    """Opens a TIFF, and yields one plane for each step in time, depth, position and series.

    Of a pyramid, the largest level within the pixel limit is read.

    Raises:
        OSError: If the file is truncated, holds no image, or exceeds a limit.
    """
    # The other files of an OME set are inputs of their own, and must not be read twice.
    with TiffFile(to_file(source), _multifile=False) as file:
        _check_page_list(file)
        check_declared_sizes(file)
        stacks = [stack for series in file.series for stack in _select_levels(series)]
        stacks = [stack for stack in stacks if not _is_auxiliary(stack)] or stacks[:1]
        check_frame_count(sum(stack.plane_count for stack in stacks))
        planes = []
        for stack in stacks:
            stack.check_limits()
            planes += stack.list_planes()
        if not planes:
            raise OSError("it holds no image")
        if len(stacks) > 1 and stacks[0].series.kind == "generic":
            # tifffile groups pages by their size, which loses their order.
            planes.sort(key=lambda plane: plane.first_page.treeindex)
        yield planes


def decode_tiff(source: EncodedImage) -> Generator[LazyFrame]:
    """Yields the planes of a TIFF. Consecutive planes of a series share their intensity ranges."""
    with open_tiff(source) as planes:
        start = 0
        for _, group in groupby(planes, lambda plane: plane.stack):
            stack_planes = list(group)
            get_stack = partial(range, start, start + len(stack_planes))
            for plane in stack_planes:
                yield LazyFrame(partial(plane.load_raw_image, source), plane.time, get_stack)
            start += len(stack_planes)


def find_time_series(planes: list[Plane]) -> list[TimeSeries]:
    """Returns the runs of `planes` that differ only in their index along a declared T axis."""
    stacks = dict.fromkeys(plane.stack for plane in planes)
    stack_indices = {stack: index for index, stack in enumerate(stacks)}

    def format_label(plane: Plane) -> str | None:
        stack = plane.stack
        if stack.sizes.get("T", 1) == 1:
            return None
        parts = [f"s{stack_indices[stack]}"] if len(stacks) > 1 else []
        for axis, index, size in zip(stack.axes, plane.position, stack.series.shape, strict=True):
            if axis != "T" and size > 1 and not isinstance(index, slice):
                parts.append(f"{axis.lower()}{index}")
        return "-".join(parts)

    time_series = []
    start = 0
    for label, group in groupby(planes, format_label):
        stop = start + sum(1 for _ in group)
        if label is not None:
            time_series.append(TimeSeries(range(start, stop), label))
        start = stop
    return time_series


def read_storage_order(source: EncodedImage) -> list[int]:
    """Returns the frame indices of a TIFF in the order of its stored axes."""
    with open_tiff(source) as planes:
        first_indices: dict[Stack, int] = {}
        for index, plane in enumerate(planes):
            first_indices.setdefault(plane.stack, index)
        keys = [(first_indices[plane.stack], plane.position) for plane in planes]
        return sorted(range(len(planes)), key=keys.__getitem__)


def _check_page_list(file: TiffFile) -> None:
    """Raises OSError for a broken page list, which tifffile would only log."""
    if not file.pages or (link_offset := file.pages.next_page_offset) is None:
        raise OSError(_TRUNCATED)
    file.filehandle.seek(link_offset)
    last_link = file.filehandle.read(file.tiff.offsetsize)
    if last_link != bytes(file.tiff.offsetsize) and not file.is_scanimage:
        raise OSError(_TRUNCATED)


def _select_levels(series: Any) -> list[Stack]:
    """Returns the largest level of a pyramid that is within the pixel limit."""
    levels = [Stack(level, is_downscaled=index > 0) for index, level in enumerate(series.levels)]
    last_page = levels[-1].series.keyframe
    is_plain = series.kind == "generic" and not (last_page.is_tiled or last_page.is_subifd)
    if is_plain and len(levels) == 2 and is_within_pixel_limit(levels[0].pixel_count):
        # One plain page of half the size is no evidence of a pyramid.
        return [Stack(level) for level in series.levels]
    for level in levels:
        # Pillow opens a file at its first page, which would exceed the limit.
        is_decodable = not (level.is_downscaled and level.needs_pillow)
        if is_decodable and is_within_pixel_limit(level.pixel_count):
            return [level]
    return levels[:1]


def _is_auxiliary(stack: Stack) -> bool:
    page = stack.series.keyframe
    is_thumbnail = page.is_reduced and not stack.is_downscaled
    return is_thumbnail or page.is_mask or stack.series.name.lower() in _AUXILIARY_SERIES_NAMES


def _is_slide_jpeg(page: Any) -> bool:
    """Returns whether a page is tiled JPEG in YCbCr, which tifffile decodes to RGB."""
    is_jpeg = page.compression == COMPRESSION.JPEG and page.photometric == PHOTOMETRIC.YCBCR
    return is_jpeg and page.is_tiled and page.planarconfig == 1


def _split_extra_samples(image: RawImage, page: Any) -> RawImage:
    """Separates alpha from the colors. An RGB page's other extra samples are only measured."""
    values = image.values
    first_extra_index = values.shape[2] - len(page.extrasamples)
    alpha_indices = [
        index
        for index, sample_type in enumerate(page.extrasamples, first_extra_index)
        if sample_type in _ALPHA_SAMPLES
    ]
    if alpha_indices:
        image = replace(
            image,
            values=np.delete(values, alpha_indices, 2),
            alpha=values[..., alpha_indices[0]],
            is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
        )
    if page.photometric == PHOTOMETRIC.RGB:
        image = replace(image, visible_channel_count=3)
    return image
