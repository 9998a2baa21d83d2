"""The one rule by which values of more than 8 bits are mapped to uint8."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

MAX_CALIBRATION_FRAMES = 32
_MAX_SAMPLED_VALUES = 2_000_000
# Allows for a few adjacent defective pixels, and is well below the area of sparse objects.
_DEFECT_CLUSTER_FRACTION = 1e-4
# An image that would span less of the gray scale is stretched over all of it.
_MIN_CONTRAST = 1 / 8
# The limits of float32 mark no-data, as NaN and infinity do.
_FLOAT32_LIMIT = np.float32(3.4e38)


class IntensityRange(NamedTuple):
    """The values that are mapped to 0 (`black`) and to 255 (`white`)."""

    black: float
    white: float


class Extent(NamedTuple):
    """The minimum and maximum of one image, without no-data, hot pixels and dead pixels."""

    low: float
    high: float
    is_float: bool
    is_blank: bool


def select_calibration_frames(frame_count: int) -> list[int]:
    """Returns the evenly spaced indices of the frames that set a clip's intensity range."""
    sample_count = min(frame_count, MAX_CALIBRATION_FRAMES)
    return np.linspace(0, frame_count - 1, sample_count).round().astype(int).tolist()


def measure_extent(values: np.ndarray, no_data: float | None = None) -> Extent | None:
    """Measures the range of an image's values, ignoring isolated outliers.

    Args:
        values: Numbers of shape (height, width) or (height, width, channels).
        no_data: The value that marks missing pixels, if any.

    Returns:
        The extent, or None if every pixel is no-data.
    """
    stride = math.ceil(values.size / _MAX_SAMPLED_VALUES)
    upper_rows = mask_no_data(values[0::stride], no_data)
    lower_rows = mask_no_data(values[1::stride], no_data)
    samples = np.concatenate([upper_rows, lower_rows]) if stride > 1 else upper_rows
    samples = samples[~np.isnan(samples)]
    if not samples.size:
        return None
    # A defective pixel, row or column never fills a 2 x 2 window, whereas an object does.
    upper_rows = upper_rows[: len(lower_rows)]
    low = -_find_robust_maximum(-_reduce_windows(np.maximum, upper_rows, lower_rows))
    high = _find_robust_maximum(_reduce_windows(np.minimum, upper_rows, lower_rows))
    span = high - low
    has_contrast = span > 0
    if has_contrast:
        # Highlights and thin lines lie near the other values, and are kept.
        samples = samples[(samples >= low - span) & (samples <= high + span)]
    return Extent(
        low=float(samples.min()),
        high=float(samples.max()),
        is_float=values.dtype.kind == "f",
        is_blank=not has_contrast,
    )


def compute_intensity_range(extents: Iterable[Extent | None]) -> IntensityRange:
    """Computes one intensity range for all the images that `extents` describe.

    Args:
        extents: The result of `measure_extent` for each image.

    Returns:
        The range from zero to the maximum of the bits in use, or the values' own range if that
        would span under an eighth of it.
    """
    valid = [extent for extent in extents if extent is not None]
    valid = [extent for extent in valid if not extent.is_blank] or valid
    if not valid:
        return IntensityRange(0, 1)
    low = min(extent.low for extent in valid)
    high = max(extent.high for extent in valid)
    black = min(low, 0)
    full_scale = _infer_full_scale(high - black, valid[0].is_float)
    if 0 < high - low < _MIN_CONTRAST * full_scale:
        return IntensityRange(low, high)
    return IntensityRange(black, black + full_scale)


def scale_to_uint8(
    values: np.ndarray, intensity_range: IntensityRange, no_data: float | None = None
) -> np.ndarray:
    """Maps `intensity_range` linearly onto 0 to 255.

    Args:
        values: Numbers of shape (height, width, ...).
        intensity_range: Values outside it are clipped.
        no_data: The value that marks missing pixels. They become 0.

    Returns:
        A uint8 array of the same shape.
    """
    black, white = intensity_range
    scaled = np.empty(values.shape, np.uint8)
    # Floats for the whole of a large image would take gigabytes, so rows are converted in bands.
    band_height = max(1, _MAX_SAMPLED_VALUES // values[0].size)
    for top in range(0, len(values), band_height):
        rows = slice(top, top + band_height)
        band = np.fmax(mask_no_data(values[rows], no_data), black).clip(max=white)
        scaled[rows] = np.rint((band - black) / (white - black) * 255)
    return scaled


def scale_alpha_to_uint8(alpha: np.ndarray) -> np.ndarray:
    """Converts an alpha plane of shape (height, width) to uint8, without stretching it."""
    if alpha.dtype == np.uint8:
        return alpha
    peak = float(np.nan_to_num(mask_no_data(alpha)).max())
    full_scale = _infer_full_scale(peak, alpha.dtype.kind == "f")
    return scale_to_uint8(alpha, IntensityRange(0, full_scale))


def mask_no_data(values: np.ndarray, no_data: float | None = None) -> np.ndarray:
    """Returns a floating-point copy of `values` with NaN wherever data are missing.

    Args:
        values: Numbers of any shape. Complex ones are replaced by their magnitude.
        no_data: A value that marks missing data, besides NaN and the limits of float32.
    """
    if values.dtype.kind == "c":
        values = np.abs(values)
    floats = values.astype(np.result_type(values.dtype, np.float32))
    if values.dtype.kind == "f":
        floats[np.abs(floats) >= _FLOAT32_LIMIT] = np.nan
    if no_data is not None and abs(no_data) < float(_FLOAT32_LIMIT):
        floats[floats == no_data] = np.nan
    return floats


def _reduce_windows(
    reduction: np.ufunc, upper_rows: np.ndarray, lower_rows: np.ndarray
) -> np.ndarray:
    """Applies `reduction` to each 2 x 2 window, and drops the windows that hold NaN."""
    columns = reduction(upper_rows, lower_rows)
    windows = reduction(columns[:, 1:], columns[:, :-1])
    return windows[~np.isnan(windows)]


def _find_robust_maximum(values: np.ndarray) -> float:
    if not values.size:
        return math.nan
    rank = -1 - int(_DEFECT_CLUSTER_FRACTION * values.size)
    return float(np.partition(values, rank)[rank])


def _infer_full_scale(peak: float, is_float: bool) -> float:
    # Filtered or normalized floats overshoot their nominal range of 1 or 255.
    if peak <= 1 or (is_float and (peak < 16 or 255 < peak < 320)):
        return max(peak, 1)
    # Cameras fill 10, 12 or 14 of their 16 bits, so the bit count is rounded up to an even one.
    bit_count = 2 * math.ceil(math.ceil(peak).bit_length() / 2)
    return 2.0 ** max(bit_count, 8) - 1
