"""Writes the table of tracks, and each clip's MOTChallenge rows."""

import math
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slotseg.core.palette import get_label_colors
from slotseg.exporters.tables import format_csv
from slotseg.tracking.amodal_boxes import interpolate_amodal_boxes

MAX_SUMMARIZED_CLIPS = 6
TRACK_COLUMNS = (
    "file",
    "id",
    "class",
    "class_id",
    "score",
    "frames",
    "first_frame",
    "last_frame",
    "start_time",
    "end_time",
    "start_x",
    "start_y",
    "end_x",
    "end_y",
    "distance",
    "speed",
    "moved",
)

_BOX_COLUMNS = ("frame", "id", "left", "top", "width", "height", "score")
# MOTChallenge counts frames and pixel coordinates from 1.
_MOT_OFFSETS = (1, 0, 1, 1, 0, 0, 0)
_MOT_ROW_FORMAT = "%d,%d,%.7g,%.7g,%.7g,%.7g,%.4f,-1,-1,-1"
_MAX_PATH_POINTS = 128
_MAX_SUMMARIZED_TRACKS = 150


class Track:
    """Accumulates the rows of one track in constant memory.

    Args:
        first_row: The track's first row of `objects.csv`, which must also go to `add_row`.

    Attributes:
        id: The track id.
        frames: The number of frames in which it was detected.
        has_moved: Whether it has left its first position in the scene.
    """

    def __init__(self, first_row: dict[str, Any]) -> None:
        self.id = first_row["id"]
        self.frames = 0
        self.has_moved = False
        self._first_row = first_row
        self._last_row = first_row
        self._score_sum = 0.0
        self._distance = 0.0
        self._path: list[tuple[int, int]] = []
        self._path_stride = 1

    @property
    def colour(self) -> str:
        """Its color in the label maps, as six hexadecimal digits."""
        return get_label_colors(self.id).tobytes().hex()

    @property
    def end(self) -> tuple[int, int]:
        """Its latest centroid, as (x, y) in whole pixels."""
        return round(self._last_row["x"]), round(self._last_row["y"])

    @property
    def points(self) -> str:
        """Its subsampled path, as the `points` of an SVG polyline."""
        return " ".join(f"{x},{y}" for x, y in (*self._path, self.end))

    def add_row(self, row: dict[str, Any]) -> None:
        """Extends the track by its next row of `objects.csv`."""
        self._distance += math.hypot(row["x"] - self._last_row["x"], row["y"] - self._last_row["y"])
        self._score_sum += row["score"]
        self._last_row = row
        if self.frames % self._path_stride == 0:
            self._path.append(self.end)
        self.frames += 1
        if len(self._path) > _MAX_PATH_POINTS:
            self._path = self._path[::2]
            self._path_stride *= 2

    def build_table_row(self, clip_name: str) -> dict[str, Any]:
        """Returns the track's value for each of `TRACK_COLUMNS`."""
        first, last = self._first_row, self._last_row
        has_times = first["time"] is not None and last["time"] is not None
        duration = last["time"] - first["time"] if has_times else 0
        return {
            "file": clip_name,
            "id": self.id,
            "class": first["class"],
            "class_id": first["class_id"],
            "score": self._score_sum / self.frames,
            "frames": self.frames,
            "first_frame": first["frame"],
            "last_frame": last["frame"],
            "start_time": first["time"],
            "end_time": last["time"],
            "start_x": first["x"],
            "start_y": first["y"],
            "end_x": last["x"],
            "end_y": last["y"],
            "distance": self._distance,
            "speed": self._distance / duration if duration else None,
            "moved": int(self.has_moved),
        }


class FrameRows(NamedTuple):
    """One frame's index in its clip, its rows of `objects.csv`, and the tracks that have moved."""

    frame_index: int
    rows: list[dict[str, Any]]
    moved_ids: set[int]


class ClipRows(NamedTuple):
    """One clip's name, the path of its MOTChallenge file, and its readable frames."""

    name: str
    mot_path: Path
    frames: Iterable[FrameRows]


class ClipTracks(NamedTuple):
    """One clip's name, its longest tracks, and the number of all its tracks."""

    name: str
    longest: list[Track]
    track_count: int


def write_tracks(table_path: Path, clips: Iterable[ClipRows]) -> list[ClipTracks]:
    """Writes the table of tracks to `table_path`, and the MOTChallenge file of each of `clips`.

    Returns:
        The longest tracks of the first `MAX_SUMMARIZED_CLIPS` clips.
    """
    summaries: list[ClipTracks] = []
    with table_path.open("w", encoding="utf-8", newline="") as table:
        table.write(format_csv([TRACK_COLUMNS]))
        for clip in clips:
            tracks, boxes = _collect_tracks(clip.frames)
            clip.mot_path.parent.mkdir(parents=True, exist_ok=True)
            mot_rows = interpolate_amodal_boxes(boxes) + _MOT_OFFSETS
            np.savetxt(clip.mot_path, mot_rows, _MOT_ROW_FORMAT)
            rows = (track.build_table_row(clip.name) for track in tracks)
            table.write(format_csv([row[column] for column in TRACK_COLUMNS] for row in rows))
            if len(summaries) < MAX_SUMMARIZED_CLIPS:
                longest = sorted(tracks, key=lambda track: -track.frames)[:_MAX_SUMMARIZED_TRACKS]
                summaries.append(ClipTracks(clip.name, longest, len(tracks)))
    return summaries


def _collect_tracks(frames: Iterable[FrameRows]) -> tuple[list[Track], np.ndarray]:
    """Returns the tracks in id order, and their boxes as rows of `_BOX_COLUMNS`."""
    tracks: dict[int, Track] = {}
    box_values = array("d")
    for frame_index, rows, moved_ids in frames:
        for file_row in rows:
            row = file_row | {"frame": frame_index}
            if row["id"] not in tracks:
                tracks[row["id"]] = Track(row)
            track = tracks[row["id"]]
            track.add_row(row)
            track.has_moved |= track.id in moved_ids
            box_values.extend(row[column] for column in _BOX_COLUMNS)
    boxes = np.reshape(box_values, (-1, len(_BOX_COLUMNS)))
    return [tracks[track_id] for track_id in sorted(tracks)], boxes
