"""Estimates amodal boxes, which hold the whole object even while it is occluded."""

import numpy as np
from scipy import ndimage

# The columns of a row.
_FRAME = 0
_ID = 1
_ORIGIN = slice(2, 4)
_SIZE = slice(4, 6)
_SCORE = 6

# A box's area is compared with the largest within this many detections before and after it.
_REFERENCE_WINDOW = 120
_MEDIAN_WINDOW = 5
# An occlusion lasts while the area is below the first fraction of that reference. It must fall
# below the second within its first frames, since an object that turns shrinks slowly.
_PARTLY_VISIBLE_FRACTION = 0.7
_OCCLUDED_FRACTION = 0.5
_MAX_ONSET_FRAMES = 5


def interpolate_amodal_boxes(rows: np.ndarray) -> np.ndarray:
    """Interpolates each track's box over the frames in which it is missing or mostly occluded.

    Args:
        rows: Shape (detections, 7), in frame order: frame, id, left, top, width, height, score.

    Returns:
        Rows of the same columns, sorted by frame and id. Interpolated ones have score 0.
    """
    if not len(rows):
        return rows
    rows_by_id = rows[np.argsort(rows[:, _ID], kind="stable")]
    tracks = np.split(rows_by_id, np.flatnonzero(np.diff(rows_by_id[:, _ID])) + 1)
    completed = np.concatenate([_interpolate_track(track) for track in tracks])
    return completed[np.lexsort((completed[:, _ID], completed[:, _FRAME]))]


def _interpolate_track(track: np.ndarray) -> np.ndarray:
    visible = track[~_detect_occlusions(track)]
    frames = np.arange(track[0, _FRAME], track[-1, _FRAME] + 1)
    columns = [np.interp(frames, visible[:, _FRAME], column) for column in visible.T]
    rows = np.stack(columns, 1).round(4)
    rows[~np.isin(frames, visible[:, _FRAME]), _SCORE] = 0
    # An interpolated box must still contain the visible part.
    is_detected = np.isin(frames, track[:, _FRAME])
    sizes = np.maximum(rows[is_detected, _SIZE], track[:, _SIZE])
    min_origins = track[:, _ORIGIN] + track[:, _SIZE] - sizes
    rows[is_detected, _SIZE] = sizes
    rows[is_detected, _ORIGIN] = rows[is_detected, _ORIGIN].clip(min_origins, track[:, _ORIGIN])
    return rows


def _detect_occlusions(track: np.ndarray) -> np.ndarray:
    """Returns whether each box is suddenly far smaller than those before and after it."""
    areas = track[:, _SIZE].prod(1)
    smoothed_areas = ndimage.median_filter(areas, _MEDIAN_WINDOW, mode="mirror")
    earlier_areas, later_areas = (
        ndimage.maximum_filter1d(smoothed_areas, _REFERENCE_WINDOW + 1, origin=origin)
        for origin in (_REFERENCE_WINDOW // 2, -_REFERENCE_WINDOW // 2)
    )
    fractions = areas / np.minimum(earlier_areas, later_areas)
    intervals, _ = ndimage.label(fractions < _PARTLY_VISIBLE_FRACTION)
    is_occluded = np.zeros(len(track), bool)
    for (interval,) in ndimage.find_objects(intervals):
        is_occluded[interval] = (fractions[interval][:_MAX_ONSET_FRAMES] < _OCCLUDED_FRACTION).any()
    is_occluded[[0, -1]] = False
    return is_occluded
