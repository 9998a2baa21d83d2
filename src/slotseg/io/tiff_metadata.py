"""What a TIFF declares about its series: axes, sizes, timestamps and physical pixel size."""

import math
from fractions import Fraction
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import EXTRASAMPLE, PLANARCONFIG, TiffFile

from slotseg.core.measurements import METER, MICROMETER, PixelSize
from slotseg.io.decoding import MAX_FRAMES, check_frame_count
from slotseg.io.raw_image import has_channel_axis

NO_DATA_TAG = 42113
MAX_CHANNELS = 4096

_MAX_DECLARED_PAGES = 8 * MAX_FRAMES
_SECONDS_PER_UNIT = {
    "nanosecond": Fraction(1, 10**9),
    "microsecond": Fraction(1, 10**6),
    "millisecond": Fraction(1, 1000),
    "second": Fraction(1),
    "minute": Fraction(60),
    "hour": Fraction(3600),
    "day": Fraction(86_400),
}
_UNCALIBRATED_UNITS = frozenset({"", "pixel", "pixels", "px", "none", "inch", "inches"})
_UNIT_SYMBOLS = {"micrometer": MICROMETER, "meter": METER, "metre": METER}
_PROJECTED_MODEL = 1
# EPSG's codes of Web Mercator, whose meters are not meters on the ground.
_WEB_MERCATOR_CODES = (3857, 3785)
# EPSG's codes of the UTM zones on WGS 84, ETRS89 and NAD83. They imply meters.
_UTM_CODES = frozenset(
    [*range(32601, 32661), *range(32701, 32761), *range(25828, 25839), *range(26901, 26924)]
)


def check_declared_sizes(file: TiffFile) -> None:
    """Checks the counts in the OME-XML, since tifffile allocates a list entry for each page.

    Raises:
        OSError: If the file declares more frames, channels or pages than the limits allow.
    """
    try:
        root = ElementTree.fromstring(file.ome_metadata or "<None/>")
    except ElementTree.ParseError:
        # tifffile then ignores the metadata.
        return
    frame_count = 0
    page_count = 0
    for pixels in root.iterfind(".//{*}Pixels"):
        image_frame_count = _read_count(pixels, "SizeT") * _read_count(pixels, "SizeZ")
        check_channel_count(_read_count(pixels, "SizeC"))
        frame_count += image_frame_count
        page_count += image_frame_count * _read_count(pixels, "SizeC")
        for block in pixels.iterfind("{*}TiffData"):
            page_count += max(_read_count(block, "PlaneCount"), _read_count(block, "NumPlanes"))
    check_frame_count(frame_count)
    if page_count > _MAX_DECLARED_PAGES:
        raise OSError(f"its OME-XML exceeds the limit of {_MAX_DECLARED_PAGES:,} pages; split it")


def check_channel_count(channel_count: int) -> None:
    """Raises OSError if `channel_count` exceeds `MAX_CHANNELS`."""
    if channel_count > MAX_CHANNELS:
        raise OSError(f"it has {channel_count:,} channels, and the limit is {MAX_CHANNELS:,}")


def infer_axes(series: Any) -> str:
    """Returns the axes of a tifffile series, with an undeclared channel axis marked as C.

    tifffile stores an array of shape (height, width, 2) as `height` pages of two columns.
    """
    is_undeclared = series.kind == "shaped" and series.axes.endswith("QYX")
    if is_undeclared and has_channel_axis(series.shape[-3:]):
        return series.axes[:-3] + "YXC"
    return series.axes


def has_spurious_alpha(series: Any) -> bool:
    """Returns whether the alpha tag of a series is probably just tifffile's default.

    tifffile tags any array with four leading or trailing planes as RGBA. Only interleaved 8-bit
    samples are taken at their word.
    """
    page = series.keyframe
    if series.kind != "shaped" or tuple(page.extrasamples) != (EXTRASAMPLE.UNASSALPHA,):
        return False
    is_interleaved_uint8 = page.planarconfig == PLANARCONFIG.CONTIG and series.dtype == np.uint8
    return page.samplesperpixel == 4 and not is_interleaved_uint8


def read_timestamps(series: Any) -> list[Fraction] | None:
    """Returns the seconds since the first step of a series' T axis, if the file states them."""
    if "T" not in series.axes:
        return None
    # ImageJ's `fps` is a playback speed, which tifffile substitutes for a missing interval.
    if series.kind == "imagej" and not series.parent.imagej_metadata.get("finterval"):
        return None
    unit = _SECONDS_PER_UNIT.get(series.coord_units.get("T"))
    times = series.coords.get("T")
    if unit is None or times is None or not np.isfinite(times).all():
        return None
    if len(times) != series.sizes["T"] or not (np.diff(times) > 0).all():
        return None
    return [Fraction(time).limit_denominator(10**9) * unit for time in (times - times[0]).tolist()]


def read_pixel_size(series: Any) -> PixelSize | None:
    """Returns the calibration of a microscopy or GeoTIFF series, in its stored orientation.

    A plain TIFF's resolution tags state a print size, and are ignored.
    """
    if series.parent.is_geotiff and series.kind not in ("ome", "imagej"):
        return _read_ground_pixel_size(series)
    units = series.coord_units
    unit = units.get("X")
    if unit is None or unit.lower() in _UNCALIBRATED_UNITS or units.get("Y") != unit:
        return None
    if series.kind in ("generic", "uniform", "shaped"):
        return None
    scales = series.coord_scales
    return _build_pixel_size(scales.get("X", 0), scales.get("Y", 0), unit)


def parse_no_data(tag: Any) -> float | None:
    """Returns the value in the text of GDAL's no-data tag, or None if there is none."""
    try:
        return float(tag.replace(",", "."))
    except (AttributeError, ValueError):
        return None


def _read_ground_pixel_size(series: Any) -> PixelSize | None:
    """Returns None for a geographic system, in whose degrees a pixel has no fixed size."""
    first_page = series.parent.pages.first
    base_level = series.parent.series(kind="geotiff")[0]
    geo_keys = first_page.geotiff_tags
    geotransform = base_level.attrs.get("geotransform")
    if geo_keys.get("GTModelTypeGeoKey") != _PROJECTED_MODEL or geotransform is None:
        return None
    epsg_code = geo_keys.get("ProjectedCSTypeGeoKey")
    if "ProjLinearUnitsGeoKey" in geo_keys:
        unit = base_level.coord_units.get("X")
    else:
        unit = METER if epsg_code in _UTM_CODES else None
    if unit is None or epsg_code in _WEB_MERCATOR_CODES:
        return None
    _, x_per_column, x_per_row, _, y_per_column, y_per_row = geotransform
    # A pyramid level covers the same ground with fewer pixels.
    x_downscale = first_page.imagewidth / series.keyframe.imagewidth
    y_downscale = first_page.imagelength / series.keyframe.imagelength
    width = math.hypot(x_per_column, y_per_column) * x_downscale
    height = math.hypot(x_per_row, y_per_row) * y_downscale
    return _build_pixel_size(width, height, unit)


def _build_pixel_size(width: float, height: float, unit: str) -> PixelSize | None:
    width, height = abs(float(width)), abs(float(height))
    if not (0 < width < math.inf and 0 < height < math.inf):
        return None
    return PixelSize(width, height, _UNIT_SYMBOLS.get(unit, unit))


def _read_count(element: ElementTree.Element, attribute: str) -> int:
    try:
        return abs(int(element.get(attribute, 1)))
    except ValueError:
        return 1
