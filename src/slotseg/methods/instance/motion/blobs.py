"""Links the blobs of consecutive frames, to tell which are isolated moving objects."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from scipy import ndimage

from slotseg.core.regions import find_object_windows
from slotseg.core.types import IGNORED, Labels

_MIN_AREA_RATIO = 0.25
_MIN_OVERLAP_FRACTION = 0.1
_MIN_TRACKLET_LENGTH = 4
_MIN_RELATIVE_DISPLACEMENT = 0.5
_RELATIVE_AREA_RANGE = 0.75, 1.35

type _Blob = tuple[int, int]
"""A frame index, and a label in that frame."""


def label_moving_objects(frames: Sequence[Labels], min_area: float) -> list[Labels]:
    """Replaces the labels of groups, fragments and stationary blobs with `IGNORED`.

    Args:
        frames: The blobs of consecutive frames, each of shape (height, width).
        min_area: The median area in pixels that an object needs.
    """
    areas = [np.bincount(labels.ravel()) for labels in frames]
    windows = [find_object_windows(labels) for labels in frames]
    tables = [np.array([0] + [IGNORED] * (len(counts) - 1), np.int16) for counts in areas]
    for tracklet in _find_isolated_tracklets(frames, areas):
        tracklet_areas = np.array([areas[index][label] for index, label in tracklet])
        if np.median(tracklet_areas) < min_area:
            continue
        if _is_stationary([windows[index][label] for index, label in tracklet]):
            continue
        ratios = tracklet_areas / ndimage.median_filter(tracklet_areas, 15, mode="mirror")
        for (index, label), ratio in zip(tracklet, ratios, strict=True):
            if _RELATIVE_AREA_RANGE[0] < ratio < _RELATIVE_AREA_RANGE[1]:
                tables[index][label] = label
    return [table[labels] for table, labels in zip(tables, frames, strict=True)]


def _find_isolated_tracklets(
    frames: Sequence[Labels], areas: list[np.ndarray]
) -> Iterator[list[_Blob]]:
    """Yields the long runs of one-to-one links, except those that merge or split two others."""
    successors = defaultdict[_Blob, list[_Blob]](list)
    predecessors = defaultdict[_Blob, list[_Blob]](list)
    for earlier, later in _link_blobs(frames, areas):
        successors[earlier].append(later)
        predecessors[later].append(earlier)
    tracklets: dict[_Blob, list[_Blob]] = {}
    for index, counts in enumerate(areas):
        for label in range(1, len(counts)):
            blob = index, label
            previous = predecessors[blob]
            is_continuation = len(previous) == 1 and len(successors[previous[0]]) == 1
            tracklets[blob] = tracklets[previous[0]] if is_continuation else []
            tracklets[blob].append(blob)

    def count_long_tracklets(blobs: list[_Blob]) -> int:
        return sum(len(tracklets[blob]) >= _MIN_TRACKLET_LENGTH for blob in blobs)

    for blob, tracklet in tracklets.items():
        if blob == tracklet[0] and len(tracklet) >= _MIN_TRACKLET_LENGTH:
            ends = predecessors[tracklet[0]], successors[tracklet[-1]]
            if max(map(count_long_tracklets, ends)) <= 1:
                yield tracklet


def _is_stationary(windows: list[tuple[slice, ...]]) -> bool:
    edges = np.array([[(axis.start, axis.stop) for axis in window] for window in windows])
    displacements, sizes = np.ptp(edges, axis=0).min(1), np.ptp(edges, axis=2).max(0)
    return bool((displacements < _MIN_RELATIVE_DISPLACEMENT * sizes).all())


def _link_blobs(frames: Sequence[Labels], areas: list[np.ndarray]) -> Iterator[tuple[_Blob, _Blob]]:
    for index, (previous, current) in enumerate(pairwise(frames)):
        # Dilation links an object that moves by its own width in one frame.
        dilated = np.where(previous > 0, previous, ndimage.maximum_filter(previous, 7))
        is_shared = (dilated > 0) & (current > 0)
        pairs = zip(dilated[is_shared].tolist(), current[is_shared].tolist(), strict=True)
        for (old_label, new_label), overlap in Counter(pairs).items():
            smaller, larger = sorted([areas[index][old_label], areas[index + 1][new_label]])
            if smaller >= _MIN_AREA_RATIO * larger and overlap >= _MIN_OVERLAP_FRACTION * smaller:
                yield (index, old_label), (index + 1, new_label)
