"""Detects the discontinuities at which all tracks end: scene cuts and gaps in time."""

from functools import reduce
from typing import NamedTuple, Self

import numpy as np

from slotseg.tracking.registration import compute_max_shift, convert_to_pixel_coordinates

# A frame difference, in gray levels, is a cut if it exceeds the base threshold plus a multiple of
# the previous difference, so that a whip pan is none. Past the maximum it is always a cut.
_BASE_CUT_THRESHOLD = 20.0
_PREVIOUS_DIFFERENCE_WEIGHT = 1.5
_MAX_CUT_THRESHOLD = 60.0
# The faster the camera moves, the likelier the next registration is to fail.
_DIFFERENCE_PER_SHIFT = 150.0
# Stands in for the previous difference at the start of a clip: that of a moving camera.
_INITIAL_DIFFERENCE = 10.0
_MAX_EXPOSURE_RATIO = 1.5
_MIN_OVERLAP_FRACTION = 0.4
_SAMPLE_STRIDE = 2
_INTERVAL_HISTORY_LENGTH = 9
# Frames that arrive in bursts have short intervals, beside which any delay would be a gap.
_MIN_GAP_SECONDS = 1.0


class ShotHistory(NamedTuple):
    """What the detection of a discontinuity needs to know about the previous frames."""

    frame_shape: np.ndarray
    """Height and width of the previous frame."""
    thumbnail: np.ndarray
    """The previous frame, from `make_color_thumbnail`."""
    difference: np.ndarray
    """Shape (1,): the difference between the previous two frames, and more if they moved."""
    times: np.ndarray
    """The timestamps of the latest frames, in seconds."""

    @classmethod
    def from_first_frame(
        cls, frame_shape: tuple[int, ...], thumbnail: np.ndarray, time: float | None
    ) -> Self:
        """Starts the history with a frame of this (height, width), thumbnail and time."""
        times = np.array([] if time is None else [time], float)
        return cls(np.array(frame_shape), thumbnail, np.array([_INITIAL_DIFFERENCE]), times)

    @property
    def frame_interval(self) -> float | None:
        """The median number of seconds between recent frames, if they have timestamps."""
        intervals = np.diff(self.times)
        intervals = intervals[intervals > 0]
        return float(np.median(intervals)) if intervals.size else None

    def count_dropped_frames(self, time: float | None) -> int:
        """Returns how many frames are missing before a frame at `time`, if that is a long gap."""
        interval = self.frame_interval
        if time is None or interval is None or time - self.times[-1] <= _MIN_GAP_SECONDS:
            return 0
        return max(0, round((time - self.times[-1]) / interval) - 1)

    def is_cut(self, difference: float) -> bool:
        """Returns whether this result of `measure_difference` marks a scene cut."""
        threshold = _BASE_CUT_THRESHOLD + _PREVIOUS_DIFFERENCE_WEIGHT * float(self.difference[0])
        return difference > min(threshold, _MAX_CUT_THRESHOLD)

    def append_frame(
        self, thumbnail: np.ndarray, difference: float, motion: np.ndarray, time: float | None
    ) -> Self:
        """Returns the history with one more frame, which the camera reached by `motion`."""
        difference += _DIFFERENCE_PER_SHIFT * compute_max_shift(motion)
        times = self.times[:0] if time is None else np.append(self.times, time)
        return self._replace(
            thumbnail=thumbnail,
            difference=np.array([difference]),
            times=times[-_INTERVAL_HISTORY_LENGTH - 1 :],
        )


def measure_difference(previous: np.ndarray, current: np.ndarray, motion: np.ndarray) -> float:
    """Measures the change between two frames that camera motion and exposure do not explain.

    Args:
        previous: A color thumbnail of shape (height, width, 3).
        current: The next one.
        motion: The 3 x 3 transform from `previous` to `current`, in coordinates from -1 to 1.

    Returns:
        The median over the pixels of the largest channel difference, in gray levels.
    """
    height, width = previous.shape[:2]
    rows, columns = np.mgrid[:height:_SAMPLE_STRIDE, :width:_SAMPLE_STRIDE].reshape(2, -1)
    colors = previous[rows, columns]
    difference = _compare_colors(colors, current[rows, columns])
    points = np.stack([columns + 0.5, rows + 0.5, np.ones(len(rows))])
    x, y = np.floor(convert_to_pixel_coordinates(motion, height, width)[:2] @ points)
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    if is_inside.mean() < _MIN_OVERLAP_FRACTION:
        return difference
    aligned_colors = current[y[is_inside].astype(int), x[is_inside].astype(int)]
    return min(difference, _compare_colors(colors[is_inside], aligned_colors))


def _compare_colors(previous: np.ndarray, current: np.ndarray) -> float:
    previous, current = previous.astype(np.float32), current.astype(np.float32)
    exposure_ratio = (current.mean() + 1) / (previous.mean() + 1)
    gains = 1.0, np.clip(exposure_ratio, 1 / _MAX_EXPOSURE_RATIO, _MAX_EXPOSURE_RATIO)
    differences = (np.abs(gain * previous - current).T for gain in gains)
    return min(float(np.median(reduce(np.maximum, channels))) for channels in differences)
